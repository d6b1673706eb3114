"""Merging of nodes that compute the same thing from the same inputs."""

from collections.abc import Hashable

from cannstream.graphs.autofuse.editing import KEEP, open_graphs
from cannstream.graphs.model import Graph, Node, TensorDesc

# The compiler knows a type to be free of state only by its having a folding kernel on the host. These are built in.
HOST_KERNELS = frozenset(
    """Add BroadcastArgs BroadcastGradientArgs Cast ConcatOffset ConcatV2 DynamicStitch Empty ExpandDims Fill FlattenV2
    FloorDiv FloorMod GatherShapes GatherV2 Greater Identity Maximum Mul Pack Permute PlaceholderWithDefault Range Rank
    ReFormat ReduceProd Reshape Rsqrt SSDPriorBox Shape ShapeN Size Slice SliceD Squeeze SqueezeV2 SqueezeV3
    StridedSlice Sub TransData Transpose TransposeD Unpack Unsqueeze UnsqueezeV2 UnsqueezeV3""".split()  # noqa: SIM905
)


def merge_common_subexpressions(root: Graph) -> dict[Node, list[Node]]:
    """Returns the nodes that went, under the one that stayed for them."""
    merged: dict[Node, list[Node]] = {}
    for graph in open_graphs(root):
        firsts: dict[Hashable, Node] = {}
        for node in graph.ordered():
            if node.type in HOST_KERNELS and KEEP not in node.attrs and any(node.inputs):
                first = firsts.setdefault(_identity(node), node)
                if first is not node:
                    graph.replace(node, first)
                    merged.setdefault(first, []).append(node)
    return merged


def described(tensor: TensorDesc) -> Hashable:
    """A tensor with its logical view, which `TensorDesc`'s own equality leaves out."""
    return tensor, repr(tensor.attrs.get("origin_shape")), repr(tensor.attrs.get("origin_format"))


def _identity(node: Node) -> Hashable:
    return (
        node.type,
        tuple(node.inputs),
        tuple(map(described, node.input_tensors)),
        tuple(node.output_tensors),
        frozenset(node.controls),
        # As text, since 1, 1.0 and True are equal, and so are the two zeros.
        repr(sorted(node.attrs.items())),
    )
