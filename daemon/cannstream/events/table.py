"""Many events of one type, in columns.

A job repeats the same operators, so most of an event is the same as in thousands of others. That part is an
`EventTemplate`, built and encoded once. What differs between events is a `Slot` in it, filled from a column.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

VERSION = 1
EVENT_TYPES = ("task", "hccl_op", "fusion_op", "run", "hccl_run", "capture", "step", "finding", "heartbeat", "api")
DEFAULT_TYPES = tuple(name for name in EVENT_TYPES if name != "api")

Ints = NDArray[np.int64]
Fields = dict[str, Any]
T = TypeVar("T")
Shared = TypeVar("Shared", "EventTemplate", "SharedValue")
Class = TypeVar("Class", bound=Hashable)

# What an id is made of, after its capture and type. A record never changes, so neither does its key.
KEY = np.dtype([("place", ">u8"), ("check", ">u4"), ("number", ">u2")])


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands in a template for the value of the column with this name."""

    column: str


@dataclass(slots=True)
class EventTemplate:
    """An event's fields, less the common ones. Slots appear in the order of their table's columns."""

    fields: Fields
    # What encoders and metrics have made of it, by their name.
    derived: dict[str, Any] = field(default_factory=dict, compare=False)


@dataclass(slots=True)
class SharedValue:
    """A value that many events share, such as a list of tensors."""

    value: Any
    encoded: bytes | None = field(default=None, compare=False)
    encoding: str = field(default="", compare=False)
    derived: dict[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, slots=True)
class Choice(Generic[T]):
    """A column of few distinct values: row `i` holds `values[index[i]]`. Some values may be unused."""

    values: list[T]
    index: Ints

    def __getitem__(self, rows: Any) -> "Choice[T]":
        return Choice(self.values, self.index[rows])

    def compact(self) -> "Choice[T]":
        """The same column, with no unused values."""
        in_use = np.bincount(self.index, minlength=len(self.values)) > 0
        if in_use.all():
            return self
        return Choice(list(compress(self.values, in_use.tolist())), (np.cumsum(in_use) - 1)[self.index])

    def totals(self, weights: Ints | None = None) -> Iterator[tuple[T, float]]:
        """Each value in use, with its number of rows or the sum of its rows' weights."""
        counts = np.bincount(self.index, minlength=len(self.values))
        sums = counts if weights is None else np.bincount(self.index, weights, len(self.values))
        return compress(zip(self.values, sums.tolist(), strict=True), counts.tolist())


def classified(column: Choice[Shared], name: str, classify: Callable[[Shared], Class]) -> Choice[Class]:
    """Each row's class. A job has thousands of values but few classes, and a value remembers its own under `name`."""
    column = column.compact()
    for value in [value for value in column.values if name not in value.derived]:
        value.derived[name] = classify(value)
    places: dict[Class, int] = {}
    place_of_value = [places.setdefault(value.derived[name], len(places)) for value in column.values]
    return Choice(list(places), np.array(place_of_value, np.int64)[column.index])


# Numbers, shared values, or the keys of task events, which stand for their ids.
Column = Ints | Choice[SharedValue] | NDArray[np.void]


@dataclass(frozen=True, slots=True)
class Table:
    """Events of one type from one capture. A row's cell means nothing if its template has no slot for it."""

    type: str
    keys: NDArray[np.void]
    templates: Choice[EventTemplate]
    columns: dict[str, Column]
    # Figures for metrics that are not part of any event.
    measures: dict[str, Ints] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Any) -> "Table":
        columns = {name: column[rows] for name, column in self.columns.items()}
        measures = {name: measure[rows] for name, measure in self.measures.items()}
        return Table(self.type, self.keys[rows], self.templates[rows], columns, measures)

    def numbers(self, name: str) -> Ints:
        column = self.columns[name]
        assert not isinstance(column, Choice)
        return cast(Ints, column)

    def pieces(self, name: str) -> Choice[SharedValue]:
        column = self.columns[name]
        assert isinstance(column, Choice)
        return column


def present(**fields: Any) -> Fields:
    """The fields that have a value. Events leave null fields out."""
    return {name: value for name, value in fields.items() if value is not None}
