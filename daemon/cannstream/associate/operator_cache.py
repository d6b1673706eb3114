"""Caches what each distinct operator, transfer and span came to, for as long as the names behind them hold.

The keys are 64-bit digests of records, which never leave the process.
"""

from collections.abc import Callable
from itertools import compress
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from cannstream.associate.rules import Namer
from cannstream.capture.names import NameKey, Names
from cannstream.capture.records import Ints, Rows
from cannstream.events.table import Choice, SharedValue

Digests = NDArray[np.uint64]
T = TypeVar("T")

_WEIGHTS = np.random.default_rng().integers(0, 2**64, 64, np.uint64) | np.uint64(1)
# NumPy would turn a scalar into an array at each use.
_STIR, _SALT, _HALF, _UNDER_HALF = (np.array(n, np.uint64) for n in (0x9E3779B97F4A7C15, _WEIGHTS[1], 32, 29))
# Weights are rough bytes.
_CAPACITY = 16 << 20
_ENTRY_WEIGHT = 1500
_MAX_TENSORS = 40_000
# Each takes Python code and a kilobyte or two, so a window with more is shortened.
_MAX_NEW = 16384


def digest_words(words: NDArray[np.uint32]) -> Digests:
    """One for each row of a matrix."""
    digests: Digests = np.einsum("ij,j->i", words, _WEIGHTS[: words.shape[1]], dtype=np.uint64)
    return digests


def digest_bytes(rows: Rows, start: int, end: int) -> Digests:
    return digest_words(rows.view(np.uint32).reshape(len(rows), rows.itemsize // 4)[:, start // 4 : end // 4])


def digest(*columns: NDArray[Any]) -> Digests:
    if not len(columns[0]):
        return np.empty(0, np.uint64)
    digests: Digests = _WEIGHTS[:1].repeat(len(columns[0]))
    for column in columns:
        digests ^= column.astype(np.uint64, copy=False)
        digests *= _STIR
        digests ^= digests >> _HALF
        digests *= _SALT
    digests ^= digests >> _UNDER_HALF
    return digests


def distinct(digests: Digests) -> tuple[list[int], Ints, Ints]:
    """The distinct digests, a row that has each, and each row's position among them."""
    order = np.argsort(digests)
    ordered = digests[order]
    first = np.ones(len(order), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    positions = np.empty(len(order), np.int64)
    positions[order] = np.cumsum(first) - 1
    return ordered[first].tolist(), order[first], positions


class Cache(Generic[T]):
    """What each digest meant. When the weights pass the capacity, what was not used since the last time is dropped.

    A value that weighs 0 is not kept.
    """

    def __init__(self, capacity: int, weigh: Callable[[T], int]) -> None:
        self._capacity, self._weigh = capacity, weigh
        self._recent: dict[int, T] = {}
        self._older: dict[int, T] = {}
        self._weight = 0

    def lookup(self, digests: Digests, make: Callable[[Ints], list[T]]) -> tuple[list[T], Ints]:
        """The distinct operators, and each row's position among them. `make` is given a row for each new digest."""
        keys, rows, positions = distinct(digests)
        values: list[Any] = list(map(self._recent.get, keys))
        absent = [at for at, value in enumerate(values) if value is None]
        if absent:
            for at in absent:
                values[at] = self._older.get(keys[at])
            new = [at for at in absent if values[at] is None]
            for at, value in zip(new, make(rows[new]), strict=True):
                values[at] = value
            self._keep({keys[at]: values[at] for at in absent})
        return values, positions

    def _keep(self, entries: dict[int, T]) -> None:
        weights = list(map(self._weigh, entries.values()))
        weight = sum(weights)
        if weight > self._capacity:
            return
        if self._weight + weight > self._capacity:
            self._older, self._recent, self._weight = self._recent, {}, 0
        self._recent.update(compress(entries.items(), weights))
        self._weight += weight


class CacheEntry(NamedTuple):
    """Holds a value with the names that it lacked. If it lacked any, it weighs 0 and is not kept."""

    value: Any
    missing: frozenset[NameKey]
    weight: int


class OperatorCache:
    """The caches. They keep nothing that lacked a name, so they hold until a name is given a new text."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        caches = (Cache[CacheEntry](_CAPACITY, attrgetter("weight")) for _ in range(3))
        self.plans, self.transfers, self.templates = caches
        self.tensors = Cache[tuple[SharedValue, SharedValue]](_MAX_TENSORS, _tensor_count)


class OperatorLookup:
    """Looks things up for one window, and gathers the names that it lacked."""

    def __init__(self, cache: OperatorCache, names: Names, shorten: Callable[[float], None]) -> None:
        self.cache, self._names, self._shorten = cache, names, shorten
        self.missing: set[NameKey] = set()

    def choose(self, cache: Cache[CacheEntry], digests: Digests, make: Callable[[int, Namer], T]) -> Choice[T]:
        """A value for each row. `make` is called with one row of each digest that the cache does not have."""

        def make_all(rows: Ints) -> list[CacheEntry]:
            if len(rows) > _MAX_NEW:
                self._shorten(0.8 * _MAX_NEW / len(rows))
            made = []
            for row in rows.tolist():
                namer = Namer(self._names)
                value = make(row, namer)
                weight = _ENTRY_WEIGHT + 4 * namer.text_size + getattr(value, "weight", 0)
                made.append(CacheEntry(value, frozenset(namer.missing), 0 if namer.missing else weight))
            return made

        entries, index = cache.lookup(digests, make_all)
        self.missing.update(*(entry.missing for entry in entries if entry.missing))
        return Choice([entry.value for entry in entries], index)


def _tensor_count(sides: tuple[SharedValue, SharedValue]) -> int:
    return 1 + len(sides[0].value) + len(sides[1].value)
