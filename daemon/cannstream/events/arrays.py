"""Common steps on columns, in as few NumPy calls as they can take.

A live window has a few hundred rows. There, NumPy's general functions and reductions cost many times their work.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

_ZERO = bytes(8)


def any_of(flags: Flags) -> bool:
    return len(flags) > 0 and bool(flags[flags.argmax()])


def all_of(flags: Flags) -> bool:
    return not len(flags) or bool(flags[flags.argmin()])


def extremes(column: NDArray[Any]) -> tuple[int, int]:
    """The lowest and the highest value of a column that is not empty."""
    return column.item(column.argmin()), column.item(column.argmax())


def filled(length: int, value: int) -> Ints:
    column = np.empty(length, np.int64)
    column.fill(value)
    return column


def repeated_zero(length: int) -> Ints:
    """A read-only column that takes no memory."""
    return np.ndarray(length, np.int64, _ZERO, strides=0)


def differs_from_previous(column: NDArray[Any]) -> Flags:
    """The first row counts as different."""
    differs = np.empty(len(column), bool)
    differs[:1] = True
    differs[1:] = column[1:] != column[:-1]
    return differs


def stable_order(column: Ints) -> Ints:
    """As a stable `argsort`. Values that lie close together are sorted as 16 bits, which is several times as fast."""
    lowest, highest = extremes(column) if len(column) else (0, 0)
    return ((column - lowest).astype(np.uint16) if highest - lowest < 1 << 16 else column).argsort(kind="stable")


def unique(column: NDArray[Any]) -> NDArray[Any]:
    """The distinct values, in order."""
    ordered = column.copy()
    ordered.sort()
    return ordered[differs_from_previous(ordered)]


def distinct(column: NDArray[Any]) -> tuple[list[int], Ints, Ints]:
    """The distinct values in order, a row that has each, and each row's position among them."""
    order = column.argsort()
    is_first = differs_from_previous(column[order])
    examples = order[is_first]
    is_first[:1] = False
    positions = np.empty(len(order), np.int64)
    positions[order] = is_first.astype(np.int64).cumsum()
    return column[examples].tolist(), examples, positions
