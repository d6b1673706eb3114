"""What is reported of branches: launches, costs, those never taken, and faults."""

import pytest

from cannstream.graphs import branches, motion
from cannstream.graphs.finding import Measured
from cannstream.graphs.model import Graph, Node, Port
from support.branch_lowering import lower_branches
from support.execute_graphs import Model, Scope, named


def graph(*members):
    """A member is a launched operator's name, or a node."""
    result = Graph("g")
    for member in (Node("in", "Data"), *members, Node("out", "NetOutput")):
        result.add(Node(member, "Relu") if isinstance(member, str) else member)
    return result


def owner(name, kind, *graphs):
    node = Node(name, kind)
    for each in graphs:
        node.add_subgraph(each)
    return node


def nested():
    inner = owner("inner", "Case", graph("c0"), graph("c1"), graph("c2"))
    return graph("first", owner("outer", "If", graph("t", inner), graph("e1", "e2")))


def report(root, **runs):
    """Each run takes 10 ns."""
    measured = {name: Measured(count, 10 * count) for name, count in runs.items()}
    return {(each.rule, each.nodes[0]): each for each in branches.findings(root, measured)}


def rows(finding):
    return [tuple(row.values()) for row in finding.evidence["branches"]]


def test_without_a_profile_each_branch_has_its_launches():
    outer, inner = branches.findings(nested(), None)
    assert (outer.rule, outer.nodes) == ("branches", ("outer", "t", "inner", "e1", "e2"))
    assert rows(outer) == [("then", 4), ("else", 2)]
    assert rows(inner) == [("branch_0", 1), ("branch_1", 1), ("branch_2", 1)]


def test_costs_include_nested_branches():
    found = report(nested(), first=9, t=7, c0=5, c2=2, e1=2, e2=2)
    assert set(found) == {("branch_cost", "outer"), ("branch_cost", "inner"), ("branch_never_taken", "inner")}
    assert rows(found["branch_cost", "outer"]) == [("then", 4, 7, 140), ("else", 2, 2, 40)]
    assert rows(found["branch_cost", "inner"]) == [
        ("branch_0", 1, 5, 50),
        ("branch_1", 1, 0, None),
        ("branch_2", 1, 2, 20),
    ]
    assert found["branch_never_taken", "inner"].nodes == ("inner", "c1")


def test_runs_come_from_nested_branches_but_not_from_a_loops_turns():
    inner = owner("inner", "If", graph("a"), graph("b"))
    loop = owner("loop", "While", graph("test"), graph("body"))
    found = report(graph(owner("if", "If", graph(inner), graph("once", loop))), a=3, b=4, once=2, test=52, body=50)
    assert [row[2] for row in rows(found["branch_cost", "if"])] == [7, 2]


def test_what_lies_in_a_branch_never_taken_is_not_reported_again():
    found = report(nested(), first=2, e1=2, e2=2)
    assert set(found) == {("branch_cost", "outer"), ("branch_never_taken", "outer"), ("branches", "inner")}


def test_a_branch_that_could_run_unseen_is_not_called_never_taken():
    maybe_empty = owner("inner", "If", graph("a"), graph())
    for silent in (graph(), graph(Node("view", "Reshape")), graph(maybe_empty), None):
        found = report(graph(owner("if", "If", graph("t"), silent)), t=3)
        assert not any(rule == "branch_never_taken" for rule, _ in found)
        assert [row[2] for row in rows(found["branch_cost", "if"])] == [3, None]


def test_a_branch_is_never_taken_if_only_the_silent_one_can_have_run():
    assert ("branch_never_taken", "if") in report(graph("first", owner("if", "If", graph("t"), graph())), first=3)


def test_a_profile_of_something_else_proves_nothing():
    for runs in ({}, {"stranger": 3}, {"first": 3}):
        assert {rule for rule, _ in report(nested(), **runs)} == {"branches"}
    assert set(report(graph("first", owner("if", "If", graph("t"), graph())), stranger=3)) == {("branches", "if")}


def test_a_profile_without_device_times_gives_runs():
    cost, _ = branches.findings(graph(owner("if", "If", graph("t"), graph("e"))), {"t": Measured(3, None)})
    assert rows(cost) == [("then", 1, 3, None), ("else", 1, 0, None)]


def lowered():
    model = Model()
    main, [data] = model.main, model.data(1)

    def side(name):
        def build(scope):
            scratch = scope.guard(scope.op("AllocMemHbm", data, name=f"scratch_{name}"), name=f"free_{name}")
            result = scope.guard(scope.op("AllocMemHbm", scope.op("Tiling", data, name=f"tiling_{name}"), name=name))
            scope.node("LaunchKernelWithHandle", scratch, result, name=f"launch_{name}")
            return [result]

        return build

    main.returns(main.op("F", Port(main.choose(data, side("t"), side("e"), name="if"))))
    lower_branches(model.root)
    return model.root


def test_an_execute_graph_counts_launch_kernels_and_skips_the_frame():
    assert rows(report(lowered())["branches", "if"]) == [("then", 1), ("else", 1)]
    found = report(lowered(), launch_t=4, tiling_t=8)
    assert [row[:3] for row in rows(found["branch_cost", "if"])] == [("then", 1, 4), ("else", 1, 0)]
    assert found["branch_never_taken", "if"].nodes == ("if", "launch_e")


def faults(root):
    return [(each.evidence["fault"], *each.nodes) for each in branches.findings(root, None) if "fault" in each.evidence]


def test_an_intermediate_without_its_guarder_leaks():
    root = lowered()
    guarder = named(root, "free_e")
    guarder.graph.remove(guarder)
    assert faults(root) == [("leak", "if", "scratch_e")]


def test_returning_a_value_that_the_branch_releases():
    root = lowered()
    for side in "te":
        named(root, side).consumers()[-1].set_input(0, Port(named(root, f"scratch_{side}")))
        del named(root, side).attrs["GuarderNodeType"]
    assert faults(root) == [("double_release", "if", "scratch_t", "scratch_e")]
    [guarder] = [node for node in named(root, "if").consumers() if node.type == "FreeMemory"]
    guarder.graph.remove(guarder)
    assert faults(root) == [("early_release", "if", "scratch_t", "scratch_e")]


def test_a_dump_without_guarder_marks_gives_no_false_alarm():
    root = lowered()
    for node in root.all_nodes():
        node.attrs.pop("GuarderNodeType", None)
    assert faults(root) == []


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("owned", [False, True])
def test_the_spare_guarder_on_an_operators_addresses_is_no_fault(owned, nested):
    model = Model()
    main, [data] = model.main, model.data(1)

    def side(scope):
        address = scope.op("Address")
        return [scope.op("Shape"), scope.guard(address) if owned else address]

    def operator(scope):
        node = scope.choose(scope.op("GenIndexForIf", data), side, side)
        # The lowering adds the other one, if the branches own the address.
        return [scope.guard(Port(node, 1))]

    main.returns(*([Port(main.choose(data, operator, operator))] if nested else operator(main)))
    lower_branches(model.root)
    assert faults(model.root) == []
    node = next(each.consumers()[0] for each in model.root.all_nodes() if each.type == "GenIndexForIf")
    for name in ("second", "third"):
        node.graph.add(Node(name, "FreeMemory", [Port(node, 1)], attrs={"ReleaseResourceIndex": 0}))
    assert "double_release" in {fault for fault, *_ in faults(model.root)}


def test_deep_nesting_needs_no_recursion():
    model = Model()
    scope, [value] = model.main, model.data(1)
    for _ in range(1200):
        node = scope.node("Case", value)
        scope.returns(Port(node))
        scope = Scope(model, node, scope)
        value = scope.op("InnerData", index=0)
    scope.returns(scope.op("LaunchKernelWithFlag", value, scope.const()))
    lower_branches(model.root)
    assert [rows(each) for each in branches.findings(model.root, None)] == [[("branch_0", 1)]] * 1200
    assert [each.rule for each in motion.findings(model.root, None)] == ["constant_motion"]
