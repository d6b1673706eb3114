"""The rules and limits of fusion, one by one."""

import pytest

from cannstream.graphs.autofuse.grouping import Grouping
from cannstream.graphs.autofuse.lowering import ARCHITECTURES, PASSES
from cannstream.graphs.model import Port
from support.compute_graphs import Builder
from support.fusion import obstacles_with


@pytest.fixture
def b():
    return Builder()


def groups(b, *ports, architecture=2201, passes=PASSES, merge=True):
    """Each group as its members' names."""
    if ports:
        b.finish(*ports)
    ordered, limits = b.graph.ordered(), ARCHITECTURES[architecture]
    grouping = Grouping(ordered, obstacles_with(ordered, limits, passes), limits, merge=merge)
    return [" ".join(node.name for node in nodes) for nodes in grouping.groups()]


def sizes(*args, **options):
    return [len(names.split()) for names in groups(*args, **options)]


def test_an_operator_without_a_lowering_cuts_for_good(b):
    assert groups(b, b.chain(b.data(), "Abs", "Neg", "SoftmaxV2", "Abs", "Neg")) == ["abs1 neg1", "abs2 neg2"]


def test_stage_one_cuts_after_exp_and_stage_two_merges(b):
    assert groups(b, b.chain(b.data(), "Abs", "Exp", "Neg", "Relu"), merge=False) == ["abs1 exp1", "neg1 relu1"]
    assert sizes(b) == [4]


def test_stage_one_cuts_at_a_control_edge(b):
    x = b.chain(b.data(), "Abs", "Neg")
    x.node.add_control(b.data().node)
    assert groups(b, b.chain(x, "Relu", "Tanh"), merge=False) == ["abs1 neg1", "relu1 tanh1"]
    assert sizes(b) == [4]


def test_stage_one_cuts_at_a_second_reader(b):
    x = b.chain(b.data(), "Abs", "Neg")
    assert groups(b, b.op("Relu", x), b.op("Tanh", x), merge=False) == ["abs1 neg1"]
    assert sizes(b) == [4]


@pytest.mark.parametrize(("readers", "expected"), [(4, [5]), (5, [])])
def test_stage_one_allows_four_readers_of_one_of_several_outputs(b, readers, expected):
    part = Port(b.op("SplitD", b.data(), outputs=2).node, 1)
    assert sizes(b, *[b.op("Abs", part) for _ in range(readers)], merge=False) == expected


def test_stage_one_cuts_between_a_slice_and_a_reduce(b):
    assert groups(b, b.reduce(b.chain(b.data(), "SliceD", "Abs")), merge=False) == ["sliced1 abs1"]


@pytest.mark.parametrize(
    ("architecture", "pieces", "merged"), [(2201, [3] * 6 + [2], [6, 6, 6, 2]), (3510, [14, 6], [14, 6])]
)
def test_limits_on_loads_and_inputs(b, architecture, pieces, merged):
    x = b.data()
    for _ in range(20):
        x = b.op("Add", x, b.data())
    assert sizes(b, x, architecture=architecture, merge=False) == pieces
    assert sizes(b, architecture=architecture) == merged


@pytest.mark.parametrize(("architecture", "most"), [(2201, 8), (3510, 14), (5102, 14)])
def test_limit_on_inputs_after_merging(architecture, most):
    for count, expected in ((most, [2]), (most + 1, [])):
        b = Builder()
        x = b.op("AddN", b.op("Exp", b.data()), *[b.data() for _ in range(count - 1)])
        assert sizes(b, x, architecture=architecture) == expected


def test_limit_on_nodes(b):
    assert sizes(b, b.chain(b.data(), *["Abs"] * 130)) == [64, 64, 2]


@pytest.mark.parametrize(("architecture", "most"), [(2201, 63), (3510, 512)])
def test_limit_on_concat_inputs(architecture, most):
    for count, expected in ((most, [2]), (most + 1, [])):
        b = Builder()
        x = b.op("ConcatD", *[b.data() for _ in range(count)], shape=(4 * count, 8))
        assert sizes(b, b.op("Abs", x), architecture=architecture) == expected


@pytest.mark.parametrize(("gibibytes", "expected"), [(6, [2]), (7, [])])
def test_limit_on_the_output_memory_of_siblings(b, gibibytes, expected):
    x = b.data((gibibytes, 1 << 28))
    assert sizes(b, b.op("Abs", x), b.op("Neg", x)) == expected


@pytest.mark.parametrize(("label", "expected"), [("a", [2]), ("b", [])])
def test_a_change_of_stream_label_cuts(b, label, expected):
    assert sizes(b, b.op("Neg", b.op("Abs", b.data(), _user_stream_label="a"), _user_stream_label=label)) == expected


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({"_super_kernel_scope": ""}, []),
        ({"_disable_autofuse_scope": True}, []),
        ({"_disable_autofuse_scope": False}, [2]),
    ],
)
def test_scopes_that_are_skipped(b, attrs, expected):
    assert sizes(b, b.op("Neg", b.op("Abs", b.data(), **attrs))) == expected


def test_empty_to_non_empty_is_skipped(b):
    assert groups(b, b.chain(b.reduce(b.data((4, 0))), "Abs", "Neg")) == ["abs1 neg1"]


@pytest.mark.parametrize(
    ("name", "kind"),
    list(zip(PASSES, "ReduceSumD ConcatD SliceD SplitD TransposeD GatherV2 MatMulV2 Conv2D".split(), strict=True)),  # noqa: SIM905
)
def test_each_optional_pass(b, name, kind):
    assert sizes(b, b.chain(b.data(), kind, "Abs"), architecture=3510, passes=[name]) == [2]
    assert sizes(b, architecture=3510, passes=set(PASSES) - {name}) == []


@pytest.mark.parametrize("kind", ["L2Loss", "Pack", "TileD", "Cast"])
def test_composites_need_no_pass(b, kind):
    assert sizes(b, b.chain(b.data(), "Abs", kind), passes=()) == [2]


def test_siblings_merge_only_if_they_share_data(b):
    x, one = b.data(), b.const(1)
    ports = b.op("Abs", x), b.op("Neg", x), b.op("Add", b.data(), one), b.op("Mul", b.data(), one)
    assert groups(b, *ports) == ["abs1 neg1"]


def test_axes_must_be_compatible(b):
    row = b.op("Abs", b.data((8,)))
    assert groups(b, b.op("Add", b.data((3, 8)), row), b.op("Mul", b.data((5, 8)), row)) == ["abs1 add1"]


def test_no_cycle_through_data(b):
    x = b.op("Abs", b.data())
    assert groups(b, b.op("Add", x, b.op("SoftmaxV2", x))) == []


def test_no_cycle_through_control_edges(b):
    x = b.op("Abs", b.data())
    between, y = b.add("NoOp", [], [], []).node, b.op("Neg", x)
    between.add_control(x.node)
    y.node.add_control(between)
    assert groups(b, y) == []


def test_no_cycle_between_two_groups(b):
    x, y = b.op("Abs", b.data()), b.op("Neg", b.data())
    assert groups(b, b.op("Add", x, b.op("SoftmaxV2", y)), b.op("Mul", y, b.op("SoftmaxV2", x))) == ["abs1 add1"]


def test_a_long_unrelated_chain_does_not_keep_neighbours_apart(b):
    x = b.op("Exp", b.data())
    assert groups(b, b.op("Add", x, b.chain(b.data(), *["SoftmaxV2"] * 1000))) == ["exp1 add1"]


def test_a_reduce_never_merges_with_a_sibling(b):
    x = b.data()
    assert groups(b, b.reduce(x), b.op("Abs", x), b.reduce(x, "ReduceMax")) == []


@pytest.mark.parametrize(("count", "expected"), [(3, [5]), (4, [2, 4])])
def test_at_most_three_elementwise_after_a_reduce(b, count, expected):
    assert sizes(b, b.chain(b.reduce(b.op("Abs", b.data())), *["Neg"] * count)) == expected


def test_the_three_after_a_reduce_are_counted_over_all_merges(b):
    total = b.op("ReduceSumD", b.data(), shape=(4, 1))
    ports = [b.op("Add", b.data((4, 1)), total) for _ in range(4)]
    assert sizes(b, *ports) == [4]


@pytest.mark.parametrize(
    ("kinds", "older", "newer"),
    [
        ("ReduceSumD ReduceMaxD", False, False),
        ("ReduceSumD SliceD", False, False),
        ("ConcatD ReduceSumD", False, False),
        ("ReduceSumD ConcatD", False, False),
        ("ConcatD ConcatD", False, False),
        ("Abs ConcatD", True, True),
        ("SliceD ConcatD", True, True),
        ("ConcatD SliceD", False, False),
        ("Abs GatherV2", False, False),
        ("GatherV2 Abs", True, True),
        ("GatherV2 ReduceSumD", False, True),
        ("GatherV2 ConcatD", False, True),
        ("Gather Abs", False, True),
        ("Abs SplitD", False, False),
        ("Abs TransposeD", True, True),
        ("TransposeD ReduceSumD", False, False),
        ("SliceD TransposeD", False, False),
        ("MatMul Relu", False, True),
        ("Relu MatMul", False, False),
        ("MatMul ReduceSumD", False, False),
        ("Conv2D Relu", False, True),
    ],
)
def test_which_kinds_fuse_in_a_row(b, kinds, older, newer):
    b.finish(b.chain(b.data(), *kinds.split()))
    assert (bool(groups(b)), bool(groups(b, architecture=3510))) == (older, newer)


@pytest.mark.parametrize(("axis", "expected"), [(0, []), (1, [2]), (-1, [2])])
def test_the_older_architecture_gathers_only_on_the_last_axis(b, axis, expected):
    rows = b.op("GatherV2", b.data(), b.data((2,), "INT32"), b.const(axis, "INT32"))
    assert sizes(b, b.op("Abs", rows)) == expected


def test_stage_three_does_not_count_views(b):
    alone = b.reshape(b.op("Abs", b.reshape(b.data(), (32,))), (8, 4))
    assert groups(b, alone, b.op("Neg", b.reshape(b.op("Relu", b.data()), (32,)))) == ["relu1 reshape3 neg1"]


def test_what_computes_a_shape_does_not_join_its_reader(b):
    shape = b.op("Abs", b.data((2,), "INT64"))
    assert groups(b, b.op("Neg", b.op("Reshape", b.data(), shape))) == []


def test_work_on_constants_is_left_to_folding_even_without_their_values(b):
    weight = b.chain(b.const([1], dumped=False), "Neg", "Abs")
    assert groups(b, b.op("Mul", b.data(), weight)) == []
