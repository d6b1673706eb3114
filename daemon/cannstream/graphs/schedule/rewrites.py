"""Transformations of a kernel graph, in place."""

from math import gcd

from cannstream.graphs.model import Graph, Node, Port
from cannstream.graphs.schedule.layouts import (
    BLOCK_BITS,
    broadcast_pattern,
    dense_strides,
    is_tail_aligned,
    source_of,
    tensor_of,
)


def broadcast_chain(last: Node) -> list[Node]:
    """A Broadcast, then those before it that serve it alone."""
    chain = [last]
    while (port := chain[-1].inputs[0]) and port.node.type == "Broadcast" and port.node.use_count == 1:
        chain.append(port.node)
    return chain


def merge_broadcasts(kernel: Graph) -> int:
    """Makes one step of each run that is contiguous or alternating as a whole. Returns how many nodes went."""
    removed = 0
    for node in kernel.ordered():
        if node.type != "Broadcast":
            continue
        chain = broadcast_chain(node)
        while len(chain) > 1 and broadcast_pattern(source_of(chain[-1]).shape, node.output_tensor().shape) == "neither":
            chain.pop()
        node.set_input(0, chain[-1].inputs[0])
        for earlier in chain[1:]:
            kernel.remove(earlier)
        removed += len(chain) - 1
    return removed


def make_unaligned(kernel: Graph) -> int:
    """The variant that computes on packed rows. Returns how many RemovePad nodes it took.

    A broadcast pads each row that it writes to a whole block, so the padding has to go before anything computes on it.
    """
    added = 0
    for node in kernel.nodes:
        packed = node.output_tensor()
        if node.type != "Broadcast" or is_tail_aligned(packed) is not False:
            continue
        readers = [use for use in node.uses() if use.node.type not in ("Broadcast", "RemovePad")]
        if not readers:
            continue
        block = BLOCK_BITS // gcd(BLOCK_BITS, packed.element_bits or 1)
        *rows, tail = packed.shape
        strides = (*dense_strides((*rows, -(-tail // block) * block))[:-1], int(tail != 1))
        node.output_tensors = [tensor_of(packed.dtype, packed.shape, strides)]
        unpad = Node(f"{node.name}/RemovePad", "RemovePad", [Port(node)], output_tensors=[packed], attrs=node.attrs)
        kernel.add(unpad)
        for reader, slot in readers:
            reader.set_input(slot, Port(unpad))
        added += 1
    return added
