"""Remembers what each distinct operator, transfer and span came to, for as long as the names behind them hold."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from cannstream.associate import tensors
from cannstream.associate.digest import Cache, Digests
from cannstream.associate.naming import Namer
from cannstream.capture.names import NameKey, Names
from cannstream.capture.records import Ints
from cannstream.events.table import Choice

T = TypeVar("T")

# Weights are rough bytes.
_CAPACITY = 16 << 20
_ENTRY_WEIGHT = 1500
_MAX_TENSORS = 40_000
# Each takes Python code and a kilobyte or two, so a window with more is shortened.
_MAX_NEW = 16384


class Named(NamedTuple, Generic[T]):
    value: T
    missing: frozenset[NameKey]
    weight: int


class OperatorCache:
    """The caches. They keep nothing that lacked a name, so they hold until a name is given a new text."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.plans, self.transfers, self.templates = (Cache[Named[Any]](_CAPACITY, _weight) for _ in range(3))
        self.tensors = Cache(_MAX_TENSORS, tensors.weigh)


class OperatorLookup:
    """Looks things up for one window, and gathers the names that it lacked."""

    def __init__(self, cache: OperatorCache, names: Names, shorten: Callable[[float], None]) -> None:
        self.plans, self.transfers, self.templates, self.tensors = (
            cache.plans,
            cache.transfers,
            cache.templates,
            cache.tensors,
        )
        self.names, self._shorten = names, shorten
        self.missing: set[NameKey] = set()

    def choose(self, cache: Cache[Named[Any]], digests: Digests, make: Callable[[int, Namer], T]) -> Choice[T]:
        """A value for each row. `make` is called with one row of each digest that the cache does not have."""

        def make_all(rows: Ints) -> list[Named[Any]]:
            if len(rows) > _MAX_NEW:
                self._shorten(0.8 * _MAX_NEW / len(rows))
            made = []
            for row in rows.tolist():
                namer = Namer(self.names)
                value = make(row, namer)
                weight = _ENTRY_WEIGHT + 4 * namer.text_size + getattr(value, "weight", 0)
                made.append(Named(value, frozenset(namer.missing), weight))
            return made

        entries, index = cache.lookup(digests, make_all)
        self.missing.update(*(entry.missing for entry in entries if entry.missing))
        return Choice([entry.value for entry in entries], index)


def _weight(entry: Named[Any]) -> int:
    return 0 if entry.missing else entry.weight
