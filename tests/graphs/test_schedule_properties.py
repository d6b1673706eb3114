"""Seeded random graphs: transformations keep values, and predicates agree with their plain definitions."""

import json
import random
from collections import Counter
from itertools import combinations, product

import numpy as np

from cannstream.graphs.model import TensorDesc
from cannstream.graphs.schedule import layouts
from cannstream.graphs.schedule.layouts import BUFFERS, REDUCES
from cannstream.graphs.schedule.lowering import lower
from cannstream.graphs.schedule.parameters import reduce_axes_by_shape
from cannstream.graphs.schedule.structure import full_load_reduces, has_norm_structure, schedule_order
from cannstream.graphs.schedule.traits import describe, traits_of
from support.editing import sort, transfer
from support.fusion_groups import RandomGroup
from support.kernels import Kernel, make_unaligned, merge_broadcasts, outline, run


def reorder(kernel):
    before = kernel.nodes
    for node in schedule_order(kernel):
        transfer(node, kernel)
    return kernel.nodes != before


def assert_each_step_keeps(kernel, feeds, expected, changes):
    for step in (sort, merge_broadcasts, make_unaligned, reorder):
        changes[step.__name__] += bool(step(kernel))
        outputs = run(kernel.nodes if step is reorder else kernel.ordered(), feeds)
        for port, value in expected.items():
            np.testing.assert_allclose(outputs[port], value, atol=1e-9)
        once = outline(kernel)
        assert not step(kernel)
        assert outline(kernel) == once


def test_lowering_and_each_transformation_keep_values_and_settle():
    changes = Counter()
    for seed in range(500):
        group = RandomGroup(seed)
        kernel = lower(group.members)
        assert outline(lower(group.members)) == outline(kernel)
        expected = {(port.node.name, port.output): group.values[port] for port in group.results}
        assert_each_step_keeps(kernel, group.feeds(), expected, changes)
    assert min(changes[step] for step in ("merge_broadcasts", "make_unaligned", "reorder")) > 20


def test_trees_of_broadcasts_keep_values_and_settle():
    changes = Counter()
    for seed in range(200):
        rng, k = random.Random(seed), Kernel()
        shape = [rng.choice((1, 1, 1, 3)) for _ in range(rng.randint(2, 6))]
        nodes = [k.load(*shape)]
        feeds = {0: np.random.default_rng(seed).random(shape)}
        for _ in range(6):
            shape = list((source := rng.choice(nodes[-2:] + nodes[-1:] * 3)).output_tensor().shape)
            axis = rng.randrange(len(shape))
            shape[axis] = max(shape[axis], 2)
            nodes.append(k.expand(source, shape))
        for node in nodes:
            if not node.use_count or rng.random() < 0.1:
                k.store(k.op("Neg", node))
        assert_each_step_keeps(k, feeds, run(k.nodes, feeds), changes)
    assert changes["merge_broadcasts"] > 100


def paths_to(node):
    return [[node]] + [[*path, node] for producer in node.producers() for path in paths_to(producer)]


def ancestors(node):
    return {path[0] for path in paths_to(node)} - {node}


def is_norm_at(node):
    if len(producers := node.producers()) < 2:
        return False
    common = set.intersection(*({producer} | ancestors(producer) for producer in producers))
    nearest = {each for each in common - set().union(*map(ancestors, common)) if each.type not in BUFFERS}
    return any(path[0] in nearest and any(step.type in REDUCES for step in path[:-1]) for path in paths_to(node))


def test_structure_agrees_with_listing_every_path():
    seen = Counter()
    for seed in range(500):
        rng, k = random.Random(seed), Kernel()
        k.load(4)
        for _ in range(rng.randint(2, 9)):
            type = rng.choice(("Data", "Abs", "Add", "Add", "Select", "Sum", "Sum", "Broadcast", "Buffer"))
            count = {"Data": 0, "Add": 2, "Select": 3}.get(type, 1)
            k.op(type, *rng.choices(k.nodes[-4:], k=count), to=(4,))
        reduces = {node for node in k.nodes if node.type == "Sum"}
        forked = {node for node in reduces if any(len(each.consumers()) > 1 for each in ancestors(node))}
        spread = {each for node in k.nodes if node.type == "Broadcast" for each in ancestors(node) & reduces}
        late = {node for node in k.nodes if forked and reduces & ({node} | ancestors(node))}
        assert full_load_reduces(k) == forked | spread
        assert schedule_order(k) == sorted(k.nodes, key=late.__contains__)
        norm = any(map(is_norm_at, k.nodes))
        assert has_norm_structure(k) == norm
        seen.update([("norm", norm), ("full", bool(forked | spread)), ("late", bool(late))])
    assert len(seen) == 6 and min(seen.values()) > 50


def test_contiguous_strides_are_those_that_visit_memory_in_order():
    for repeats in product((2, 3), repeat=3):
        for strides in product((0, 1, 2, 3, 4, 6, 9), repeat=3):
            indexes = product(*(range(size if stride else 1) for size, stride in zip(repeats, strides, strict=True)))
            visited = [sum(map(int.__mul__, index, strides)) for index in indexes]
            assert layouts.is_contiguous(repeats, strides) == (visited == list(range(len(visited))))


def test_every_broadcast_pattern_up_to_six_axes():
    for rank in range(1, 7):
        for before in product((1, 2), repeat=rank):
            marks = "".join(map(str, before)).strip("2")
            expected = "contiguous" if "2" not in marks else "alternating" if marks == "121" and rank < 5 else "neither"
            assert layouts.broadcast_pattern(before, (2,) * rank) == expected


def test_reduce_axes_from_shapes_agree_with_trying_every_choice():
    for before in product((1, 2, 3), repeat=4):
        choices = {}
        for axes in (axes for count in range(1, 5) for axes in combinations(range(4), count)):
            for keep in (True, False):
                after = np.zeros(before).sum(axes, keepdims=keep).shape
                choices.setdefault(after, set()).add(tuple(axis for axis in axes if before[axis] > 1))
        for after, fits in choices.items():
            axes, last = reduce_axes_by_shape(before, after)
            assert axes is None or fits == {axes}
            assert last is None or {3 in each for each in fits} == {last}
            if 1 not in before:
                assert (axes is None, last is None) == (len(fits) > 1, len({3 in each for each in fits}) > 1)


def test_hiding_sizes_and_payloads_never_changes_a_decided_reduce():
    decided = 0
    for seed in range(400):
        group, rng = RandomGroup(seed), random.Random(seed)
        known, hidden = traits_of(group.members), rng.choice((2, 3, 4, 8))
        for node in group.graph.nodes:
            node.attrs.pop("value", None)
            for tensors in (node.input_tensors, node.output_tensors):
                tensors[:] = [TensorDesc(t.dtype, tuple(-1 if n == hidden else n for n in t.shape)) for t in tensors]
        vague = traits_of(group.members)
        for sure, unsure in zip(known["reduces"], vague["reduces"], strict=True):
            assert unsure["axes"] in (None, sure["axes"]), seed
            assert unsure["last_axis"] in (None, sure["last_axis"]), seed
            decided += unsure["axes"] is not None
    assert decided > 100


def test_odd_dumps_give_json_that_names_only_members_and_are_left_as_they_were():
    odd_values = (None, "x", 1.5, -7, 99, (), (0, 0), (9, -9, 0), ("a",), ((1,),), True)
    odd_types = ("Fill", "Split", "Pack", "Concat", "ConcatV2", "Tile", "StridedSliceV3", "BiasAdd", "BiasAddGrad")
    odd_types += ("LayerNormBetaGammaBackpropV2", "Gather", "Transpose", "Slice", "ReduceSum", "BroadcastTo", "Add")
    for seed in range(1500):
        group, rng = RandomGroup(seed), random.Random(seed)
        for node in rng.choices(group.graph.nodes, k=6):
            tensors = rng.choice((node.input_tensors, node.output_tensors))
            match rng.randrange(6):
                case 0:
                    tensors.clear()
                case 1 | 2 if tensors:
                    shape = tuple(rng.choices((-5, -2, -1, -1, 0, 1, 1, 2, 3), k=rng.randrange(4)))
                    tensors[rng.randrange(len(tensors))] = TensorDesc(rng.choice(("FLOAT", "STRING", "INT4")), shape)
                case 3 if node.attrs:
                    node.attrs[rng.choice(list(node.attrs))] = rng.choice(odd_values)
                case 4 if node.inputs:
                    node.set_input(rng.randrange(len(node.inputs)), None)
                case 5:
                    node.type = rng.choice(odd_types)
        before = [(node.inputs.copy(), [*node.uses()], node.attrs.copy()) for node in group.graph.nodes]
        traits = traits_of(group.members)
        assert json.loads(json.dumps(traits)) == traits and describe(traits)
        places = {name: place for place, name in enumerate(traits["order"])}
        assert sorted(traits["order"]) == sorted(member.name for member in group.members)
        assert all(places.get(other.name, -1) < places[m.name] for m in group.members for other in m.producers())
        assert {each["node"] for key in ("broadcasts", "reduces", "concats") for each in traits[key]} <= set(places)
        assert before == [(node.inputs, [*node.uses()], node.attrs) for node in group.graph.nodes]
