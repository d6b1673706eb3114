"""Lowering of If and Case."""

import pytest

from cannstream.graphs.branches.check import faults
from cannstream.graphs.model import GraphError, Port, TensorDesc
from support.branch_lowering import lower_branches
from support.execute_graphs import Model, Run, assert_well_formed, of_type, readers_of, snapshot, types


@pytest.fixture
def model():
    model = Model()
    model.d0, model.d1, model.d2 = model.data(3)
    return model


def lower(model, *branches, kind="If"):
    """Also checks what holds in every case."""
    node = model.main.choose(model.d0, *branches, kind=kind)
    model.main.returns(model.main.op("Sum", *(Port(node, output) for output in range(len(node.output_tensors)))))
    lower_branches(model.root)
    assert_well_formed(model.root)
    assert faults(model.root) == []
    assert Run(model.root).faults == set()
    once = snapshot(model.root)
    lower_branches(model.root)
    assert snapshot(model.root) == once
    return node


def guarded(node):
    return [(use.node.inputs[0].output, use.node.type) for use in node.uses() if use.node.type.startswith("Free")]


def returned(branch):
    return [(port.node.type, port.output) for port in of_type(branch, "InnerNetOutput")[0].inputs]


def plain(scope):
    return scope.op("Plain")


def owned(scope, kind="FreeMemory"):
    return scope.guard(scope.op("Owned"), kind=kind)


@pytest.mark.parametrize(("kind", "number"), [("If", 2), ("Case", 2), ("Case", 3)])
def test_case_1_control_frame(model, kind, number):
    node = lower(model, *[lambda scope: [plain(scope)]] * number, kind=kind)
    frame = node.subgraphs[0]
    assert len(node.subgraphs) == number + 1
    singles = dict.fromkeys(("InnerData", "SwitchNotify", "WatcherPlaceholder", "WaitAnyone"), 1)
    assert types(frame) == singles | {"BranchPivot": number, "BranchDone": number}
    [switch] = of_type(frame, "SwitchNotify")
    assert switch.attrs["_request_watcher"] is True
    assert [node.type for node in readers_of(Port(switch, 0))] == ["WatcherPlaceholder"]
    for branch in range(1, number + 1):
        [pivot] = readers_of(Port(switch, branch))
        [done] = pivot.followers
        assert [(each.type, each.attrs["branch"]) for each in (pivot, done)] == [
            ("BranchPivot", branch),
            ("BranchDone", branch),
        ]
        assert done.followers == of_type(frame, "WaitAnyone")


@pytest.mark.parametrize(
    ("kind", "counts", "cause"),
    [
        ("If", (2, 1), "return 2 and 1 values"),
        ("If", (None, None), "no branch"),
        ("Case", (), "no branch"),
        ("Case", (1, None, 1), "branch_1 is missing"),
        ("If", (1, None), "return 1 and 0 values"),
    ],
)
def test_case_2_rejections(model, kind, counts, cause):
    branches = [count and (lambda scope, count=count: [plain(scope)] * count) for count in counts]
    with pytest.raises(GraphError, match=cause):
        lower(model, *branches, kind=kind)


def test_case_2_a_missing_condition_is_rejected(model):
    model.d0 = None
    with pytest.raises(GraphError, match="no condition"):
        lower(model, lambda scope: [], lambda scope: [])


@pytest.mark.parametrize("side", [0, 1])
def test_case_2_a_one_sided_if_may_return_nothing(model, side):
    branches = [None, None]
    branches[side] = lambda scope: [plain(scope)][:0]
    node = lower(model, *branches)
    assert types(node.subgraphs[2 - side]) == {"InnerNetOutput": 1}
    assert "Plain" in types(node.subgraphs[1 + side])


@pytest.mark.parametrize("kind", ["FreeMemory", "FreeFftsMem"])
def test_case_3_guarded_in_both_branches(model, kind):
    def then(scope):
        return [scope.guard(scope.op("F", owned(scope, kind)), kind=kind), model.d1]

    node = lower(model, then, lambda scope: [owned(scope, kind), model.d1])
    assert guarded(node) == [(0, kind)]
    [kept] = of_type(node.subgraphs[1], kind)
    assert kept.inputs[0].node.type == "Owned"
    assert not of_type(node.subgraphs[2], kind)
    assert not any(each.type in ("IdentityAddr", "PointFromInputs") for each in model.root.all_nodes())
    assert [before.type for before in of_type(model.main.graph, kind)[0].controls] == ["Sum"]


def test_case_4_guarded_in_one_branch(model):
    node = lower(model, lambda scope: [model.d1, owned(scope)], lambda scope: [model.d1, plain(scope)])
    _, then, otherwise = node.subgraphs
    assert guarded(node) == [(1, "FreeMemory")]
    assert types(then) == {"InnerData": 1, "Owned": 1, "InnerNetOutput": 1}
    assert returned(otherwise) == [("InnerData", 0), ("IdentityAddr", 0)]
    assert of_type(otherwise, "IdentityAddr")[0].inputs[0].node.type == "Plain"


def test_case_5_one_identity_addr_for_each_branch(model):
    def then(scope):
        a = scope.node("A", outputs=2)
        return [Port(a), scope.op("B"), Port(a), Port(a, 1)]

    node = lower(model, then, lambda scope: [owned(scope) for _ in range(4)])
    assert [output for output, _ in guarded(node)] == [0, 1, 2, 3]
    [identity] = of_type(node.subgraphs[1], "IdentityAddr")
    assert [(port.node.type, port.output) for port in identity.inputs] == [("A", 0), ("B", 0), ("A", 0), ("A", 1)]
    assert returned(node.subgraphs[1]) == [("IdentityAddr", port) for port in range(4)]
    assert types(node.subgraphs[2]) == {"Owned": 4, "InnerNetOutput": 1}


def test_case_6_one_guarded_value_returned_twice(model):
    node = lower(model, lambda scope: [plain(scope), plain(scope)], lambda scope: [owned(scope)] * 2)
    assert [output for output, _ in guarded(node)] == [0, 1]
    assert types(node.subgraphs[2]) == {"Owned": 1, "IdentityAddr": 1, "InnerNetOutput": 1}
    assert returned(node.subgraphs[2]) == [("Owned", 0), ("IdentityAddr", 0)]


@pytest.mark.parametrize("nested", [False, True])
def test_case_7_guarded_outside(model, nested):
    model.main.guard(model.d1, kind="FreeFixedFeatureMemory")
    branches = [lambda scope: [scope.op("F", model.d1), model.d1]] * 2

    def around(scope):
        inner = scope.choose(model.d0, *branches)
        return [Port(inner), Port(inner, 1)]

    node = lower(model, around, around) if nested else lower(model, *branches)
    assert guarded(node) == [(1, "FreeFixedFeatureMemory")]
    for branch in (of_type(node.subgraphs[1], "If")[0] if nested else node).subgraphs[1:]:
        [data], [identity] = of_type(branch, "InnerData"), of_type(branch, "IdentityAddr")
        assert data.attrs["NodeWithGuarderOutside"] == "FreeFixedFeatureMemory"
        assert identity.inputs == [Port(data)]
        assert returned(branch) == [("F", 0), ("IdentityAddr", 0)]


def test_case_8_pass_through_conflict(model):
    node = lower(model, lambda scope: [model.d1, plain(scope)], lambda scope: [model.d0, plain(scope)])
    assert [returned(branch) for branch in node.subgraphs[1:]] == [[("PointFromInputs", 0), ("Plain", 0)]] * 2


def test_case_8_the_same_input_is_no_conflict(model):
    node = lower(model, *[lambda scope: [model.d1, plain(scope)]] * 2)
    assert [returned(branch) for branch in node.subgraphs[1:]] == [[("InnerData", 0), ("Plain", 0)]] * 2


def test_case_8_one_branch_of_three_passes_an_input(model):
    node = lower(model, lambda scope: [model.d1], *[lambda scope: [plain(scope)]] * 2, kind="Case")
    assert [returned(branch) for branch in node.subgraphs[1:]] == [[("PointFromInputs", 0)]] * 3


def test_case_9_several_conflicts(model):
    def then(scope):
        g = scope.node("G", outputs=2)
        return [model.d1, scope.op("F"), Port(g), Port(g, 1)]

    node = lower(model, then, lambda scope: [model.d1, model.d2, scope.op("H"), model.d0])
    for branch, local in zip(node.subgraphs[1:], "GH", strict=True):
        assert types(branch)["PointFromInputs"] == 1
        assert returned(branch) == [("InnerData", 0), ("PointFromInputs", 0), (local, 0), ("PointFromInputs", 1)]


@pytest.mark.parametrize(
    ("then", "otherwise", "expected"),
    [
        ("device", "device", "device"),
        ("following", "host", "host"),
        ("following", "following", "host"),
        ("host", "device", "unknown"),
    ],
)
def test_case_10_placement(model, then, otherwise, expected):
    def local(scope):
        value = owned(scope)
        value.node.output_tensors = [TensorDesc(attrs={"placement": then})]
        return [value]

    model.d1.node.output_tensors = [TensorDesc(attrs={"placement": otherwise})]
    assert lower(model, local, lambda scope: [model.d1]).output_tensor(0).attrs["placement"] == expected


def test_two_guarder_types_give_one_guarder_since_two_would_release_twice(model):
    node = lower(model, lambda scope: [owned(scope)], lambda scope: [owned(scope, "FreeFftsMem")])
    assert guarded(node) == [(0, "FreeMemory")]
