"""Lowering and motion on random execute graphs, and the check against damaged ones."""

import dataclasses
import json
import random
from collections import Counter

import pytest

from cannstream.graphs import branches, motion
from cannstream.graphs.branches.check import faults
from cannstream.graphs.finding import Measured
from cannstream.graphs.model import Node, Port
from cannstream.graphs.reading import read_dump
from support.branch_lowering import lower_branches
from support.constant_motion import move_constants
from support.dumps import dump_text
from support.execute_graphs import RELEASES, Run, assert_well_formed, of_type, random_model, snapshot

SEEDS = range(60)


def lowered(seed):
    root = random_model(seed).root
    lower_branches(root)
    return root


def all_findings(root):
    ran = {name: Measured(3, 1000) for name in sorted(node.name for node in root.all_nodes())[::3]}
    return motion.findings(root, None) + branches.findings(root, None) + branches.findings(root, ran)


def test_lowering_keeps_values_and_mends_references():
    seen = Counter()
    for seed in SEEDS:
        root = random_model(seed).root
        before = Run(root)
        lower_branches(root)
        assert_well_formed(root)
        after = Run(root)
        assert (after.outputs, after.faults, faults(root)) == (before.outputs, set(), []), seed
        once = snapshot(root)
        lower_branches(root)
        assert snapshot(root) == once, seed
        seen.update({node.type for node in root.all_nodes() if after.kernels[node.name]} | before.faults)
    assert min(seen[each] for each in ("If", "Case", "While", "IdentityAddr", "PointFromInputs")) >= 10
    assert seen["read_after_release"] >= 10


def test_motion_keeps_values_and_references():
    seen = Counter()
    for seed in SEEDS:
        root = lowered(seed)
        before, homes = Run(root), {node: node.graph.owner for node in root.all_nodes()}
        result = move_constants(root)
        assert_well_formed(root)
        after = Run(root)
        assert (after.outputs, after.faults, faults(root)) == (before.outputs, set(), []), seed
        assert all(after.kernels[node.name] == 1 for node in result.to_init | result.to_deinit), seed
        once = snapshot(root)
        assert not move_constants(root).to_init, seed
        assert snapshot(root) == once, seed
        seen.update({f"from {homes[node].type}" for node in result.to_init if node.type != "Const"})
        seen.update({stay.reason for stay in result.stays} | {"deinit" for _ in result.to_deinit})
        seen.update({node.type for node in root.all_nodes()} & {"NoOp"})
    expected = [f"from {owner}" for owner in ("Main", "If", "Case", "While", "SubgraphCall")]
    expected += ["deinit", "NoOp", "allocation", "output", "control_edge", "guarder", "input"]
    assert min(seen[each] for each in expected) >= 3, seen


def test_findings_name_only_the_dumps_nodes_and_leave_it_alone():
    for seed in SEEDS[:20]:
        root = lowered(seed)
        before, names = snapshot(root), {node.name for node in root.all_nodes()}
        for finding in all_findings(root):
            assert {*finding.nodes, *finding.evidence.get("pinned_by", {}).values()} <= names
            json.dumps(dataclasses.asdict(finding))
        assert snapshot(root) == before


def test_findings_survive_writing_and_reading(tmp_path):
    rules = set()
    for seed in SEEDS[:12]:
        root = lowered(seed)
        if seed % 2:
            move_constants(root)
        if seed % 3 == 0 and (targets := candidates(root, "IdentityAddr")):
            bypass(targets[0])
        (path := tmp_path / "dump.txt").write_bytes(dump_text(root))
        expected = all_findings(root)
        assert all_findings(read_dump(path).root) == expected, seed
        rules |= {finding.rule for finding in expected}
    assert rules >= {"constant_motion", "kernel_stayed", "branches", "branch_cost", "branch_fault"}


def candidates(root, kind):
    if kind == "outer guarder":
        return [n for n in root.all_nodes() if RELEASES in n.attrs and n.inputs[0].node.type in ("If", "Case")]
    graphs = [g for g in root.graphs() if kind == "If" or (g.owner and g.owner.type in ("If", "Case"))]
    return [node for graph in graphs for node in of_type(graph, kind)]


def remove(node):
    node.graph.remove(node)


def bypass(node):
    for reader, slot in node.uses():
        reader.set_input(slot, node.inputs[reader.inputs[slot].output])
    remove(node)


def repeat(guarder):
    guarder.graph.add(Node("again", guarder.type, guarder.inputs, attrs=guarder.attrs))


def release_inside(guarder):
    node, output = guarder.inputs[0]
    value = of_type(node.subgraphs[1], "InnerNetOutput")[0].inputs[output]
    node.subgraphs[1].add(Node("inside", guarder.type, [value], attrs=guarder.attrs))


def renumber(node):
    node.attrs["branch"] += 1


MUTATIONS = [
    ("IdentityAddr", bypass, "missing_identity_addr"),
    ("PointFromInputs", bypass, "missing_point_from_inputs"),
    ("outer guarder", remove, "leak"),
    ("outer guarder", repeat, "double_release"),
    ("outer guarder", release_inside, "double_release"),
    ("InnerNetOutput", lambda node: node.set_inputs(node.inputs[:-1]), "unequal_outputs"),
    ("BranchPivot", renumber, "wrong_frame"),
    ("BranchDone", lambda node: node.remove_control(node.controls[0]), "wrong_frame"),
    ("WatcherPlaceholder", remove, "wrong_frame"),
    ("WatcherPlaceholder", lambda node: node.set_input(0, Port(node.inputs[0].node, 1)), "wrong_frame"),
    ("SwitchNotify", lambda node: node.attrs.clear(), "wrong_frame"),
    ("If", lambda node: node.subgraphs.pop(0), "wrong_frame"),
]


@pytest.mark.parametrize(("kind", "damage", "fault"), MUTATIONS)
def test_the_check_catches_damage(kind, damage, fault):
    tried = 0
    for seed in SEEDS[:30]:
        root = lowered(seed)
        if seed % 2:
            move_constants(root)
        # A mark on a node with several outputs does not say which one is guarded, so the check stays silent there.
        targets = [node for node in candidates(root, kind) if not near_ambiguous_mark(node, damage)]
        if targets:
            damage(random.Random(seed).choice(targets))
            assert fault in {finding.evidence["fault"] for finding in faults(root)}, seed
            tried += 1
    assert tried >= 10


def near_ambiguous_mark(node, damage):
    def ambiguous(each):
        return "GuarderNodeType" in each.attrs and len(each.output_tensors) > 1 and not each.subgraphs

    return damage is bypass and node.type == "IdentityAddr" and all(ambiguous(each) for each in node.producers())


def test_odd_graphs_crash_nothing():
    oddities = (None, -1, 99, "text", (1, 2), 0.5, True, b"\xff")
    for seed in SEEDS[:40]:
        root, rng = lowered(seed), random.Random(seed)
        for node in rng.sample(list(root.all_nodes()), 12):
            match rng.randrange(5):
                case 0:
                    node.attrs = {key: rng.choice(oddities) for key in (*node.attrs, RELEASES)}
                case 1:
                    node.set_inputs(rng.choice((port, None)) for port in node.inputs[: rng.randrange(4)])
                case 2:
                    node.output_tensors = []
                case 3:
                    node.subgraphs = [rng.choice((graph, None)) for graph in node.subgraphs]
                case 4:
                    node.type = rng.choice(("If", "Case", "While", "InnerData", "Const", "InnerNetOutput"))
        names = {node.name for node in root.all_nodes()}
        for finding in all_findings(root):
            assert set(finding.nodes) <= names
            json.dumps(finding.evidence)
