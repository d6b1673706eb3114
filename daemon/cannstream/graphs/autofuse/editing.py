"""Small steps that the transformations share."""

from collections.abc import Iterator

from cannstream.graphs.model import Graph, Node, Port

FUSED = frozenset({"AscBackend", "FusedAscBackend", "AscBackendNoKernelOp"})
# The compiler leaves a node with this attribute out of merging and folding, whatever its value.
KEEP = "no_need_constant_folding"


def open_graphs(root: Graph) -> list[Graph]:
    """The root and its subgraphs, but for the insides of fused nodes."""
    return [graph for graph in root.graphs() if graph.owner is None or graph.owner.type not in FUSED]


def edges_into(node: Node) -> Iterator[tuple[int, Port]]:
    return ((slot, port) for slot, port in enumerate(node.inputs) if port)


def replace(graph: Graph, node: Node, replacement: Node) -> None:
    """Remove `node`. What read it or waited for it now turns to `replacement`."""
    for user, slot in node.uses():
        if port := user.inputs[slot]:
            user.set_input(slot, Port(replacement, port.output))
    for after in node.followers:
        after.add_control(replacement)
    graph.remove(node)
