"""The transformations around fusion, case by case."""

import numpy as np
import pytest

from cannstream.graphs.autofuse.folding import MAX_ELEMENTS, fold_constants, value_of
from cannstream.graphs.autofuse.preparation import insert_casts, merge_common_subexpressions, prepare
from cannstream.graphs.model import GraphError, TensorDesc
from support.compute_graphs import Builder, snapshot, types
from support.fusion import autofuse


def casts_inserted(graph):
    before = set(graph.all_nodes())
    insert_casts(graph)
    return sum(node.type == "Cast" for node in set(graph.all_nodes()) - before)


def operators_folded(graph):
    operators = {node for node in graph.all_nodes() if node.type != "Const"}
    fold_constants(graph)
    return len(operators - set(graph.all_nodes()))


def elementwise_graph(**attrs):
    b = Builder(**attrs)
    x = b.op("Abs", b.data((4, 5, 6)))
    both = b.op("Add", x, x)
    return b.finish(b.chain(both, "Relu", "Abs"), b.chain(both, "Relu", "Abs"))


def test_flag_off_leaves_the_graph_untouched():
    b = Builder()
    for graph in (b.finish(b.op("Add", b.data((4, 5, 6)), b.data((4, 5, 6)))), elementwise_graph()):
        before = snapshot(graph)
        autofuse(graph, enabled=False)
        assert snapshot(graph) == before


def test_single_op_graph_is_skipped():
    graph = elementwise_graph(_single_op_scene=True)
    before = snapshot(graph)
    autofuse(graph)
    assert snapshot(graph) == before


def test_elementwise_graph_becomes_one_ascbackend():
    autofuse(graph := elementwise_graph())
    assert types(graph) == {"Data": 1, "AscBackend": 1, "NetOutput": 1}
    fused = graph.ordered()[1]
    assert [tensor.shape for tensor in fused.output_tensors] == [(4, 5, 6)] * 2
    assert fused.name == "autofuse_pointwise_0_Abs_Add_Relu_Abs_Relu_Abs"


def test_fused_names_stop_at_140_characters():
    b = Builder()
    autofuse(graph := b.finish(b.chain(b.data(), *["Sigmoid"] * 100)))
    assert [len(name) for name in {node.name for node in graph.nodes if node.type == "AscBackend"}] == [140, 140]


def test_casts_are_shared():
    b = Builder()
    x = b.data()
    graph = b.finish(*[b.op("StridedSliceD", x, takes="FLOAT16") for _ in range(4)])
    assert casts_inserted(graph.copy()) == 4
    prepare(graph)
    assert types(graph) == {"Data": 1, "Cast": 1, "StridedSliceD": 4, "NetOutput": 1}


def test_temporary_casts_go_away():
    b = Builder()
    total = b.op("Add", b.data((4, 4)), b.data((4, 4)), takes="FLOAT16")
    result = b.branch(b.data((), "BOOL"), total, *[lambda inner, x: inner.op("Relu", x, takes="FLOAT")] * 2)
    graph = b.finish(result)
    before = snapshot(graph)
    assert casts_inserted(graph.copy()) == 6
    autofuse(graph)
    assert types(graph) == {"Data": 3, "Add": 1, "If": 1, "NetOutput": 1}
    assert [types(inner) for inner in result.node.subgraphs] == [{"Data": 1, "Relu": 1, "NetOutput": 1}] * 2
    assert snapshot(graph) == before


def test_a_cast_that_fusion_absorbed_stays():
    b = Builder()
    autofuse(graph := b.finish(b.op("Neg", b.op("Abs", b.data()), takes="FLOAT16")))
    assert [types(inner)["Cast"] for inner in graph.graphs()] == [0, 1]


def test_reshape_repair():
    b = Builder()
    reshape = b.op("Reshape", b.data((1, 2, 3, 4)), shape=(1, 24))
    autofuse(b.finish(reshape))
    shape = reshape.node.inputs[1]
    assert (reshape.tensor.shape, shape.tensor.dtype, value_of(shape).tolist()) == ((1, 24), "INT64", [1, 24])


def test_only_the_odd_reshape_is_repaired():
    b = Builder()
    x = b.op("Abs", b.reshape(b.data((2, 12), "INT64"), (4, 6)))
    prepare(graph := b.finish(b.op("Reshape", x, shape=(24,)), takes="FLOAT"))
    assert types(graph) == {"Reshape": 2, "Const": 2, "Abs": 1, "Cast": 1, "Data": 1, "NetOutput": 1}
    assert [len(node.inputs) for node in graph.nodes if node.type == "Reshape"] == [2, 2]


def test_mismatch_on_a_constant_is_folded():
    b = Builder()
    total = b.op("Add", b.const(np.full((2, 1, 3), 1.5)), b.data((2, 1, 3), "FLOAT16"), takes="FLOAT16")
    prepare(graph := b.finish(total))
    assert types(graph) == {"Const": 1, "Data": 1, "Add": 1, "NetOutput": 1}
    value = value_of(total.node.inputs[0])
    assert (value.dtype, value.tolist()) == (np.float16, [[[1.5] * 3]] * 2)


@pytest.mark.parametrize("shape", [(-1, 4), (-2,)])
def test_edges_of_the_repair_unknown_shape_is_an_error(shape):
    b = Builder()
    with pytest.raises(GraphError, match=r"'reshape1'.*unknown"):
        autofuse(b.finish(b.op("Reshape", b.data(), shape=shape)))


def test_edges_of_the_repair_scalar_gets_an_empty_const():
    b = Builder()
    reshape = b.op("Reshape", b.data((1, 1)), shape=())
    prepare(b.finish(reshape))
    shape = reshape.node.inputs[1]
    assert (shape.tensor, shape.node.attrs["value"].data) == (TensorDesc("INT64", (0,)), b"")


@pytest.mark.parametrize(
    ("kind", "inputs", "attrs", "expected"),
    [
        ("AddV2", [[1, 2], 3], {}, [4, 5]),
        ("ConcatV2", [[1], [2, 3], 0], {}, [1, 2, 3]),
        ("Equal", [[1, 2], 2], {"dtype": "BOOL"}, [False, True]),
        ("ExpandDims", [[1, 2], 1], {}, [[1], [2]]),
        ("Fill", [[2], 7], {}, [7, 7]),
        ("FloorDiv", [[-7, 7], 2], {}, [-4, 3]),
        ("FloorMod", [[-7, 7], 3], {}, [2, 1]),
        ("Greater", [[1, 3], 2], {"dtype": "BOOL"}, [False, True]),
        ("Identity", [[1]], {}, [1]),
        ("Less", [[1, 3], 2], {"dtype": "BOOL"}, [True, False]),
        ("LogicalNot", [[0, 1]], {"dtype": "BOOL"}, [True, False]),
        ("Minimum", [[1, 3], 2], {}, [1, 2]),
        ("Pack", [[1, 2], [3, 4]], {"axis": 1}, [[1, 3], [2, 4]]),
        ("RealDiv", [[1, 3], 2], {"dtype": "FLOAT"}, [0.5, 1.5]),
        ("Reciprocal", [[4]], {"dtype": "FLOAT"}, [0.25]),
        ("ReduceMin", [[[1, 2], [3, 4]], 1], {}, [1, 3]),
        ("ReduceProd", [[2, 3, 4], [0]], {}, 24),
        ("Rsqrt", [[4]], {"dtype": "FLOAT"}, [0.5]),
        ("Sqrt", [[9]], {"dtype": "FLOAT"}, [3]),
        ("Square", [[-3]], {}, [9]),
    ],
)
def test_folded_values(kind, inputs, attrs, expected):
    b = Builder()
    graph = b.finish(b.op(kind, *[b.const(value, "INT64") for value in inputs], shape=np.shape(expected), **attrs))
    assert operators_folded(graph) == 1
    assert value_of(graph.ordered()[-1].inputs[0]).tolist() == expected
    assert types(graph) == {"Const": 1, "NetOutput": 1}


def test_a_constant_is_clipped_to_a_narrower_float():
    b = Builder()
    fold_constants(graph := b.finish(b.op("Cast", b.const([-1e9, 1, 1e9]), dtype="FLOAT16")))
    assert value_of(graph.ordered()[-1].inputs[0]).tolist() == [-65504, 1, 65504]


@pytest.mark.parametrize(
    "make",
    [
        lambda b: b.op("Neg", b.const([1], dumped=False)),
        lambda b: b.op("Neg", b.const([1]), no_need_constant_folding=True),
        lambda b: b.op("Neg", b.const([1]), layout="FRACTAL_NZ"),
        lambda b: b.op("Neg", b.const([1]), shape=(-1,)),
        lambda b: b.op("Neg", b.const([1]), shape=(2,)),
        lambda b: b.op("Neg", b.const(np.ones(MAX_ELEMENTS + 1))),
        lambda b: b.op("Fill", b.const([1 << 40], "INT64"), b.const(1), shape=(1 << 40,)),
        lambda b: b.op("Add", b.const([1, 2]), b.const([1, 2, 3])),
        lambda b: b.op("Pack", b.const(1), b.const(2), shape=(2,), axis="first"),
    ],
)
def test_what_is_not_folded(make):
    b = Builder()
    assert operators_folded(b.finish(make(b))) == 0


def controlled(port, before):
    port.node.add_control(before.node)
    return port


@pytest.mark.parametrize(
    ("make", "merged"),
    [
        (lambda b, x: [b.op("Mul", b.op("Add", x, x), x) for _ in "ab"], ["add2", "mul2"]),
        (lambda b, x: [b.op("Relu", x) for _ in "ab"], []),
        (lambda b, x: [b.op("Add", x, x, scale=scale) for scale in (0.0, -0.0)], []),
        (lambda b, x: [b.op("Add", x, x, no_need_constant_folding=True) for _ in "ab"], []),
        (lambda b, x: [b.op("Add", x, b.const(1, dumped=False)) for _ in "ab"], []),
        (lambda b, x: [b.op("Add", x, x), controlled(b.op("Add", x, x), b.data())], []),
        (lambda b, x: [b.op("Cast", x, dtype=dtype) for dtype in ("FLOAT16", "INT32")], []),
    ],
)
def test_what_counts_as_a_common_subexpression(make, merged):
    b = Builder()
    gone = merge_common_subexpressions(b.finish(*make(b, b.data())))
    assert [node.name for nodes in gone.values() for node in nodes] == merged


def test_control_edges_survive_merging_and_folding():
    b = Builder()
    x = b.data()
    kept, twin = b.op("Add", x, x), b.op("Add", x, x)
    folded = b.op("Neg", controlled(b.const(1), x))
    last = controlled(b.op("Abs", folded), twin)
    prepare(graph := b.finish(kept, twin, last))
    controls = {node.name: sorted(before.name for before in node.controls) for node in graph.nodes if node.controls}
    assert controls == {"const1": ["data1"], "neg1": ["const1"], "abs1": ["add1", "neg1"]}
