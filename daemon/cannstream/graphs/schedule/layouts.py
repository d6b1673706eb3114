"""The vocabulary of kernel graphs, and predicates on repeats and strides.

A tensor's `shape` holds its repeats, and its attribute `strides` the step of each axis in elements, None if unknown.
A size below -2 is a symbol: unknown, but equal wherever it appears. A node's attribute `origin` names its operator.
A predicate gives None if unknown sizes leave the answer open.
"""

from collections.abc import Iterable
from typing import Literal

from cannstream.graphs.model import Node, TensorDesc

Repeats = tuple[int, ...]
Strides = tuple[int | None, ...]

UNRANKED: Repeats = (-2,)
BUFFERS = frozenset({"Data", "Buffer", "Output"})
REDUCES = frozenset({"Sum", "Mean", "Max", "Min", "Prod"})
BLOCK_BITS = 32 * 8
BroadcastPattern = Literal["contiguous", "alternating", "neither"]


def dense_strides(repeats: Repeats) -> Strides:
    strides: list[int | None] = []
    step: int | None = 1
    for size in reversed(repeats):
        strides.append(0 if size == 1 else step)
        step = None if step is None or size < 0 else step * max(size, 1)
    return tuple(reversed(strides))


def tensor_of(dtype: str, repeats: Repeats, strides: Strides | None = None) -> TensorDesc:
    return TensorDesc(dtype, repeats, attrs={"strides": dense_strides(repeats) if strides is None else strides})


def strides_of(tensor: TensorDesc) -> Strides:
    strides: Strides = tensor.attrs["strides"]
    return strides


def source_of(node: Node) -> TensorDesc:
    """What its first input reads."""
    port = node.inputs[0]
    return port.tensor if port else tensor_of("UNDEFINED", UNRANKED)


def plain(repeats: Repeats) -> Repeats:
    """As a dump would write it, with -1 for each symbol."""
    return repeats if repeats == UNRANKED else tuple(max(size, -1) for size in repeats)


def all_hold(answers: Iterable[bool | None]) -> bool | None:
    seen = set(answers)
    return False if False in seen else None if None in seen else True


def is_contiguous(repeats: Repeats, strides: Strides) -> bool | None:
    answers = []
    step: int | None = 1
    for size, stride in zip(reversed(repeats), reversed(strides), strict=True):
        if stride != 0:
            answers.append(None if stride is None or step is None else stride == step)
            step = None if step is None or size < 0 else step * size
    return all_hold(answers)


def differing_axes(before: Repeats, after: Repeats) -> list[int]:
    return [axis for axis, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]


def broadcast_pattern(before: Repeats, after: Repeats) -> BroadcastPattern:
    axes = differing_axes(before, after)
    if not axes or axes[-1] - axes[0] == len(axes) - 1:
        return "contiguous"
    return "alternating" if len(axes) == 2 and axes[1] - axes[0] == 2 and len(after) <= 4 else "neither"


def is_tail_aligned(tensor: TensorDesc) -> bool | None:
    tail, bits = tensor.shape[-1] if tensor.shape else 1, tensor.element_bits
    return None if tail < 0 or bits is None else tail * bits % BLOCK_BITS == 0


def zeroes_last_stride(before: Strides, after: Strides) -> bool:
    return bool(before) and before[-1] != 0 and after[-1] == 0


def concat_axis(part: Repeats, whole: Repeats) -> tuple[int | None, bool | None]:
    """The axis, and whether it counts as the first."""
    if UNRANKED in (part, whole) or len(part) != len(whole) or part == whole:
        return None, None
    axis = differing_axes(part, whole)[0]
    return axis, all_hold(None if size < 0 else size == 1 for size in whole[:axis])
