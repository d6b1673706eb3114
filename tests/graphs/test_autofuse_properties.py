"""What every transformation keeps, on seeded random graphs."""

import json
import random
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest

from cannstream.graphs.autofuse import contraction, findings
from cannstream.graphs.autofuse.folding import fold_constants
from cannstream.graphs.autofuse.lowering import KIND_OF, PASSES
from cannstream.graphs.autofuse.preparation import (
    insert_casts,
    merge_common_subexpressions,
    prepare,
    remove_casts,
    repair_reshapes,
)
from cannstream.graphs.model import Graph, Node, Payload, Port, TensorDesc
from support.compute_graphs import random_graph, run, snapshot
from support.fusion import autofuse, fuse

SEEDS = range(80)
# Each with what has to run before it for it to have work.
TRANSFORMATIONS = {
    "subexpressions": (None, merge_common_subexpressions),
    "cast_insertion": (None, insert_casts),
    "cast_removal": (insert_casts, remove_casts),
    "reshape_repair": (None, repair_reshapes),
    "folding": (None, fold_constants),
    "preparation": (None, prepare),
    "fusing": (prepare, fuse),
    "fusing_with_all_passes": (prepare, partial(fuse, architecture=3510, passes=PASSES)),
    "everything": (None, partial(autofuse, passes=PASSES)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_keeps_values_makes_no_cycle_and_changes_nothing_the_second_time(name):
    setup, transform = TRANSFORMATIONS[name]
    changed = changed_within = 0
    for seed in SEEDS:
        graph = random_graph(seed)
        expected = [run(graph, inputs) for inputs in range(2)]
        branches = {inner.name for inner in graph.graphs()} - {graph.name}
        if setup:
            setup(graph)
        before = snapshot(graph)
        transform(graph)
        after = snapshot(graph)
        for inner in graph.graphs():
            assert all(other.graph is inner for node in inner.ordered() for other in node.predecessors()), seed
        for inputs, outputs in enumerate(expected):
            for got, wanted in zip(run(graph, inputs), outputs, strict=True):
                assert np.isfinite(wanted).all()
                np.testing.assert_array_equal(got, wanted, err_msg=f"seed {seed}", strict=True)
        transform(graph)
        assert snapshot(graph) == after, seed
        differing = {key[0] for key in before | after if before.get(key) != after.get(key)}
        changed += bool(differing)
        changed_within += bool(differing & branches)
    assert changed > len(SEEDS) / 2
    assert changed_within >= 5


def reaches(edges, start, goal):
    seen, pending = set(), [start]
    while pending:
        vertex = pending.pop()
        new = {after for before, after in edges if before == vertex} - seen
        seen |= new
        pending += new
    return goal in seen


@pytest.mark.parametrize("steps", [contraction.MAX_STEPS, 4])
def test_a_join_is_refused_for_a_cycle_exactly_when_it_would_make_one(steps, monkeypatch):
    monkeypatch.setattr(contraction, "MAX_STEPS", steps)
    outcomes = []
    for seed in SEEDS:
        rng, nodes = random.Random(seed), []
        for index in range(20):
            nodes.append(Node(str(index), "Op", map(Port, rng.sample(nodes, min(index, rng.randrange(3))))))
        joined, owner = contraction.Contraction(nodes), {node: node for node in nodes}
        for one, other in (rng.sample(nodes, 2) for _ in range(25)):
            if owner[one] is not owner[other]:
                merged = {node: owner[one] if head is owner[other] else head for node, head in owner.items()}
                edges = {(merged[before], merged[node]) for node in nodes for before in node.producers()}
                cyclic = reaches({(a, b) for a, b in edges if a is not b}, owner[one], owner[one])
                outcomes.append(refusal := joined.join(one, other))
                assert refusal in (contraction.CYCLE if cyclic else None, contraction.TOO_FAR)
                owner = owner if refusal else merged
    assert min(outcomes.count(None), outcomes.count(contraction.CYCLE)) > 50
    assert (contraction.TOO_FAR in outcomes) == (steps == 4)


def test_findings_name_the_dumps_nodes_and_leave_the_graph_alone():
    rules = set()
    for seed in SEEDS:
        graph = random_graph(seed)
        before, grouped = snapshot(graph), []
        for finding in findings(graph):
            rules.add(finding.rule)
            assert set(finding.nodes) <= {name for _, name in before}
            assert "marked_cast" not in json.dumps(asdict(finding))
            if finding.rule == "fusion_group":
                grouped += finding.nodes
                assert 0 < finding.launches < len(finding.nodes)
        assert len(grouped) == len(set(grouped))
        assert snapshot(graph) == before
    assert rules >= {"fusion_group", "duplicate_conversion", "round_trip_conversion", "common_subexpression"}


def test_odd_dumps_still_give_findings():
    shapes = [(), (0,), (-1, 2), (-2,), (2,), (2, 2), (1 << 62, 0), (1,) * 70]
    tensors = [
        TensorDesc(dtype, shape) for dtype in ("FLOAT", "INT64", "BOOL", "STRING", "UNDEFINED") for shape in shapes
    ]
    values = [1, -9, 2.5, "text", (1, "a"), (), tensors[0], *(Payload.of(t, b"\1" * (t.bytes or 0)) for t in tensors)]
    keys = ["value", "value", "axis", "axes", "perm", "keep_dims", "groups", "_user_stream_label", "parentOpType"]
    kinds = [*sorted(KIND_OF), *["Const"] * 30, *["Cast", "TransData", "Reshape", "Data", "PlaceHolder"] * 6]
    for seed in range(300):
        rng, graph = random.Random(seed), Graph("odd")
        for index in range(25):
            ports = [None, *(Port(node, rng.choice([0, 0, 0, 1])) for node in graph.nodes[-4:])]
            node = Node(f"n{index}", rng.choice(kinds), rng.choices(ports, k=rng.randrange(4)))
            node.input_tensors, node.output_tensors = (rng.choices(tensors, k=rng.choice([0, 1, 1, 2])) for _ in "io")
            node.attrs = {key: rng.choice(values) for key in rng.sample(keys, 3)}
            graph.add(node)
        assert {finding.rule for finding in findings(graph, architecture=3510)} & {"fusion_group", "no_fusion"}
