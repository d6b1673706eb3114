"""Traits of groups as compute graphs hold them."""

import pytest

from cannstream.graphs.schedule.traits import describe, traits_of
from support.fusion_groups import Group


@pytest.mark.parametrize("rows", [32, -1])
@pytest.mark.parametrize("dumped", [True, False])
@pytest.mark.parametrize("keep_dims", [True, False])
def test_softmax(rows, dumped, keep_dims):
    g = Group("FLOAT16")
    x, axes = g.data(rows, 128), g.const(-1, dumped=dumped)

    def reduced(type, source, name):
        port = g.op(type, source, axes, to=(rows, 1) if keep_dims else (rows,), name=name)
        return port if keep_dims else g.op("ExpandDims", port, axes, to=(rows, 1))

    exp = g.op("Exp", g.op("Sub", x, reduced("ReduceMax", x, "max"), name="sub"))
    g.op("RealDiv", exp, reduced("ReduceSum", exp, "sum"), name="div")
    assert traits_of(g.members) == {
        "contiguous": True,
        "broadcasts": [
            {"node": name, "from": [rows, 1], "to": [rows, 128], "pattern": "contiguous", "steps": 1}
            for name in ("sub", "div")
        ],
        "broadcasts_complete": True,
        "tail_aligned": True,
        "remove_pads": 0,
        "reduces": [{"node": name, "axes": [1], "last_axis": True, "full_load": True} for name in ("max", "sum")],
        "norm_structure": True,
        "concats": [],
        "order": [member.name for member in g.members],
    }


def test_layer_norm():
    g = Group()
    x = g.data(2, 16, 100)
    centred = g.op("Sub", x, g.op("ReduceMeanD", x, to=(2, 16, 1), axes=(2,)))
    variance = g.op("ReduceMeanD", g.op("Square", centred), to=(2, 16, 1), axes=(-1,))
    scaled = g.op("Mul", centred, g.op("Rsqrt", g.op("Add", variance, g.data())))
    g.op("Add", g.op("Mul", scaled, g.data(100)), g.data(100))
    assert describe(traits_of(g.members)) == [
        "contiguous loads",
        "unaligned tail",
        "contiguous broadcast (5 times)",
        "unaligned variant with 5 RemovePad",
        "last-axis reduce needing a full load (2 times)",
        "norm structure",
    ]


@pytest.mark.parametrize(
    ("layout", "bias", "pattern", "steps"),
    [("NHWC", [1, 1, 1, 8], "contiguous", 1), ("NCHW", [1, 8, 1, 1], "neither", 2)],
)
def test_bias_add(layout, bias, pattern, steps):
    g = Group()
    g.op("Relu", g.op("BiasAdd", g.data(2, 8, 8, 8), g.data(8), data_format=layout, name="bias"))
    expected = {"node": "bias", "from": bias, "to": [2, 8, 8, 8], "pattern": pattern, "steps": steps}
    assert traits_of(g.members)["broadcasts"] == [expected]


@pytest.mark.parametrize(
    ("part", "whole", "given", "axis", "first"),
    [
        ((1, 3, 4), (1, 6, 4), None, 1, True),
        ((2, 3, 4), (2, 3, 8), None, 2, False),
        ((-1, 3), (-1, 6), None, 1, None),
        ((-1, 3), (-1, 3), None, 0, True),
        ((-1, -1), (-1, -1), None, None, None),
        ((2, -1, -1), (2, -1, -1), -1, 2, False),
    ],
)
def test_concat(part, whole, given, axis, first):
    g = Group()
    constant = g.const(given or 0, dumped=given is not None)
    g.op("ConcatV2", g.op("Abs", g.data(*part)), g.data(*part), constant, to=whole, name="cat")
    assert traits_of(g.members)["concats"] == [{"node": "cat", "axis": axis, "first_axis": first}]


@pytest.mark.parametrize(
    ("before", "after", "axes", "last_axis"),
    [
        ((4, 8), (8,), [0], False),
        ((4, 8), (), [0, 1], True),
        ((4, 4), (4,), None, None),
        ((4, 4, 8), (4, 8), None, False),
        ((4, 4, 8), (4,), None, True),
        ((-1, -1), (-1,), None, None),
        ((-2,), (-2,), None, None),
    ],
)
def test_reduce_axes_without_their_payload(before, after, axes, last_axis):
    g = Group()
    g.op("ReduceSum", g.op("Abs", g.data(*before)), g.const(0, dumped=False), to=after, name="sum")
    assert traits_of(g.members)["reduces"] == [
        {"node": "sum", "axes": axes, "last_axis": last_axis, "full_load": False}
    ]


@pytest.mark.parametrize(
    ("type", "shape", "to", "attrs", "contiguous"),
    [
        ("SliceD", (8, 8), (4, 8), {"offsets": (2, 0)}, True),
        ("Slice", (8, 8), (8, 4), {}, False),
        ("SliceD", (-1, 8), (-1, 4), {"offsets": (0, 0)}, False),
        ("StridedSliceD", (8, 8), (4, 8), {"begin": (0,), "end": (8,), "strides": (2,)}, False),
        ("StridedSlice", (8, 8), (4, 8), {}, None),
        ("TransposeD", (8, 8), (8, 8), {"perm": (1, 0)}, False),
        ("Transpose", (8, 8), (8, 8), {}, None),
        ("Transpose", (4, 8), (8, 4), {}, False),
        ("Transpose", (1, -1, 8), (-1, 1, 8), {}, True),
    ],
)
def test_slices_and_transposes_give_strided_loads(type, shape, to, attrs, contiguous):
    g = Group()
    g.op("Abs", g.op(type, g.data(*shape), to=to, **attrs))
    assert traits_of(g.members)["contiguous"] is contiguous


@pytest.mark.parametrize(("axis", "to", "contiguous"), [(0, (4, 8), True), (1, (8, 4), False)])
def test_a_strided_slice_by_axes(axis, to, contiguous):
    g = Group()
    g.op("Abs", g.op("StridedSliceV2", g.data(8, 8), g.const(0), g.const(4), g.const(axis), to=to))
    assert traits_of(g.members)["contiguous"] is contiguous


def test_unrelated_unknown_sizes_may_hide_a_broadcast():
    g = Group()
    g.op("Add", g.op("ReduceSumD", g.data(8, -1), to=(-1,), axes=(0,)), g.data(-1))
    assert describe(traits := traits_of(g.members)) == [
        "contiguous loads",
        "tail alignment unknown",
        "broadcasts unknown",
        "outer-axis reduce that may need a full load",
    ]
    assert traits["remove_pads"] is None


def test_the_order_puts_a_reduce_after_the_other_readers_of_its_input():
    g = Group()
    x = g.data(4, 8)
    g.op("Sqrt", g.op("Squeeze", g.op("ReduceSumD", x, to=(4, 1), name="sum"), to=(4,), name="view"), name="root")
    g.op("Abs", x, name="abs")
    assert traits_of(g.members)["order"] == ["abs", "sum", "view", "root"]


def test_the_gradients_of_beta_and_gamma_reduce_the_leading_axes():
    g = Group()
    g.op("LayerNormBetaGammaBackpropV2", g.data(8, 8, 8), g.data(8, 8, 8), to=(8,))
    assert [reduce["axes"] for reduce in traits_of(g.members)["reduces"]] == [[0, 1], [0, 1]]


def test_the_operands_of_a_matmul_are_not_broadcast():
    g = Group()
    g.op("Relu", g.op("MatMulV2", g.data(4, 1), g.data(1, 8), to=(4, 8)))
    assert describe(traits_of(g.members)) == ["contiguous loads", "aligned tail"]
