"""Repair of the Reshapes that earlier passes left without a shape input."""

import struct

from cannstream.graphs.autofuse.editing import open_graphs
from cannstream.graphs.model import Graph, GraphError, Node, Payload, Port, TensorDesc
from cannstream.graphs.names import NameGenerator


def is_beyond_repair(node: Node) -> bool:
    return _lacks_shape(node) and not (node.output_tensors and node.output_tensor().is_known)


def repair_reshapes(root: Graph, *, strict: bool = True) -> None:
    """One whose output shape is unknown raises `GraphError` or, unless `strict`, is left as it is."""
    names = NameGenerator(root)
    for graph in open_graphs(root):
        for node in filter(_lacks_shape, graph.nodes):
            if is_beyond_repair(node):
                if strict:
                    raise GraphError(f"Reshape {node.name[:100]!r} has no shape input, and its output shape is unknown")
                continue
            sizes = node.output_tensor().shape
            tensor = TensorDesc("INT64", (len(sizes),))
            value = Payload.of(tensor, struct.pack(f"<{len(sizes)}q", *sizes))
            shape = Node(names.fresh("repaired_shape"), "Const", output_tensors=[tensor], attrs={"value": value})
            node.input_tensors = [node.input_tensor(0), tensor]
            node.set_inputs([node.inputs[0], Port(graph.add(shape))])


def _lacks_shape(node: Node) -> bool:
    return node.type == "Reshape" and any(node.inputs[:1]) and not any(node.inputs[1:])
