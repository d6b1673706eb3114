"""What the findings say."""

import pytest

from cannstream.graphs.autofuse import findings
from cannstream.graphs.autofuse.preparation import disagreeing_edges
from cannstream.graphs.reading import read_dump
from cannstream.graphs.schedule.traits import traits_of
from support.compute_graphs import Builder
from support.fusion import autofuse
from support.shared import SHARED, needs_shared

# Of the builder's usual tensor.
BYTES = 4 * 8 * 4
ON = "--enable_autofuse=true"


@pytest.fixture
def b():
    return Builder()


def found(graph, rule, **options):
    return [finding for finding in findings(graph, **options) if finding.rule == rule]


def test_a_group_with_its_savings_flags_end_and_traits(b):
    graph = b.finish(b.chain(b.data(), "Abs", "Neg", "Relu", "SoftmaxV2"))
    (group,) = findings(graph)
    assert (group.rule, group.nodes, group.saves) == ("fusion_group", ("abs1", "neg1", "relu1"), "all_but_longest")
    assert (group.launches, group.bytes, group.evidence["flags"]) == (2, 2 * BYTES, ON)
    assert "ends at SoftmaxV2 softmaxv21: autofuse has no lowering" in group.advice
    assert group.evidence["traits"] == traits_of(graph.nodes[1:4])
    assert group.evidence["caveats"] == []


def test_a_tensor_that_is_read_outside_is_not_saved_even_through_a_view(b):
    direct = b.op("Abs", b.data())
    view = b.reshape(b.op("Neg", direct), (32,))
    (group,) = findings(b.finish(direct, view, b.op("Tanh", b.reshape(b.op("Relu", view), (8, 4)))))
    assert (len(group.nodes), group.launches, group.bytes) == (6, 3, BYTES)


def test_marked_casts_save_nothing_and_end_nothing(b):
    x = b.op("Neg", b.op("Abs", b.data()), takes="FLOAT16")
    (group,) = findings(b.finish(b.op("SoftmaxV2", x, takes="FLOAT")))
    assert (group.nodes, group.launches, group.bytes) == (("abs1", "neg1"), 1, BYTES)
    assert group.evidence["ended_by"]["node"] == "softmaxv21"


def test_unknown_sizes_are_said(b):
    (group,) = findings(b.finish(b.chain(b.data((-1, 8)), "Abs", "Neg")))
    assert (group.bytes, group.evidence["tensors_of_unknown_size"]) == (0, 1)
    assert "1 intermediate of unknown size" in group.summary


def test_a_group_says_what_each_optional_pass_adds(b):
    (group,) = findings(b.finish(b.op("Sqrt", b.reduce(b.chain(b.data(), "SliceD", "Abs", "Neg")))))
    assert group.evidence["flags"] == f"{ON};--autofuse_enable_pass=reduce,slice"
    assert (group.launches, group.evidence["passes"]) == (4, {"reduce": 2, "slice": 1})
    assert f"{ON} alone saves 1 launch; reduce adds 2; slice adds 1" in group.advice


def test_a_rule_that_ends_a_group_is_named(b):
    first, _ = findings(b.finish(b.chain(b.data(), *["Abs"] * 70)))
    assert first.evidence["ended_by"] == {
        "node": "abs65",
        "type": "Abs",
        "reason": "a group holds at most 64 operators",
    }


def test_old_control_flow_skips_stage_two(b):
    merge = b.op("Merge", b.op("Enter", b.data()))
    merge.node.add_input(b.chain(merge, "Abs", "Exp", "Neg", "NextIteration"))
    (group,) = findings(b.finish(b.op("Exit", merge)))
    assert (group.nodes, group.evidence["ended_by"]["reason"]) == (("abs1", "exp1"), "a chain is cut after Exp")


def test_groups_in_subgraphs(b):
    bodies = (lambda inner, x: inner.chain(x, "Abs", "Neg"), lambda inner, x: inner.op("Abs", x))
    (group,) = findings(b.finish(b.branch(b.data((), "BOOL"), b.data(), *bodies)))
    assert group.nodes == ("if1_0/abs1", "if1_0/neg1")


def test_nothing_to_gain_in_a_single_op_graph():
    b = Builder(_single_op_scene=True)
    (finding,) = findings(b.finish(b.chain(b.data(), "Abs", "Neg")))
    assert (finding.rule, finding.evidence["reason"], finding.saves) == ("no_fusion", "single_op", "nothing")


def test_nothing_to_gain_in_a_fused_graph(b):
    autofuse(graph := b.finish(b.chain(b.data(), "Abs", "Neg")))
    assert [finding.evidence["reason"] for finding in findings(graph)] == ["already_fused"]


def test_nothing_to_gain_without_neighbours_that_lower(b):
    graph = b.finish(b.chain(b.data(), "MatMul", "Relu"))
    (finding,) = findings(graph)
    assert (finding.evidence["reason"], "3510" in finding.advice) == ("no_neighbours", True)
    assert [finding.rule for finding in findings(graph, architecture=3510)] == ["fusion_group"]


def test_a_later_stage_is_said(b):
    (group,) = findings(b.finish(b.chain(b.data(layout="FRACTAL_NZ"), "Abs", "Neg")))
    assert "later stage than autofuse's input" in group.advice


def test_an_unknown_reshape_costs_only_its_own_place_in_a_group(b):
    x = b.op("Reshape", b.chain(b.data(), "Abs", "Neg"), shape=(-1,))
    groups = findings(b.finish(b.chain(x, "Abs", "Neg")))
    assert [group.nodes for group in groups] == [("abs1", "neg1"), ("abs2", "neg2")]
    assert all("Reshape reshape1 has no shape input" in group.advice for group in groups)


def test_duplicate_casts_are_found_through_views_and_said_once(b):
    x = b.data()
    casts = [b.op("Cast", port, dtype="FLOAT16") for port in (x, x, b.reshape(x, (32,)), b.data())]
    graph = b.finish(*casts, b.op("Cast", x, dtype="INT32"))
    (finding,) = found(graph, "duplicate_conversion")
    assert (finding.nodes, finding.launches, finding.bytes, finding.saves) == (("cast2", "cast3"), 2, BYTES, "all")
    assert not found(graph, "common_subexpression")


def test_casts_of_a_variable_at_different_times_are_no_duplicates(b):
    variable = b.add("Variable", [], [], [b.data().tensor])
    early, late = (b.op("Cast", variable, dtype="FLOAT16") for _ in "ab")
    late.node.add_control(b.op("Assign", variable, b.data()).node)
    assert not found(b.finish(early, late), "duplicate_conversion")


def test_transdatas_are_duplicates_only_of_the_same_axes(b):
    x = b.data()
    ports = (x, b.reshape(b.reshape(x, (32,)), (4, 8)), b.reshape(x, (8, 4)))
    graph = b.finish(*[b.op("TransData", port, layout="FRACTAL_NZ", shape=(1, 1, 16, 16)) for port in ports])
    assert [finding.nodes for finding in found(graph, "duplicate_conversion")] == [("transdata2",)]


@pytest.mark.parametrize(
    ("dtype", "through", "lossy"),
    [
        ("FLOAT16", "FLOAT", False),
        ("BF16", "FLOAT", False),
        ("INT8", "FLOAT16", False),
        ("BOOL", "UINT8", False),
        ("UINT8", "INT16", False),
        ("FLOAT", "FLOAT16", True),
        ("FLOAT16", "BF16", True),
        ("BF16", "FLOAT16", True),
        ("INT32", "FLOAT", True),
        ("FLOAT16", "INT64", True),
        ("INT8", "UINT32", True),
        ("FLOAT", "HIFLOAT8", True),
    ],
)
def test_a_cast_round_trip_says_whether_it_is_lossy(b, dtype, through, lossy):
    there = b.reshape(b.op("Cast", b.data(dtype=dtype), dtype=through), (32,))
    (trip,) = found(b.finish(b.op("Cast", there, dtype=dtype)), "round_trip_conversion")
    assert (trip.nodes, trip.launches, trip.saves) == (("cast1", "cast2"), 2, "all")
    assert (trip.evidence["lossy"], "changes results" in trip.advice) == (lossy, lossy)


def test_the_first_half_of_a_round_trip_stays_if_another_reads_it(b):
    there = b.op("Cast", b.data(), dtype="FLOAT16")
    graph = b.finish(b.op("Cast", there, dtype="FLOAT"), b.reshape(there, (32,)))
    assert [trip.nodes for trip in found(graph, "round_trip_conversion")] == [("cast2",)]


def test_no_cast_is_in_two_round_trips(b):
    x = b.data()
    for dtype in ("FLOAT16", "FLOAT", "FLOAT16"):
        x = b.op("Cast", x, dtype=dtype)
    assert [trip.nodes for trip in found(b.finish(x), "round_trip_conversion")] == [("cast1", "cast2")]


@pytest.mark.parametrize(("shape", "count"), [((4, 8), 1), ((4, 16), 0)])
def test_a_transdata_round_trip_must_restore_the_shape(b, shape, count):
    there = b.op("TransData", b.data(), layout="FRACTAL_NZ", shape=(1, 1, 16, 16))
    trips = found(b.finish(b.op("TransData", there, layout="ND", shape=shape)), "round_trip_conversion")
    assert [(trip.nodes, trip.evidence["lossy"]) for trip in trips] == [(("transdata1", "transdata2"), False)] * count


def test_a_common_subexpression_is_reported_and_left_out_of_groups(b):
    x = b.data()
    group, repeat = findings(b.finish(b.op("Sub", b.op("Mul", x, x), b.op("Mul", x, x))))
    assert (group.nodes, repeat.rule, repeat.nodes) == (("mul1", "sub1"), "common_subexpression", ("mul2",))


@needs_shared
@pytest.mark.parametrize(("number", "count"), [("00015", 57), ("00026", 0), ("00046", 0), ("00000062", 0)])
def test_edges_whose_dtypes_disagree_in_real_dumps(number, count):
    (path,) = (SHARED / "graphs").glob(f"ge_proto_{number}_*")
    assert sum(len(disagreeing_edges(graph)) for graph in read_dump(path).root.graphs()) == count
