"""Compares two tables of the same events, as they were and as they are."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cannstream.events.table import Choice, Ints, Table


class Difference(NamedTuple):
    """Rows of the new table that were added, changed or kept, and rows of the old one that were removed."""

    added: Ints
    changed: Ints
    kept: Ints
    removed: Ints


def compare(old: Table | None, new: Table | None) -> Difference:
    none = np.zeros(0, np.int64)
    if old is None or new is None:
        return Difference(np.arange(len(new or ())), none, none, np.arange(len(old or ())))
    _, was, now = np.intersect1d(_as_text(old.keys), _as_text(new.keys), assume_unique=True, return_indices=True)
    same = _equal(old.templates[was], new.templates[now], attrgetter("fields"))
    for name, column in new.columns.items():
        former = old.columns[name]
        if isinstance(column, Choice) and isinstance(former, Choice):
            same &= _equal(former[was], column[now], attrgetter("value"))
        else:
            same &= former[was] == column[now]
    added = np.setdiff1d(np.arange(len(new)), now, assume_unique=True)
    removed = np.setdiff1d(np.arange(len(old)), was, assume_unique=True)
    return Difference(added, np.sort(now[~same]), np.sort(now[same]), removed)


def _as_text(keys: NDArray[np.void]) -> NDArray[np.bytes_]:
    """Text sorts far faster than records do."""
    return keys.view(f"S{keys.itemsize}")


def _equal(old: Choice[Any], new: Choice[Any], content: Callable[[Any], object]) -> NDArray[np.bool_]:
    pairs, index = np.unique(old.index * len(new.values) + new.index, return_inverse=True)
    values = ((old.values[pair // len(new.values)], new.values[pair % len(new.values)]) for pair in pairs.tolist())
    return np.array([was is now or content(was) == content(now) for was, now in values], bool)[index]
