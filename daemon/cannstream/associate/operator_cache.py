"""Caches what each distinct operator, transfer and span came to, for as long as the names behind them hold.

The keys are digests of records.
"""

# Or the annotations of inner functions would be worked out for each window.
from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from typing import Any, Generic, TypeVar

import numpy as np

from cannstream.associate.digests import Digests
from cannstream.associate.rules import Namer
from cannstream.capture.names import NameKey, Names
from cannstream.capture.records import Ints
from cannstream.events.arrays import all_of, distinct
from cannstream.events.choice import Choice, Vocabulary
from cannstream.events.table import EventTemplate, SharedValue

T = TypeVar("T")
# Values, and the weight of each.
Weighed = tuple[list[T], list[int]]

# Weights are rough bytes.
_CAPACITY = 16 << 20
_ENTRY_WEIGHT = 1500
_MAX_TENSORS = 40_000
# Each takes Python code and a kilobyte or two, so a window with more is shortened.
_MAX_NEW = 16384
_ABSENT = -1


class _Generation(Generic[T]):
    """Holds values with their weights, and finds them by their digests."""

    def __init__(self) -> None:
        self.values, self.weights, self.weight = Vocabulary[T](), list[int](), 0
        # In order. The last stands for no value, so that every search ends on an entry.
        self._digests, self._positions = np.array([2**64 - 1], np.uint64), np.array([_ABSENT])

    def find(self, digests: Digests) -> Ints:
        at = self._digests.searchsorted(digests)
        return np.where(self._digests.take(at) == digests, self._positions.take(at), _ABSENT)

    def put_before(self, values: list[T], weights: list[int], positions: list[int]) -> None:
        values[:0], weights[:0] = map(self.values.__getitem__, positions), map(self.weights.__getitem__, positions)

    def add(self, digests: Digests, values: list[T], weights: list[int]) -> None:
        order = digests.argsort()
        at = self._digests.searchsorted(digests[order])
        self._digests = np.insert(self._digests, at, digests[order])
        self._positions = np.insert(self._positions, at, order + len(self.values))
        self.values += values
        self.weights += weights
        self.weight += sum(weights)


class Cache(Generic[T]):
    """What each digest meant. When the weights pass the capacity, what was not used since the last time is dropped.

    The windows in between share a vocabulary, but for those with a value that is not kept: one that weighs 0, or any
    new one of a window that weighs more than twice the capacity.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._recent, self._older = capacity, _Generation[T](), _Generation[T]()

    def no_rows(self) -> Choice[T]:
        return Choice(self._recent.values, np.zeros(0, np.int64))

    def lookup(self, digests: Digests, make: Callable[[Ints], Weighed[T]]) -> Choice[T]:
        """A value for each row. `make` is given a row for each new digest."""
        positions = self._recent.find(digests)
        if all_of(positions != _ABSENT):
            return Choice(self._recent.values, positions)
        _, rows, index = distinct(digests)
        in_recent, in_older = positions[rows], self._older.find(digests[rows])
        # The recent first, then the older, then the new. Each in the order of the rows, to read memory in order.
        sources = (in_recent == _ABSENT) * (1 + (in_older == _ABSENT))
        order = (sources * len(digests) + rows).argsort()
        older_from, new_from = sources[order].searchsorted([1, 2]).tolist()
        values, weights = make(rows[order[new_from:]])
        new_weight = sum(weights)
        self._older.put_before(values, weights, in_older[order[older_from:new_from]].tolist())
        self._recent.put_before(values, weights, in_recent[order[:older_from]].tolist())
        keys, index = digests[rows[order]], order.argsort()[index]
        if fits := new_weight <= self._capacity and sum(weights) <= 2 * self._capacity:
            self._keep(keys, values, weights, older_from)
        if fits and all(weights):
            return Choice(self._recent.values, self._recent.find(keys)[index])
        return Choice(Vocabulary(values), index)

    def _keep(self, digests: Digests, values: list[T], weights: list[int], recent_count: int) -> None:
        """All that one window uses, beginning with what is kept already."""
        if not any(weights[recent_count:]):
            return
        if self._recent.weight + sum(weights[recent_count:]) > self._capacity:
            self._older, self._recent, recent_count = self._recent, _Generation(), 0
        digests, values, weights = digests[recent_count:], values[recent_count:], weights[recent_count:]
        self._recent.add(digests[np.array(weights) > 0], list(compress(values, weights)), list(filter(None, weights)))


class OperatorCache:
    """The caches. They keep nothing that lacked a name, so they hold until a name is given a new text."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.plans = Cache[Any](_CAPACITY)
        self.transfers = Cache[SharedValue](_CAPACITY)
        self.templates = Cache[EventTemplate](_CAPACITY)
        self.tensors = Cache[tuple[SharedValue, SharedValue]](_MAX_TENSORS)


class OperatorLookup:
    """Looks things up for one window, and gathers the names that it lacked."""

    def __init__(self, cache: OperatorCache, names: Names, shorten: Callable[[float], None]) -> None:
        self.cache, self._names, self._shorten = cache, names, shorten
        self.missing: set[NameKey] = set()

    def lacks(self, name_id: int) -> str:
        """What stands in for a name that has not arrived."""
        self.missing.add(name_id)
        return str(name_id)

    def choose(self, cache: Cache[T], digests: Digests, make: Callable[[int, Namer], T]) -> Choice[T]:
        """A value for each row. `make` is called with one row of each digest that the cache does not have."""

        def make_all(rows: Ints) -> Weighed[T]:
            if len(rows) > _MAX_NEW:
                self._shorten(0.8 * _MAX_NEW / len(rows))
            values, weights = [], []
            for row in rows.tolist():
                namer = Namer(self._names)
                values.append(make(row, namer))
                self.missing.update(namer.missing)
                weight = _ENTRY_WEIGHT + 4 * namer.text_size + getattr(values[-1], "weight", 0)
                weights.append(0 if namer.missing else weight)
            return values, weights

        return cache.lookup(digests, make_all)
