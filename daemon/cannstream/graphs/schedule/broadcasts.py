"""The broadcasts of a kernel graph: which merge into one step, and which leave padding behind."""

from cannstream.graphs.model import Graph, Node
from cannstream.graphs.schedule.layouts import broadcast_pattern, is_tail_aligned, source_of


def broadcast_chain(last: Node) -> list[Node]:
    """A Broadcast, then those before it that serve it alone."""
    chain = [last]
    while (port := chain[-1].inputs[0]) and port.node.type == "Broadcast" and port.node.use_count == 1:
        chain.append(port.node)
    return chain


def merge_broadcasts(kernel: Graph) -> None:
    """Makes one step of each run that is contiguous or alternating as a whole."""
    for node in kernel.ordered():
        if node.type != "Broadcast":
            continue
        chain = broadcast_chain(node)
        while len(chain) > 1 and broadcast_pattern(source_of(chain[-1]).shape, node.output_tensor().shape) == "neither":
            chain.pop()
        node.set_input(0, chain[-1].inputs[0])
        for earlier in chain[1:]:
            kernel.remove(earlier)


def padded_broadcasts(kernel: Graph) -> list[Node]:
    """Those that need a RemovePad in the variant that computes on packed rows.

    A broadcast pads each row that it writes to a whole block, so the padding has to go before anything computes on it.
    """
    return [
        node
        for node in kernel.nodes
        if node.type == "Broadcast" and is_tail_aligned(node.output_tensor()) is False
        if any(reader.type not in ("Broadcast", "RemovePad") for reader in node.consumers())
    ]
