"""Columns of few distinct values, on which Python runs once for each value, and NumPy for the rows."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from cannstream.events.arrays import Ints

T = TypeVar("T")
U = TypeVar("U")
Class = TypeVar("Class", bound=Hashable)

# The metrics' thread classifies values too.
_LOCK = threading.RLock()


class Vocabulary(list[T]):
    """Values that the columns of many tables index. It only grows, so what is worked out from a value stays true."""

    __slots__ = ("_derived",)

    def __init__(self, values: Iterable[T] = ()) -> None:
        super().__init__(values)
        self._derived: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def derived(self, key: object, make: Callable[[], U]) -> U:
        """What `make` gave when this key first came. It is kept for as long as the key lives."""
        found: U | None = self._derived.get(key)
        return self._derived.setdefault(key, make()) if found is None else found


class _Results:
    """Holds what one function gave for each value of a vocabulary that it was asked about."""

    def __init__(self) -> None:
        self._cells: NDArray[Any] = np.zeros(0)
        self._is_known, self._known_count = np.zeros(0, bool), 0

    def of(self, column: "Choice[T]", function: Callable[[T], Any], dtype: type) -> NDArray[Any]:
        values = column.values
        with _LOCK:
            if self._known_count < (size := len(values)):
                if size > len(self._is_known):
                    self._is_known = np.append(self._is_known, np.zeros(size, bool))
                used = column.used()
                if len(new := used[~self._is_known[used]]):
                    self._put(new, np.array([function(values[at]) for at in new.tolist()], dtype))
            return self._cells.take(column.index, axis=0) if self._known_count else np.zeros(0, dtype)

    def _put(self, positions: Ints, results: NDArray[Any]) -> None:
        if len(former := self._cells) < len(self._is_known):
            self._cells = np.zeros((len(self._is_known), *results.shape[1:]), results.dtype)
            if len(former):
                self._cells[: len(former)] = former
        self._cells[positions], self._is_known[positions] = results, True
        self._known_count += len(positions)


class _Classes(Generic[Class]):
    """Holds the classes that one function has given for a vocabulary's values."""

    def __init__(self) -> None:
        self._classes, self._positions, self._results = Vocabulary[Class](), dict[Class, int](), _Results()

    def of(self, column: "Choice[T]", classify: Callable[[T], Class]) -> "Choice[Class]":
        return Choice(self._classes, self._results.of(column, lambda value: self._position(classify(value)), np.int64))

    def _position(self, own: Class) -> int:
        if (position := self._positions.setdefault(own, len(self._classes))) == len(self._classes):
            self._classes.append(own)
        return position


@dataclass(frozen=True, slots=True)
class Choice(Generic[T]):
    """Row `i` holds `values[index[i]]`. Some values may be unused, and most of a `Vocabulary` may be.

    For a vocabulary, a function's results are kept while the function lives. So one that outlives a call must give the
    same result each time, and go to only one of `mapped`, `classified` and `each`.
    """

    values: list[T]
    index: Ints

    def __getitem__(self, rows: Any) -> "Choice[T]":
        return Choice(self.values, self.index[rows])

    def used(self) -> Ints:
        """The positions of the values in use, in order."""
        in_use = np.zeros(len(self.values), bool)
        in_use[self.index] = True
        return in_use.nonzero()[0]

    def compact(self) -> "Choice[T]":
        """The same column, with a plain list of the values in use."""
        values, size = self.values, len(self.values)
        if len(used := self.used()) == size:
            return Choice(values[:size], self.index) if isinstance(values, Vocabulary) else self
        positions = np.empty(len(values), np.int64)
        positions[used] = np.arange(len(used))
        return Choice([values[at] for at in used.tolist()], positions.take(self.index))

    def totals(self, *weights: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
        """Each value in use, with its number of rows and the sum of each of their weights."""
        counts = np.bincount(self.index)
        (used,) = counts.nonzero()
        sums = [np.bincount(self.index, each)[used].tolist() for each in weights]
        return zip(map(self.values.__getitem__, used.tolist()), counts[used].tolist(), *sums, strict=True)

    def mapped(self, function: Callable[[T], Any], dtype: type = bool) -> NDArray[Any]:
        """What `function` gives for each row's value."""
        if isinstance(self.values, Vocabulary):
            return self.values.derived(function, _Results).of(self, function, dtype)
        column = self.compact()
        return np.array(list(map(function, column.values)), dtype).take(column.index, axis=0)

    def classified(self, classify: Callable[[T], Class]) -> "Choice[Class]":
        """Each row's class. A job has thousands of values but few classes."""
        if isinstance(self.values, Vocabulary):
            return self.values.derived(classify, _Classes[Class]).of(self, classify)
        column = self.compact()
        return _distinct(list(map(classify, column.values)), column.index)

    def each(self, function: Callable[[T], U]) -> "Choice[U]":
        """With what `function` gives in the place of every value, used or not."""
        results = self._derived(function)
        results.extend(map(function, self.values[len(results) :]))
        return Choice(results, self.index)

    def with_first(self, blank: T) -> "Choice[T]":
        """The same column, with `blank` as the value at index 0."""
        if self.values and self.values[0] is blank:
            return self
        values = self._derived(blank)
        values.extend(self.values[len(values) - 1 :] if values else (blank, *self.values))
        return Choice(values, self.index + 1)

    @staticmethod
    def join(parts: "Sequence[Choice[Class]]") -> "Choice[Class]":
        if all(part.values is parts[0].values for part in parts):
            return Choice(parts[0].values, np.concatenate([part.index for part in parts]))
        parts = [part.compact() for part in parts]
        offsets = accumulate((len(part.values) for part in parts), initial=0)
        index = np.concatenate([part.index + offset for part, offset in zip(parts, offsets, strict=False)])
        return _distinct(list(chain.from_iterable(part.values for part in parts)), index)

    def _derived(self, key: object) -> list[Any]:
        return self.values.derived(key, Vocabulary) if isinstance(self.values, Vocabulary) else []


def _distinct(values: list[Class], index: Ints) -> Choice[Class]:
    places = dict(zip(dict.fromkeys(values), count(), strict=False))
    return Choice(list(places), np.fromiter(map(places.__getitem__, values), np.int64, len(values)).take(index))


def paired(left: Choice[Any], right: Choice[Any]) -> Choice[tuple[Any, Any]]:
    """Each row's two values."""
    width = len(right.values)
    pairs, room = left.index * width + right.index, len(left.values) * width
    if room <= 4 * len(pairs):
        # Counting costs far less than sorting.
        in_use = np.bincount(pairs, minlength=room) > 0
        numbers, index = in_use.nonzero()[0], (in_use.cumsum() - 1).take(pairs)
    else:
        numbers, index = np.unique(pairs, return_inverse=True)
    return Choice([(left.values[n // width], right.values[n % width]) for n in numbers.tolist()], index)
