"""An operator's axes and bounds: from its attributes, its constant inputs or, failing those, its shapes."""

import numpy as np

from cannstream.graphs.kinds import is_constant
from cannstream.graphs.model import Node, Payload, TensorDesc
from cannstream.graphs.schedule.layouts import UNRANKED, Repeats, plain

_INTEGERS: dict[str, np.dtype[np.integer]] = {"INT32": np.dtype("<i4"), "INT64": np.dtype("<i8")}


def declared_shape(tensor: TensorDesc) -> Repeats:
    """A missing descriptor says nothing, though it looks like a scalar's."""
    if -2 in tensor.shape or (tensor.dtype == "UNDEFINED" and not tensor.shape):
        return UNRANKED
    return plain(tensor.shape)


def integers(node: Node, name: str, slot: int | None = None) -> tuple[int, ...] | None:
    """From the input, if the operator has it, or else from the attribute."""
    if slot is not None and slot < len(node.inputs) and (port := node.inputs[slot]):
        payload = port.node.attrs.get("value") if is_constant(port.node) else None
        if not isinstance(payload, Payload) or payload.data is None or payload.tensor.dtype not in _INTEGERS:
            return None
        dtype = _INTEGERS[payload.tensor.dtype]
        if len(payload.data) % dtype.itemsize or (not payload.data and payload.tensor.bytes != 0):
            return None
        return tuple(np.frombuffer(payload.data, dtype).tolist())
    value = node.attrs.get(name)
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values if all(isinstance(each, int) for each in values) else None


def axes_within(axes: tuple[int, ...] | None, repeats: Repeats) -> tuple[int, ...] | None:
    """Counted from the left. None unless all of them exist."""
    rank = len(repeats)
    if axes is None or repeats == UNRANKED or not all(-rank <= axis < rank for axis in axes):
        return None
    return tuple(axis % rank for axis in axes)


def without_ones(repeats: Repeats) -> Repeats:
    return tuple(size for size in repeats if size != 1)


def reduce_axes_by_shape(before: Repeats, after: Repeats) -> tuple[tuple[int, ...] | None, bool | None]:
    """The axes if only one choice fits, and whether the last is among them if all choices agree on that."""
    if UNRANKED in (before, after):
        return None, None
    before = plain(before)
    wide = [axis for axis, size in enumerate(before) if size != 1]
    if len(before) == len(after):
        if any(new not in (1, old) for old, new in zip(before, after, strict=True)):
            return None, None
        leftmost = rightmost = {axis for axis in wide if after[axis] != 1}
    else:
        leftmost = _kept(before, wide, without_ones(after))
        rightmost = _kept(before, wide[::-1], without_ones(after)[::-1])
        if len(leftmost) < len(without_ones(after)):
            return None, None
    last = {len(before) - 1 in wide and len(before) - 1 not in kept for kept in (leftmost, rightmost)}
    axes = tuple(axis for axis in wide if axis not in leftmost) if leftmost == rightmost else None
    return axes, last.pop() if len(last) == 1 else None


def _kept(before: Repeats, axes: list[int], sizes: Repeats) -> set[int]:
    kept: set[int] = set()
    for axis in axes:
        if len(kept) < len(sizes) and before[axis] == sizes[len(kept)]:
            kept.add(axis)
    return kept


def concat_axis_by_shape(parts: list[Repeats], whole: Repeats) -> int | None:
    shapes = [*parts, whole]
    if UNRANKED in shapes or any(len(part) != len(whole) for part in parts):
        return None
    columns = list(zip(*shapes, strict=True))
    differing = [axis for axis, sizes in enumerate(columns) if len({size for size in sizes if size >= 0}) > 1]
    candidates = differing or [axis for axis, size in enumerate(whole) if size < 0]
    return candidates[0] if len(candidates) == 1 else None


def permutation_by_shape(before: Repeats, after: Repeats) -> tuple[int, ...] | None:
    """Only if no two axes could be mistaken for each other. Those of size 1 may be, since they move nothing."""
    before = plain(before)
    wide = without_ones(before)
    if before == UNRANKED or sorted(before) != sorted(after) or len(set(wide)) < len(wide):
        return None
    ones = (axis for axis, size in enumerate(before) if size == 1)
    return tuple(next(ones) if size == 1 else before.index(size) for size in after)
