"""Adds nodes to a kernel graph. Slices, transposes and reshapes of memory stay views until something reads them."""

from collections.abc import Sequence
from itertools import count
from math import prod
from typing import Any, NamedTuple

from cannstream.graphs.model import Graph, Node, Port
from cannstream.graphs.schedule.layouts import (
    UNRANKED,
    Repeats,
    Strides,
    dense_strides,
    differing_axes,
    plain,
    tensor_of,
)
from cannstream.graphs.schedule.parameters import without_ones


class BufferView(NamedTuple):
    """Part of a buffer."""

    buffer: Node
    repeats: Repeats
    strides: Strides
    offset: int | None = 0
    # Contiguous by the way it was made, which strides cannot show when sizes are unknown.
    dense: bool = False

    @staticmethod
    def of(buffer: Node) -> "BufferView":
        repeats = buffer.output_tensor().shape
        return BufferView(buffer, repeats, dense_strides(repeats), dense=True)


Value = BufferView | Port


def repeats_of(value: Value) -> Repeats:
    return value.repeats if isinstance(value, BufferView) else value.tensor.shape


def dtype_of(value: Value) -> str:
    return (value.buffer.output_tensor() if isinstance(value, BufferView) else value.tensor).dtype


class KernelBuilder:
    """Builds the kernel graph of one fusion group. It loads each view once, and stores each spilled value once."""

    def __init__(self) -> None:
        self.kernel = Graph("kernel")
        # The name of the operator being lowered.
        self.origin = ""
        self._numbers, self._symbols = count(), count(-3, -1)
        self._loads: dict[BufferView, Port] = {}
        self._spills: dict[Port, BufferView] = {}

    def symbolic(self, shape: Repeats) -> Repeats:
        return shape if shape == UNRANKED else tuple(next(self._symbols) if size == -1 else size for size in shape)

    def add(self, type: str, inputs: Sequence[Value], dtype: str, repeats: Repeats, **attrs: Any) -> Port:
        ports = [self.loaded(value) for value in inputs]
        node = Node(f"{type}_{next(self._numbers)}", type, ports, attrs={"origin": self.origin, **attrs})
        node.output_tensors.append(tensor_of(dtype, repeats))
        return Port(self.kernel.add(node))

    def loaded(self, value: Value) -> Port:
        if isinstance(value, Port):
            return value
        if value not in self._loads:
            load = self.add("Load", [Port(value.buffer)], "", (), offset=value.offset, dense=value.dense)
            load.node.output_tensors = [tensor_of(dtype_of(value), value.repeats, value.strides)]
            self._loads[value] = load
        return self._loads[value]

    def stored(self, value: Value, buffer_type: str, **attrs: Any) -> Node:
        dtype, repeats = dtype_of(value), repeats_of(value)
        return self.add(buffer_type, [self.add("Store", [value], dtype, repeats)], dtype, repeats, **attrs).node

    def in_memory(self, value: Value) -> BufferView:
        """Only a load can stride, so a computed value takes a trip through a buffer."""
        if isinstance(value, BufferView):
            return value
        if value not in self._spills:
            self._spills[value] = BufferView.of(self.stored(value, "Buffer"))
        return self._spills[value]

    def reshaped(self, value: Value, repeats: Repeats) -> Value:
        before = repeats_of(value)
        if repeats == before:
            return value
        if isinstance(value, BufferView):
            if value.dense:
                return value._replace(repeats=repeats, strides=dense_strides(repeats))
            if without_ones(before) == without_ones(repeats):
                steps = (stride for size, stride in zip(before, value.strides, strict=True) if size != 1)
                return value._replace(repeats=repeats, strides=tuple(0 if n == 1 else next(steps) for n in repeats))
        return self.add("Reshape", [value], dtype_of(value), repeats)

    def conformed(self, value: Value, shape: Repeats) -> Value:
        """In the shape that the dump declares, keeping the symbols that are sure to be the same."""
        before = repeats_of(value)
        if shape in (UNRANKED, plain(before)):
            return value
        symbols = [size for size in before if size < -2]
        same_axes = without_ones(plain(before)) == without_ones(shape)
        if same_axes or (len(symbols) == shape.count(-1) == 1 and prod(plain(before)) == prod(shape)):
            return self.reshaped(value, tuple(symbols.pop(0) if size < 0 else size for size in shape))
        return self.reshaped(value, self.symbolic(shape))

    def broadcast(self, value: Value, repeats: Repeats) -> Value:
        """One axis at a time, innermost first. Marks the value if the shapes do not tell whether it is broadcast."""
        before = repeats_of(value)
        if UNRANKED in (before, repeats) or without_ones(before[: -len(repeats) or None]):
            self.doubt_broadcast(value)
            return value
        before = ((1,) * len(repeats) + before)[len(before) :]
        value = self.reshaped(value, before)
        for axis in reversed(differing_axes(before, repeats)):
            if before[axis] == 1:
                before = (*before[:axis], repeats[axis], *before[axis + 1 :])
                value = self.add("Broadcast", [value], dtype_of(value), before)
            elif before[axis] < 0 or repeats[axis] >= 0:
                self.doubt_broadcast(value)
        return value

    def doubt_broadcast(self, value: Value) -> None:
        self.loaded(value).node.attrs["may_be_broadcast"] = True
