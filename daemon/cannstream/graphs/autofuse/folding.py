"""Constant folding, where the dump has the values."""

from cannstream.graphs.autofuse.editing import KEEP, open_graphs
from cannstream.graphs.autofuse.kernels import KERNELS, Array, evaluate, value_of
from cannstream.graphs.model import Graph, Node, Payload

# In any other layout, the stored axes are not those that an operator's attributes speak of.
PLAIN_LAYOUTS = frozenset({"", "ND", "NCHW", "NHWC", "HWCN", "CHWN", "NCDHW", "NDHWC", "DHWCN", "DHWNC", "NCL"})


def fold_constants(root: Graph) -> int:
    """Returns how many operators became constants. Each keeps its name."""
    count = 0
    for graph in open_graphs(root):
        ordered = graph.ordered()
        # Whatever is computed from a constant that waits for something must wait too.
        waiting = {node for node in ordered if node.controls}
        for node in ordered:
            if (result := _result(node)) is None:
                continue
            tensor, sources = node.output_tensor(), node.producers()
            value = Payload.of(tensor, result.tobytes())
            constant = graph.add(Node(node.name, "Const", output_tensors=[tensor], attrs={"value": value}))
            for before in [*node.controls, *(source for source in sources if source in waiting)]:
                constant.add_control(before)
                waiting.add(constant)
            graph.replace(node, constant)
            for source in sources:
                if not source.use_count and not source.followers:
                    graph.remove(source)
            count += 1
    return count


def _result(node: Node) -> Array | None:
    if node.type not in KERNELS or KEEP in node.attrs or len(node.output_tensors) != 1:
        return None
    values = []
    for slot, port in enumerate(node.inputs):
        value = value_of(port)
        if port is None or value is None or node.input_tensor(slot).dtype not in (port.tensor.dtype, "UNDEFINED"):
            return None
        values.append(value)
    if any(tensor.layout not in PLAIN_LAYOUTS for tensor in (*node.input_tensors, *node.output_tensors)):
        return None
    return evaluate(node, values)
