"""Carries out the advisor's selection: constant work goes from Main to Init, and its guarders to DeInit."""

from cannstream.graphs.kinds import (
    BRANCHING,
    CONSTANTS,
    inner_data_of,
    input_slot,
    loop_carried,
    output_of,
    released_by,
    subgraphs_of,
)
from cannstream.graphs.model import Graph, NameGenerator, Node, Port, TensorDesc
from cannstream.graphs.motion.selection import Selection, parts_of, select, twins
from support.editing import transfer


def move_constants(root: Graph) -> Selection:
    """Changes an execute graph in place."""
    motion = select(root)
    if not motion.to_init and not motion.to_deinit:
        return motion
    parts = parts_of(root)
    mover = _Mover(root, parts["Init"], parts["Main"], parts["DeInit"])
    graphs = list(parts["Main"].graphs())
    for graph in graphs:
        mover.trace_inputs(graph)
        mover.move(graph, motion)
    for owner in reversed(dict.fromkeys(_owner(graph) for graph in graphs)):
        _drop_unused_inputs(owner)
    return motion


class _Mover:
    """Moves nodes from Main to Init and DeInit, and rewires the graphs so that each reader still gets its value."""

    def __init__(self, root: Graph, init: Graph, main: Graph, deinit: Graph) -> None:
        self._init, self._deinit, self._names = init, deinit, NameGenerator(root)
        self._exports = output_of(init) or init.add(Node(self._names.fresh("InnerNetOutput"), "InnerNetOutput"))
        # For InnerData and twins, the value in Init that is the same as their first output.
        self.origins = {node: Port(twin) for node, twin in twins(init, main).items()}
        self._last_of_init = [
            node
            for node in init.nodes
            if node is not self._exports
            and node.type not in CONSTANTS | {"ConstData"}
            and (not (after := node.successors()) or self._exports in after)
        ]
        self._barrier: Node | None = None
        self._exported: dict[Port, Port] = {}
        self._carried: dict[Node, int] = {}

    def trace_inputs(self, graph: Graph) -> None:
        """Needs the enclosing graphs to have been traced and moved."""
        owner = _owner(graph)
        if owner not in self._carried:
            self._carried[owner] = loop_carried(owner)
        for node in inner_data_of(graph):
            slot = input_slot(node)
            if slot is None or slot < self._carried[owner] or not (source := owner.inputs[slot]):
                continue
            if source.node in self.origins:
                self.origins[node] = self._in_init(source)
            elif source.node is self._init.owner and source.output < len(self._exports.inputs):
                origin = self._exports.inputs[source.output]
                if origin:
                    self.origins[node] = origin

    def move(self, graph: Graph, selection: Selection) -> None:
        moved, guarders = (
            {node: None for node in group if node.graph is graph} for group in (selection.to_init, selection.to_deinit)
        )
        for group in (moved, guarders):
            for node in group:
                self._cut_controls(node, group)
        for node in moved:
            if node.type not in CONSTANTS and all(p.type in CONSTANTS or p not in moved for p in node.producers()):
                self._put_after_init(node)
            node.set_inputs(port and self._in_init(port) for port in node.inputs)
            transfer(node, self._init)
        for guarder in guarders:
            transfer(guarder, self._deinit)
        passed: dict[tuple[Port, Graph], Port] = {}
        readers = [use for node in moved for use in node.uses() if use.node not in moved]
        for reader, slot in [*readers, *((each, slot) for each in guarders for slot in range(len(each.inputs)))]:
            port, target = reader.inputs[slot], self._deinit if reader in guarders else graph
            if port and port.node.graph is not target:
                key = (self._in_init(port), target)
                if key not in passed:
                    passed[key] = self._pass_in(*key)
                reader.set_input(slot, passed[key])

    def _in_init(self, port: Port) -> Port:
        origin = self.origins.get(port.node)
        if origin is None:
            return port
        return origin if port.node.type == "InnerData" else Port(origin.node, port.output)

    def _cut_controls(self, node: Node, group: dict[Node, None]) -> None:
        """The order of Init, Main and DeInit takes the place of control edges between them."""
        for after in node.followers:
            if after not in group:
                after.remove_control(node)
        for before in node.controls:
            if before not in group:
                node.remove_control(before)
                if before in self.origins and not released_by(node):
                    node.add_control(self.origins[before].node)

    def _put_after_init(self, node: Node) -> None:
        if not self._last_of_init:
            return
        if self._barrier is None:
            self._barrier = self._init.add(Node(self._names.fresh("NoOp"), "NoOp"))
            for before in self._last_of_init:
                self._barrier.add_control(before)
        node.add_control(self._barrier)

    def _pass_in(self, value: Port, graph: Graph) -> Port:
        """Brings a value of Init into a graph, through a new input and InnerData at each level."""
        if value not in self._exported:
            init = _owner(self._init)
            self._exported[value] = Port(init, self._exports.add_input(value))
            init.output_tensors += [TensorDesc()] * (len(self._exports.inputs) - len(init.output_tensors))
        levels = []
        while graph.owner is not None and graph.owner.graph is not None:
            levels.append(graph)
            graph = graph.owner.graph
        port = self._exported[value]
        for level in reversed(levels):
            attrs = {"index": _owner(level).add_input(port)}
            data = Node(self._names.fresh("InnerData"), "InnerData", output_tensors=[value.tensor], attrs=attrs)
            self.origins[level.add(data)], port = value, Port(data)
        return port


def _owner(graph: Graph) -> Node:
    assert graph.owner is not None
    return graph.owner


def _drop_unused_inputs(owner: Node) -> None:
    used: dict[Node, int] = {}
    for graph in subgraphs_of(owner):
        for node in inner_data_of(graph):
            if not node.use_count and not node.followers:
                graph.remove(node)
            elif (slot := input_slot(node)) is not None:
                used[node] = slot
    fixed = min(len(owner.inputs), 1 if owner.type in BRANCHING else loop_carried(owner))
    slots = {old: new for new, old in enumerate(sorted({*range(fixed), *used.values()}))}
    owner.input_tensors = [owner.input_tensors[old] for old in slots if old < len(owner.input_tensors)]
    owner.set_inputs(owner.inputs[old] for old in slots)
    for node, old in used.items():
        node.attrs["index"] = slots[old]
