"""Constant expression motion on execute graphs."""

import pytest

from cannstream.graphs import motion
from cannstream.graphs.model import Graph, Node, Port, collect
from support.branch_lowering import lower_branches
from support.constant_motion import move_constants
from support.execute_graphs import Model, Run, assert_well_formed, named, of_type, snapshot, types


def move(model):
    """Also checks what holds in every case."""
    lower_branches(model.root)
    before = Run(model.root)
    result = move_constants(model.root)
    assert_well_formed(model.root)
    after = Run(model.root)
    assert (after.outputs, after.faults) == (before.outputs, set())
    once = snapshot(model.root)
    assert not move_constants(model.root).to_init
    assert snapshot(model.root) == once
    return result


def stays(result):
    return [(kernel.name, reason, pin.name) for kernel, reason, pin in result.stays]


def names(nodes):
    return {node.name for node in nodes}


def start():
    model = Model()
    [data] = model.data(1)
    main = model.main
    c1, c2 = main.const("c1"), main.const("c2")
    return model, main, data, c1, main.op("F", c1, c2, name="a")


def test_collect_needs_every_predecessor_but_not_a_seeds():
    model = Model()
    main, [data] = model.main, model.data(1)
    seed, stopped = main.const("seed"), main.const("stopped")
    seed.node.add_control(data.node)
    main.node("F", name="by_control").add_control(seed.node)
    main.node("F", seed, name="with_gap").add_input(None)
    main.node("F", seed, name="pinned").add_control(data.node)
    main.node("F", stopped, name="behind_stop")
    main.node("F", name="no_inputs")
    found = collect(main.graph, lambda node: node.type == "Const", lambda node: node.name == "stopped")
    assert [node.name for node in found] == ["seed", "with_gap", "by_control"]


def test_case_1_basic():
    model, main, data, _, a = start()
    main.returns(main.op("F", a, data))
    move(model)
    assert types(model.init.graph) == {"Const": 2, "F": 1, "InnerNetOutput": 1}
    assert types(main.graph) == {"Data": 1, "InnerData": 1, "F": 1, "NetOutput": 1}
    assert model.deinit.graph.nodes == []
    assert Run(model.root).kernels["a"] == 1


def propagation():
    model, main, data, c1, a = start()
    b = main.op("B", c1, a, main.const("c3"), name="b")
    main.returns(main.op("B", c1, b, data))
    return model, data, b


def test_case_2_propagation():
    model, _, _ = propagation()
    assert names(move(model).to_init) == {"c1", "c2", "c3", "a", "b"}
    assert types(model.main.graph)["InnerData"] == 2
    assert names(model.exports.producers()) == {"c1", "b"}


def test_case_3_a_control_edge_pins():
    model, data, b = propagation()
    b.node.add_control(data.node)
    result = move(model)
    assert names(result.to_init) == {"c1", "c2", "c3", "a"}
    assert types(model.main.graph) == {"Data": 1, "B": 2, "InnerData": 3, "NetOutput": 1}
    assert stays(result) == [("b", "control_edge", "d0")]


def test_case_4_output_producers_stay():
    model, main, _, _, a = start()
    output = main.returns(a)
    result = move(model)
    assert names(result.to_init) == {"c1", "c2"}
    assert types(main.graph)["InnerData"] == 2
    assert stays(result) == [("a", "output", output.name)]


def test_case_4_a_returned_const_changes_nothing():
    model = Model()
    model.main.returns(model.main.const())
    before = snapshot(model.root)
    assert not move(model).to_init
    assert snapshot(model.root) == before
    assert motion.findings(model.root, None) == []


def test_case_5_guarders_go_to_deinit():
    model, main, data, _, a = start()
    main.returns(main.op("F", main.guard(a), data))
    move(model)
    assert types(model.deinit.graph) == {"FreeMemory": 1, "InnerData": 1}
    assert types(main.graph) == {"Data": 1, "InnerData": 1, "F": 1, "NetOutput": 1}


def test_case_5_a_guarder_with_a_consumer_stays_and_keeps_its_value():
    model, main, data, _, a = start()
    result = main.op("F", main.guard(a, name="free"), data)
    main.returns(result, main.op("G", Port(main.guarders[a])))
    assert stays(move(model)) == [("a", "guarder", "free")]
    assert model.deinit.graph.nodes == []
    assert named(model.root, "free").graph is main.graph


def test_a_guarder_with_a_varying_second_input_is_refused():
    model, main, data, c1, a = start()
    b = main.op("B", main.guard(a, data, name="free"), name="b")
    c = main.guard(main.op("F", c1, name="c"), b, name="free_c")
    main.returns(main.op("F", b, c, data))
    result = move(model)
    assert names(result.to_init) == {"c1", "c2"}
    assert set(stays(result)) == {("a", "guarder", "free"), ("b", "input", "a"), ("c", "guarder", "free_c")}
    assert model.deinit.graph.nodes == []


def test_a_guarder_with_a_constant_second_input_takes_it_along():
    model, main, data, c1, a = start()
    main.returns(main.op("F", main.guard(a, c1), data))
    move(model)
    assert types(model.deinit.graph) == {"FreeMemory": 1, "InnerData": 2}


def test_a_guarder_that_something_waits_for_stays():
    model, main, data, _, a = start()
    used, later = main.op("F", main.guard(a, name="free"), data), main.op("G", data)
    later.node.add_control(main.guarders[a])
    main.returns(used, later)
    assert stays(move(model)) == [("a", "guarder", "free")]


def test_case_6_inside_a_branch():
    model = Model()
    main, [data] = model.main, model.data(1)

    def then(scope):
        return [scope.op("F", scope.op("F", scope.const("c1"), scope.const("c2"), name="a"), data)]

    node = main.choose(data, then, lambda scope: [scope.op("G", data)])
    main.returns(Port(node))
    inputs, otherwise = len(node.inputs), snapshot(node.subgraphs[-1])
    assert names(move(model).to_init) == {"c1", "c2", "a"}
    assert types(main.graph)["InnerData"] == 1
    assert len(node.inputs) == inputs + 1
    assert types(node.subgraphs[1]) == {"InnerData": 2, "F": 1, "InnerNetOutput": 1}
    assert sorted(snapshot(node.subgraphs[2])) == sorted(otherwise)


def test_case_6_an_if_with_a_constant_condition_stays():
    model = Model()
    main = model.main
    node = main.choose(main.const("c"), lambda scope: [scope.const()], lambda scope: [scope.const()], name="if")
    main.returns(main.op("F", Port(node)))
    result = move(model)
    assert names(result.to_init) == {"c"}
    assert stays(result) == [("if", "subgraphs", "if")]


def test_unused_inputs_go_at_every_level_and_indexes_close_up():
    model = Model()
    main, (d0, d1) = model.main, model.data(2)
    constant = main.const()

    def inner(scope):
        return [scope.op("F", scope.op("F", constant, name="a"), d1)]

    def outer(scope):
        return [Port(scope.choose(d0, inner, lambda each: [each.op("G")], name="inner"))]

    main.returns(Port(main.choose(d0, outer, lambda each: [each.op("G")], name="outer")))
    move(model)
    assert [port.node.type for port in named(model.root, "outer").inputs] == ["Data", "Data", "Data", "InnerData"]
    assert len(named(model.root, "inner").inputs) == 3
    assert [model.exports.inputs[port.output].node.name for port in main.owner.inputs] == ["a"]


def with_init():
    model = Model()
    init = model.init
    c1, c2 = init.const("c1"), init.const("c2")
    f = init.op("F", c1, c2, name="f")
    model.main.bring(f)
    return model, model.main, model.data(1)[0], c1, c2, f


def test_case_7_one_noop_keeps_inits_nodes_first():
    model, main, data, _, c2, f = with_init()
    model.init.op("G", c2, name="g")
    b2 = main.op("B", main.op("B", main.const("c3"), name="b1"), name="b2")
    main.returns(main.op("X", b2, f, data))
    assert names(move(model).to_init) == {"c3", "b1", "b2"}
    [noop] = of_type(model.init.graph, "NoOp")
    assert (names(noop.controls), names(noop.followers)) == ({"f", "g"}, {"b1"})


def test_case_7_a_lone_const_needs_no_noop():
    model, main, data, _, _, f = with_init()
    main.returns(main.op("X", main.const("c3"), f, data))
    assert names(move(model).to_init) == {"c3"}
    assert not of_type(model.init.graph, "NoOp")


def test_case_8_values_from_init_are_constant():
    model, main, data, c1, _, f = with_init()
    b1, b2 = main.op("B", c1, name="b1"), main.op("B", f, name="b2")
    main.returns(main.op("X", data, f, b1), main.op("Y", c1, b2))
    assert names(move(model).to_init) == {"b1", "b2"}
    [noop] = of_type(model.init.graph, "NoOp")
    assert names(noop.followers) == {"b1", "b2"}
    assert (b1.node.inputs, b2.node.inputs) == ([c1], [f])
    assert types(main.graph)["InnerData"] == 4


def with_allocator(kind, ours, twin):
    model = Model()
    main, [data] = model.main, model.data(1)
    if twin:
        model.init.op(twin, name="twin")
    value = main.op(kind, main.op(ours, data, name="allocator"), main.const("c"), name="a")
    main.returns(main.op("X", main.guard(value, name="free"), data))
    return model


@pytest.mark.parametrize(
    ("ours", "twin"), [("CreateHostL2Allocator",) * 2, ("SelectL2Allocator", "CreateInitL2Allocator")]
)
def test_case_9_an_allocator_with_a_twin_is_constant(ours, twin):
    model = with_allocator("F", ours, twin)
    result = move(model)
    assert (names(result.to_init), names(result.to_deinit)) == ({"a", "c"}, {"free"})
    assert named(model.root, "a").inputs[0].node.name == "twin"
    assert named(model.root, "allocator").graph is model.main.graph


@pytest.mark.parametrize(
    ("kind", "twin", "stay"),
    [("AllocMemHost", "CreateHostL2Allocator", ("a", "allocation", "a")), ("F", None, ("a", "allocator", "allocator"))],
)
def test_case_9_allocations_and_users_of_other_allocators_stay(kind, twin, stay):
    result = move(with_allocator(kind, "CreateHostL2Allocator", twin))
    assert (names(result.to_init), result.to_deinit, stays(result)) == ({"c"}, {}, [stay])


@pytest.mark.parametrize("descriptors", [True, False])
def test_case_10_while_keeps_what_it_carries(descriptors):
    model = Model()
    main = model.main

    def condition(scope, first, _):
        return scope.op("Less", scope.op("F", first, name="of_first"), scope.op("F", scope.const(), name="limit"))

    def body(scope, first, _):
        step = scope.op("F", scope.const(), name="step")
        return [scope.op("Add", scope.op("F", first, name="in_body"), step), scope.const("returned")]

    node = main.loop([main.const("start"), main.const("unread")], condition, body)
    main.returns(Port(node))
    if descriptors:
        moved = move(model).to_init
    else:
        node.output_tensors = []
        moved = move_constants(model.root).to_init
    assert names(each for each in moved if each.type == "F") == {"limit", "step"}
    assert [
        model.exports.inputs[main.owner.inputs[port.node.attrs["index"]].output].node.name for port in node.inputs
    ] == [
        "start",
        "unread",
        "limit",
        "step",
    ]
    assert len(of_type(node.subgraphs[1], "InnerNetOutput")[0].inputs) == 2
    assert named(model.root, "returned").graph is node.subgraphs[1]


def test_findings_say_what_would_move_and_what_pins_the_rest():
    model, data, b = propagation()
    b.node.add_control(data.node)
    before = snapshot(model.root)
    moved, stayed = motion.findings(model.root, "ExeGraphBeforeOptimize")
    assert snapshot(model.root) == before
    assert (moved.rule, moved.nodes, moved.evidence["constants"]) == ("constant_motion", ("a",), 3)
    assert (stayed.rule, stayed.nodes) == ("kernel_stayed", ("b",))
    assert stayed.evidence == {"reason": "control_edge", "pinned_by": {"b": "d0"}}


def test_a_root_without_subgraphs_has_no_findings():
    root = Graph("root")
    for kind in ("Init", "Main", "DeInit"):
        root.add(Node(kind, kind))
    assert motion.findings(root, None) == []
