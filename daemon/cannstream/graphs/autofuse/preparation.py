"""What the compiler does to a graph before it fuses. Each step changes the graph that it is given.

It merges nodes that compute the same thing, gives a shape input to the Reshapes that earlier passes left without one,
and puts marked Casts, which stand while fusion runs, on edges whose ends disagree on the data type.
"""

import struct
from collections.abc import Hashable
from dataclasses import replace

from cannstream.graphs.autofuse.folding import fold_constants
from cannstream.graphs.kinds import KEEP, open_graphs
from cannstream.graphs.model import Graph, NameGenerator, Node, Payload, Port, TensorDesc, Use

# The compiler knows a type to be free of state only by its having a folding kernel on the host. These are built in.
HOST_KERNELS = frozenset(
    """Add BroadcastArgs BroadcastGradientArgs Cast ConcatOffset ConcatV2 DynamicStitch Empty ExpandDims Fill FlattenV2
    FloorDiv FloorMod GatherShapes GatherV2 Greater Identity Maximum Mul Pack Permute PlaceholderWithDefault Range Rank
    ReFormat ReduceProd Reshape Rsqrt SSDPriorBox Shape ShapeN Size Slice SliceD Squeeze SqueezeV2 SqueezeV3
    StridedSlice Sub TransData Transpose TransposeD Unpack Unsqueeze UnsqueezeV2 UnsqueezeV3""".split()  # noqa: SIM905
)
MARK = "_is_insert_before_autofuse"


def is_single_op(root: Graph) -> bool:
    return bool(root.attrs.get("_single_op_scene"))


def prepare(root: Graph) -> dict[Node, list[Node]]:
    """Returns the common subexpressions that the graph came with."""
    merged = merge_common_subexpressions(root)
    insert_casts(root)
    repair_reshapes(root)
    fold_constants(root)
    merge_common_subexpressions(root)
    return merged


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


def is_marked(node: Node) -> bool:
    return node.type == "Cast" and MARK in node.attrs


def disagreeing_edges(graph: Graph) -> dict[Use, Port]:
    """An end without a type disagrees with nothing."""
    return {
        Use(node, slot): port
        for node in graph.nodes
        for slot, port in enumerate(node.inputs)
        if port and "UNDEFINED" != port.tensor.dtype != node.input_tensor(slot).dtype != "UNDEFINED"
    }


def insert_casts(root: Graph) -> None:
    names = NameGenerator(root)
    for graph in open_graphs(root):
        for (user, slot), port in disagreeing_edges(graph).items():
            cast = Node(
                names.fresh("marked_cast"),
                "Cast",
                [port],
                input_tensors=[port.tensor],
                output_tensors=[replace(port.tensor, dtype=user.input_tensor(slot).dtype)],
                attrs={MARK: True},
            )
            user.set_input(slot, Port(graph.add(cast)))


def remove_casts(root: Graph) -> None:
    """Those that a fused node absorbed stay in it."""
    for graph in open_graphs(root):
        for cast in filter(is_marked, graph.ordered()):
            source = cast.inputs[0] if cast.inputs else None
            for before in cast.controls:
                for after in cast.successors():
                    after.add_control(before)
            if source:
                for after in cast.followers:
                    after.add_control(source.node)
            for user, slot in cast.uses():
                user.set_input(slot, source)
            graph.remove(cast)


def is_beyond_repair(node: Node) -> bool:
    return _lacks_shape(node) and not (node.output_tensors and node.output_tensor().is_known)


def repair_reshapes(root: Graph) -> None:
    """One whose output shape is unknown is left as it is."""
    names = NameGenerator(root)
    for graph in open_graphs(root):
        for node in filter(_lacks_shape, graph.nodes):
            if is_beyond_repair(node):
                continue
            sizes = node.output_tensor().shape
            tensor = TensorDesc("INT64", (len(sizes),))
            value = Payload.of(tensor, struct.pack(f"<{len(sizes)}q", *sizes))
            shape = Node(names.fresh("repaired_shape"), "Const", output_tensors=[tensor], attrs={"value": value})
            node.input_tensors = [node.input_tensor(0), tensor]
            node.set_inputs([node.inputs[0], Port(graph.add(shape))])


def _lacks_shape(node: Node) -> bool:
    return node.type == "Reshape" and any(node.inputs[:1]) and not any(node.inputs[1:])
