"""Many events of one type, in columns.

A job repeats the same operators, so most of an event is the same as in thousands of others. That part is an
`EventTemplate`, built and encoded once. What differs between events is a `Slot` in it, filled from a column.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from cannstream.events.arrays import all_of
from cannstream.events.choice import Choice

VERSION = 1
EVENT_TYPES = (
    "task",
    "hccl_op",
    "fusion_op",
    "run",
    "hccl_run",
    "capture",
    "step",
    "summary",
    "finding",
    "heartbeat",
    "api",
    "chosen_step",
)
DEFAULT_TYPES = tuple(name for name in EVENT_TYPES if name not in ("api", "chosen_step"))

Ints = NDArray[np.int64]
Fields = dict[str, Any]
T = TypeVar("T")
Shared = TypeVar("Shared", "EventTemplate", "SharedValue")

# What an id is made of, after its capture and type. A record never changes, so neither does its key.
# It holds the record's place, the low bits of its stamp, and the task's number among that record's tasks.
KEY = np.dtype([("place", ">u8"), ("check", ">u4"), ("number", ">u2")])
_NO_KEY = np.dtype("V0")


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands in a template for the value of the column with this name."""

    column: str


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class EventTemplate:
    """An event's fields, less the common ones. Slots appear in the order of their table's columns."""

    fields: Fields


@dataclass(slots=True, eq=False, weakref_slot=True)
class SharedValue:
    """A value that many events share, such as a list of tensors."""

    value: Any
    # The encoder's own. A capture can have a million of these, too many for `memoized`.
    encoded: bytes | None = None
    encoding: str = ""


def memoized(function: Callable[[Shared], T]) -> Callable[[Shared], T]:
    """Calls `function` once for each template or shared value, and keeps the result for as long as that lives."""
    # A WeakKeyDictionary would run Python code of its own at each look-up.
    results: dict[ref[Shared], T] = {}
    forget = results.pop

    def result_for(shared: Shared) -> T:
        try:
            return results[ref(shared)]
        except KeyError:
            return results.setdefault(ref(shared, forget), function(shared))

    return result_for


# Numbers, shared values, or the keys of task events, which stand for their ids.
Column = Ints | Choice[SharedValue] | NDArray[np.void]


@dataclass(frozen=True, slots=True)
class Table:
    """Events of one type from one capture. A row's cell means nothing if its template has no slot for it."""

    type: str
    keys: NDArray[np.void]
    templates: Choice[EventTemplate]
    columns: dict[str, Column]
    # Figures and shared values that are not part of any event, for metrics, analyzers and reports.
    measures: dict[str, Ints] = field(default_factory=dict)
    details: dict[str, Choice[Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Any) -> "Table":
        parts = ({name: column[rows] for name, column in part.items()} for part in self._parts)
        return Table(self.type, self.keys[rows], self.templates[rows], *parts)

    def where(self, wanted: NDArray[np.bool_]) -> "Table":
        return self if all_of(wanted) else self[wanted.nonzero()[0]]

    def only(self, names: Container[str]) -> "Table":
        """With these columns, measures and details, and no keys."""
        parts = [{name: part[name] for name in part if name in names} for part in self._parts]
        return Table(self.type, np.empty(len(self.keys), _NO_KEY), self.templates, *parts)

    @staticmethod
    def join(tables: "Sequence[Table]") -> "Table":
        def joined(columns: list[Any]) -> Any:
            return Choice.join(columns) if isinstance(columns[0], Choice) else np.concatenate(columns)

        if len(tables) == 1:
            return tables[0]
        alike = zip(*(table._parts for table in tables), strict=True)
        parts = ({name: joined([part[name] for part in same]) for name in same[0]} for same in alike)
        keys, templates = joined([table.keys for table in tables]), joined([table.templates for table in tables])
        return Table(tables[0].type, keys, templates, *parts)

    @property
    def _parts(self) -> tuple[dict[str, Any], ...]:
        return self.columns, self.measures, self.details

    def numbers(self, name: str) -> Ints:
        column = self.columns[name]
        assert not isinstance(column, Choice)
        return cast(Ints, column)

    def shared(self, name: str) -> Choice[SharedValue]:
        column = self.columns[name]
        assert isinstance(column, Choice)
        return column


def present(**fields: Any) -> Fields:
    """The fields that have a value. Events leave null fields out."""
    return {name: value for name, value in fields.items() if value is not None}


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
