"""Slices, splits and transposes, as views of a buffer."""

from collections.abc import Sequence
from types import EllipsisType

from cannstream.graphs.model import Node
from cannstream.graphs.schedule.builder import BufferView, KernelBuilder
from cannstream.graphs.schedule.layouts import UNRANKED, Repeats, differing_axes, plain
from cannstream.graphs.schedule.parameters import axes_within, declared_shape, integers, permutation_by_shape

# As in NumPy's basic indexing.
_Index = slice | int | EllipsisType | None


def transposed(builder: KernelBuilder, node: Node, view: BufferView) -> BufferView:
    shape = declared_shape(node.output_tensor())
    order = axes_within(integers(node, "perm", 1), view.repeats)
    if order is None or sorted(order) != list(range(len(view.repeats))):
        order = permutation_by_shape(view.repeats, shape)
    if order is None:
        return _undecided(builder, view, shape)
    moved = [axis for axis in order if view.repeats[axis] != 1]
    repeats, strides = tuple(view.repeats[axis] for axis in order), tuple(view.strides[axis] for axis in order)
    return BufferView(view.buffer, repeats, strides, view.offset, view.dense and moved == sorted(moved))


def sliced(builder: KernelBuilder, node: Node, view: BufferView) -> BufferView:
    offsets = integers(node, "offsets", 1)
    return _window(builder, view, offsets, declared_shape(node.output_tensor()))


def split(builder: KernelBuilder, node: Node, view: BufferView) -> list[BufferView]:
    parts, starts = [], [0] * len(view.repeats)
    for tensor in node.output_tensors:
        shape = declared_shape(tensor)
        decided = tensor.is_known and len(shape) == len(starts) and min(view.repeats, default=0) >= 0
        parts.append(_window(builder, view, starts if decided else None, shape))
        for axis in differing_axes(view.repeats, shape) if decided else ():
            starts[axis] += shape[axis]
    return parts


def strided(builder: KernelBuilder, node: Node, view: BufferView) -> BufferView:
    indexes = _indexes(node, view.repeats) if view.repeats != UNRANKED else None
    part = _indexed(builder, view, indexes) if indexes is not None else None
    return part or _undecided(builder, view, declared_shape(node.output_tensor()))


def _undecided(builder: KernelBuilder, view: BufferView, shape: Repeats) -> BufferView:
    return BufferView(view.buffer, builder.symbolic(shape), tuple(0 if size == 1 else None for size in shape), None)


def _window(builder: KernelBuilder, view: BufferView, starts: Sequence[int] | None, shape: Repeats) -> BufferView:
    """Its strides are those of the whole, wherever it starts."""
    if UNRANKED in (shape, view.repeats) or len(shape) != len(view.repeats):
        return _undecided(builder, view, shape)
    offset = view.offset if starts is not None and len(starts) == len(shape) else None
    for start, stride in zip(starts or (), view.strides, strict=False):
        offset = _advanced(offset, start, stride)
    strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, view.strides, strict=True))
    return BufferView(view.buffer, builder.symbolic(shape), strides, offset)


def _advanced(offset: int | None, steps: int, stride: int | None) -> int | None:
    return offset if not steps else None if offset is None or stride is None else offset + steps * stride


def _indexes(node: Node, repeats: Repeats) -> list[_Index] | None:
    by_axes = node.type in ("StridedSliceV2", "StridedSliceV3")
    begins, ends = integers(node, "begin", 1), integers(node, "end", 2)
    if begins is None or ends is None:
        return None
    steps = integers(node, "strides", 4 if by_axes else 3)
    if by_axes and not any(node.inputs[4:]):
        steps = (1,) * len(begins)
    if steps is None or 0 in steps or not len(begins) == len(ends) == len(steps):
        return None
    no_begin, no_end, ellipsis, new_axis, shrink = (
        sum(integers(node, f"{name}_mask") or ()) for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    indexes: list[_Index] = []
    for place, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        bit = 1 << place
        span = slice(None if no_begin & bit else begin, None if no_end & bit else end, step)
        indexes.append(... if ellipsis & bit else None if new_axis & bit else begin if shrink & bit else span)
    if not (by_axes and any(node.inputs[3:4])):
        return indexes
    axes = axes_within(integers(node, "axes", 3), repeats)
    if axes is None or len(axes) != len(indexes):
        return None
    chosen = dict(zip(axes, indexes, strict=True))
    return [chosen.get(axis, slice(None)) for axis in range(len(repeats))]


def _indexed(builder: KernelBuilder, view: BufferView, indexes: list[_Index]) -> BufferView | None:
    spare = len(view.repeats) - sum(isinstance(index, slice | int) for index in indexes)
    if spare < 0 or indexes.count(...) > 1:
        return None
    gap = indexes.index(...) if ... in indexes else len(indexes)
    axes = zip(view.repeats, view.strides, strict=True)
    repeats: list[int] = []
    strides: list[int | None] = []
    offset = view.offset
    for index in [*indexes[:gap], *[slice(None)] * spare, *indexes[gap + 1 :]]:
        size, stride = (1, 0) if index is None else next(axes)
        if isinstance(index, int):
            offset = _advanced(offset, index % size, stride) if size > 0 else None
            continue
        span = index if isinstance(index, slice) else slice(None)
        if size >= 0:
            taken = range(size)[span]
            size, offset = len(taken), _advanced(offset, taken.start, stride)
        elif span.start or span.stop is not None or span.step not in (None, 1):
            (size,), offset = builder.symbolic(plain((size,))), None
        repeats.append(size)
        strides.append(0 if size == 1 else stride and stride * (span.step or 1))
    return BufferView(view.buffer, tuple(repeats), tuple(strides), offset)
