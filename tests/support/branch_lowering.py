"""Lowers each If and Case of an execute graph whose subgraphs are still only its branches."""

from collections.abc import Iterator
from dataclasses import replace

from cannstream.graphs.branches.rules import GUARDED_OUTSIDE, GUARDER_TYPE, control_frame, label, sources_conflict
from cannstream.graphs.kinds import (
    BRANCHING,
    IFS,
    OUTPUTS,
    RELEASED_INPUT,
    guarders_in,
    inner_data_of,
    input_slot,
    loop_carried,
    output_of,
    subgraphs_of,
)
from cannstream.graphs.model import Graph, GraphError, NameGenerator, Node, Port, TensorDesc
from support.editing import sort

# On a tensor: "host", "device", "following" (host memory right behind its header) or "unknown".
PLACEMENT = "placement"


def lower_branches(root: Graph) -> None:
    """In place. Raises `GraphError` for a node that cannot be lowered."""
    names = NameGenerator(root)
    walks = [_lower_graph(root, names)]
    while walks:
        if inner := next(walks[-1], None):
            walks.append(_lower_graph(inner, names))
        else:
            walks.pop()


def _lower_graph(graph: Graph, names: NameGenerator) -> Iterator[Graph]:
    """Yields the subgraphs that must be lowered before it goes on: a node's guarders depend on those inside it."""
    guards = {value: guarders[0].type for value, guarders in guarders_in(graph).items()}
    for node in graph.ordered():
        if not node.subgraphs and node.type not in BRANCHING:
            continue
        pending = node.type in BRANCHING and not _has_frame(node)
        _describe_inputs(node, guards)
        yield from subgraphs_of(node)
        if pending:
            guards |= _lower(node, graph, names)


def _has_frame(node: Node) -> bool:
    return any(inner.type == "SwitchNotify" for graph in subgraphs_of(node)[:1] for inner in graph.nodes)


def _describe_inputs(node: Node, guards: dict[Port, str]) -> None:
    carried = loop_carried(node)
    for graph in subgraphs_of(node):
        for data in inner_data_of(graph):
            slot = input_slot(data)
            if slot is None or slot < carried or not (source := node.inputs[slot]) or _is_in_frame(data):
                continue
            data.output_tensors = [source.tensor]
            if guard := guards.get(source) or source.node.attrs.get(GUARDED_OUTSIDE):
                data.attrs[GUARDED_OUTSIDE] = guard


def _is_in_frame(data: Node) -> bool:
    """A control frame only looks at the condition."""
    return any(reader.type == "SwitchNotify" for reader in data.consumers())


def _lower(node: Node, graph: Graph, names: NameGenerator) -> dict[Port, str]:
    """Returns the outputs that it has guarded, with their guarders' types."""
    branches = _branches(node, names)
    outputs = [output for branch in branches if (output := output_of(branch))]
    returned = [[port for port in output.inputs if port] for output in outputs]
    if len(outputs) < len(branches) or any(None in output.inputs for output in outputs):
        raise _refusal(node, "a branch's outputs are not connected")
    if len({len(values) for values in returned}) > 1:
        raise _refusal(node, f"its branches return {' and '.join(str(len(each)) for each in returned)} values")
    node.subgraphs = []
    for inner in (_named_frame(node, len(branches), names), *branches):
        node.add_subgraph(inner)

    guards = _take_guarders_out(branches, outputs, names)
    columns = zip(*([port for port in output.inputs if port] for output in outputs), strict=True)
    conflicts = [slot for slot, values in enumerate(columns) if sources_conflict(values)]
    for branch, output in zip(branches, outputs, strict=True):
        _insert("PointFromInputs", branch, output, conflicts, names)
        sort(branch)
    node.output_tensors = [_placed(values) for values in zip(*returned, strict=True)]
    return _guard_outputs(node, graph, guards, names)


def _named_frame(node: Node, branches: int, names: NameGenerator) -> Graph:
    frame = control_frame(branches)
    frame.name = f"{node.name}_CondGraph"
    for inner in frame.nodes:
        inner.name = names.fresh(inner.type)
    return frame


def _branches(node: Node, names: NameGenerator) -> list[Graph]:
    if not node.inputs or node.inputs[0] is None:
        raise _refusal(node, "it has no condition")
    if not subgraphs_of(node):
        raise _refusal(node, "it has no branch")
    if node.type not in IFS:
        if None in node.subgraphs:
            raise _refusal(node, f"{label(node, node.subgraphs.index(None))} is missing")
        return subgraphs_of(node)
    if len(node.subgraphs) > 2:
        raise _refusal(node, "it has more than two branches")
    branches = []
    for number, branch in enumerate([*node.subgraphs, None][:2]):
        if branch is None:
            branch = Graph(f"{node.name}_{label(node, number)}_graph")
            branch.add(Node(names.fresh("InnerNetOutput"), "InnerNetOutput"))
        branches.append(branch)
    return branches


def _refusal(node: Node, cause: str) -> GraphError:
    return GraphError(f"{node.type} {node.name[:100]!r} cannot be lowered: {cause}")


def _take_guarders_out(branches: list[Graph], outputs: list[Node], names: NameGenerator) -> dict[int, str]:
    """Makes every branch hand over one reference with each output that any guards. Returns those, with a type."""
    guards: dict[int, str] = {}
    handed_over: list[set[int]] = []
    for branch, output in zip(branches, outputs, strict=True):
        guarders, slots = guarders_in(branch), set()
        for slot, value in enumerate(output.inputs):
            if value in guarders:
                guarder = guarders.pop(value)[0]
                guards.setdefault(slot, guarder.type)
                value.node.attrs[GUARDER_TYPE] = guarder.type
                branch.remove(guarder)
                slots.add(slot)
            elif value and (kind := value.node.attrs.get(GUARDED_OUTSIDE)):
                guards.setdefault(slot, kind)
        # A value that is returned again is guarded there too.
        kinds = {output.inputs[slot]: guards[slot] for slot in slots}
        for slot, value in enumerate(output.inputs):
            if value in kinds:
                guards.setdefault(slot, kinds[value])
        handed_over.append(slots)
    for branch, output, slots in zip(branches, outputs, handed_over, strict=True):
        _insert("IdentityAddr", branch, output, sorted(guards.keys() - slots), names)
    return guards


def _insert(kind: str, branch: Graph, output: Node, slots: list[int], names: NameGenerator) -> None:
    """One node, with a port for each of these inputs of the branch's output."""
    if slots:
        values = [output.inputs[slot] for slot in slots]
        node = branch.add(Node(names.fresh(kind), kind, values, output_tensors=[v.tensor for v in values if v]))
        for port, slot in enumerate(slots):
            output.set_input(slot, Port(node, port))


def _placed(values: tuple[Port, ...]) -> TensorDesc:
    places = {value.tensor.attrs.get(PLACEMENT, "unknown") for value in values}
    places = {"host" if place == "following" else place for place in places}
    return replace(values[0].tensor, attrs={PLACEMENT: places.pop() if len(places) == 1 else "unknown"})


def _guard_outputs(node: Node, graph: Graph, guards: dict[int, str], names: NameGenerator) -> dict[Port, str]:
    readers = node.uses()
    guarders = {}
    for slot, kind in sorted(guards.items()):
        value = Port(node, slot)
        guarders[value] = graph.add(Node(names.fresh(kind), kind, [value], attrs={RELEASED_INPUT: 0}))
        node.attrs[GUARDER_TYPE] = kind
    for (reader, _), read in readers.items():
        if read in guarders and reader.type not in OUTPUTS:
            guarders[read].add_control(reader)
    return {value: guarder.type for value, guarder in guarders.items()}
