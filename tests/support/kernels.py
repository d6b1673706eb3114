"""Kernel graphs written by hand, and an interpreter for them."""

from math import gcd

import numpy as np

from cannstream.graphs.model import Graph, Node, Port
from cannstream.graphs.schedule import broadcasts
from cannstream.graphs.schedule.layouts import BLOCK_BITS, dense_strides, strides_of, tensor_of

ELEMENTWISE = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Tanh": np.tanh,
    "Exp": np.exp,
    "Square": np.square,
    "Rsqrt": lambda x: np.abs(x) ** -0.5,
    "Add": np.add,
    "BiasAdd": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Maximum": np.maximum,
}
REDUCERS = {"Sum": np.sum, "Mean": np.mean, "Max": np.max, "Min": np.min}


class Kernel(Graph):
    def __init__(self):
        super().__init__("kernel")

    def op(self, type, *inputs, to=None, **attrs):
        repeats = inputs[0].output_tensor().shape if to is None else tuple(to)
        node = Node(f"{type}_{len(self.nodes)}", type, map(Port, inputs), attrs=attrs)
        node.output_tensors = [tensor_of("FLOAT", repeats)]
        return self.add(node)

    def load(self, *repeats):
        return self.op("Load", self.op("Data", to=repeats, port=len(self.nodes)), offset=0)

    def store(self, node, into="Output"):
        return self.op(into, self.op("Store", node), port=len(self.nodes))

    def expand(self, node, *shapes):
        for shape in shapes:
            node = self.op("Broadcast", node, to=shape)
        return node


def merge_broadcasts(kernel):
    """Returns how many nodes the advisor's merging took out."""
    before = len(kernel.nodes)
    broadcasts.merge_broadcasts(kernel)
    return before - len(kernel.nodes)


def make_unaligned(kernel):
    """Pads the rows of each broadcast that the advisor names, and puts a RemovePad behind it. Returns how many."""
    padded = broadcasts.padded_broadcasts(kernel)
    for node in padded:
        packed = node.output_tensor()
        readers = [use for use in node.uses() if use.node.type not in ("Broadcast", "RemovePad")]
        block = BLOCK_BITS // gcd(BLOCK_BITS, packed.element_bits or 1)
        *rows, tail = packed.shape
        strides = (*dense_strides((*rows, -(-tail // block) * block))[:-1], int(tail != 1))
        node.output_tensors = [tensor_of(packed.dtype, packed.shape, strides)]
        unpad = Node(f"{node.name}/RemovePad", "RemovePad", [Port(node)], output_tensors=[packed], attrs=node.attrs)
        kernel.add(unpad)
        for reader, slot in readers:
            reader.set_input(slot, Port(unpad))
    return len(padded)


def of_type(kernel, type):
    return [node for node in kernel.nodes if node.type == type]


def outline(kernel):
    return [
        (node.name, [port.node.name for port in node.inputs], strides_of(node.output_tensor())) for node in kernel.nodes
    ]


def run(order, feeds):
    """Outputs by port. Nothing broadcasts by itself, and padding is NaN, so a missing node shows."""
    values, outputs = {}, {}
    for node in order:
        values[node] = value = _evaluate(node, [values[port.node] for port in node.inputs], feeds)
        repeats, strides = node.output_tensor().shape, strides_of(node.output_tensor())
        assert value.shape == repeats, node
        if node.type == "Broadcast" and strides != dense_strides(repeats):
            row = min((stride for stride in strides[:-1] if stride), default=repeats[-1])
            values[node] = np.pad(
                value, [(0, 0)] * (len(repeats) - 1) + [(0, row - repeats[-1])], constant_values=np.nan
            )
        if node.type == "Output":
            outputs[node.attrs["port"]] = value
    return outputs


def _evaluate(node, inputs, feeds):
    repeats = node.output_tensor().shape
    match node.type:
        case "Data":
            return feeds[node.attrs["port"]]
        case "Load":
            steps = zip(np.indices(repeats), strides_of(node.output_tensor()), strict=True)
            return inputs[0].ravel()[node.attrs["offset"] + sum(index * stride for index, stride in steps)]
        case "Store" | "Buffer" | "Output":
            return inputs[0]
        case "Reshape":
            return inputs[0].reshape(repeats)
        case "Broadcast":
            assert inputs[0].ndim == len(repeats)
            return np.broadcast_to(inputs[0][..., : node.inputs[0].tensor.shape[-1]], repeats)
        case "RemovePad":
            return inputs[0][..., : repeats[-1]]
        case "Muls":
            return inputs[0] * node.attrs["value"]
        case "Concat":
            return np.concatenate(inputs, np.flatnonzero(np.subtract(repeats, inputs[0].shape))[0])
        case kind if kind in REDUCERS:
            axes = tuple(np.flatnonzero(np.subtract(repeats, inputs[0].shape)))
            return REDUCERS[kind](inputs[0], axes, keepdims=True)
    assert {value.shape for value in inputs} == {repeats}, node
    return ELEMENTWISE[node.type](*inputs)
