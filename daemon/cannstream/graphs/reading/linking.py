"""Joins a dump's operators and graphs by their names, and refuses what is no graph."""

import re

from cannstream.graphs.model import CycleError, Graph, GraphError, Port
from cannstream.graphs.reading.schema import GraphDef, Op

MAX_OUTPUTS = 65_536
MAX_NESTING = 64
_EDGE = re.compile(r"(.*):(-?[0-9]+)", re.DOTALL)


def link(definitions: list[GraphDef]) -> tuple[Graph, list[str]]:
    """The root, and a warning for each way in which it is less than the whole."""
    graphs: dict[str, Graph] = {}
    for definition in definitions:
        if definition.name in graphs:
            raise _error(definition, f"a second graph is named {_shown(definition.name)}")
        graphs[definition.name] = _graph(definition)
    root = graphs[definitions[0].name]
    is_part = len(graphs) == 1 and _is_part(root)
    missing = 0
    for op in (op for definition in definitions for op in definition.ops):
        for name in op.subgraph_names:
            inner = graphs.get(name) if name else None
            if name and inner is None:
                if not is_part:
                    raise _error(op, f"the subgraph {_shown(name)} is missing; the dump may be cut short")
                missing += 1
            if inner is root:
                raise _error(op, f"the graph {_shown(name)} holds itself")
            if inner is not None and inner.owner is not None:
                raise _error(op, f"the subgraph {_shown(name)} already belongs to {_shown(inner.owner.name)}")
            op.node.add_subgraph(inner)
    _check_nesting(definitions, graphs)
    warnings = []
    if missing:
        warnings.append(f"This is part of a graph, without {missing} of its subgraphs. The root's dump has them.")
    if unused := len(graphs) - sum(1 for _ in root.graphs()):
        warnings.append(f"No operator of the first graph leads to {unused} of the others, which are left out.")
    return root, warnings


def _graph(definition: GraphDef) -> Graph:
    graph = Graph(definition.name, definition.attrs)
    ops: dict[str, Op] = {}
    for op in definition.ops:
        if not op.node.name or not op.node.type:
            raise _error(op, f"an operator has no {'type' if op.node.name else 'name'}")
        if (first := ops.setdefault(op.node.name, op)) is not op:
            raise _error(op, f"a second operator is named {_shown(op.node.name)}, like that on line {first.line}")
        graph.add(op.node)
    for op in definition.ops:
        for edge in op.inputs:
            _connect(op, edge, ops)
    try:
        graph.ordered()
    except CycleError as error:
        raise _error(ops[error.node.name], str(error)) from None
    return graph


def _connect(op: Op, edge: str, ops: dict[str, Op]) -> None:
    if not edge:
        op.node.add_input(None)
        return
    parts = _EDGE.fullmatch(edge)
    name, output = parts.groups() if parts else (edge, "0")
    if name not in ops:
        raise _error(op, f"{_shown(op.node.name)} reads {_shown(edge)}, but its graph has no such operator")
    if len(output) > 9 or not -1 <= int(output) < MAX_OUTPUTS:
        raise _error(op, f"{_shown(op.node.name)} reads {_shown(edge)}; outputs go from 0 to {MAX_OUTPUTS - 1:,}")
    if int(output) == -1:
        op.node.add_control(ops[name].node)
    else:
        op.node.add_input(Port(ops[name].node, int(output)))


def _is_part(graph: Graph) -> bool:
    """Whether it is a subgraph or a partition, whose own subgraphs the compiler keeps with the root."""
    return any(
        node.type in ("InnerData", "InnerNetOutput", "PlaceHolder", "End")
        or (node.type == "Data" and "_parent_node_index" in node.attrs)
        or (node.type == "NetOutput" and any("_parent_node_index" in tensor.attrs for tensor in node.input_tensors))
        for node in graph.nodes
    )


def _check_nesting(definitions: list[GraphDef], graphs: dict[str, Graph]) -> None:
    for definition in definitions:
        start = graph = graphs[definition.name]
        for _ in range(MAX_NESTING + 1):
            if graph.owner is None or graph.owner.graph is None:
                break
            if (graph := graph.owner.graph) is start:
                raise _error(definition, f"the graph {_shown(start.name)} holds itself")
        else:
            raise _error(definition, f"subgraphs are nested more than {MAX_NESTING} deep, which is the limit")


def _error(place: Op | GraphDef, cause: str) -> GraphError:
    return GraphError(f"line {place.line}: {cause}")


def _shown(name: str) -> str:
    return repr(name if len(name) <= 120 else f"{name[:60]}...{name[-60:]}")
