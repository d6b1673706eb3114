"""The marked Casts that stand, while fusion runs, on edges whose ends disagree on the data type."""

from dataclasses import replace

from cannstream.graphs.autofuse.editing import open_graphs
from cannstream.graphs.model import Graph, Node, Port, Use
from cannstream.graphs.names import NameGenerator

MARK = "_is_insert_before_autofuse"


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


def insert_casts(root: Graph) -> int:
    """Returns how many."""
    names, count = NameGenerator(root), 0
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
            count += 1
    return count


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
