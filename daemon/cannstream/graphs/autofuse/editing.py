"""Small steps that the transformations share."""

from cannstream.graphs.model import Graph

FUSED = frozenset({"AscBackend", "FusedAscBackend", "AscBackendNoKernelOp"})
# The compiler leaves a node with this attribute out of merging and folding, whatever its value.
KEEP = "no_need_constant_folding"


def open_graphs(root: Graph) -> list[Graph]:
    """The root and its subgraphs, but for the insides of fused nodes."""
    return [graph for graph in root.graphs() if graph.owner is None or graph.owner.type not in FUSED]
