"""Reads a field of many events at once, whether they come as the engine's tables or one by one from a source."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from cannstream.capture.counter_columns import Columns
from cannstream.events.choice import Choice
from cannstream.events.encoding import ID_LETTERS
from cannstream.events.table import Column, Fields, Ints, Slot, Table

T = TypeVar("T")
_NO_FIELDS: Fields = {}


class Numbers(NamedTuple):
    """Holds whole numbers, with 0 where one is not known."""

    values: Ints
    known: NDArray[np.bool_]


def each(column: Choice[Any], function: Callable[[Any], T]) -> Choice[T]:
    return column.compact().each(function)


def listed(column: Choice[T]) -> list[T]:
    cells: list[T] = np.fromiter(column.values, object, len(column.values))[column.index].tolist()
    return cells


class Rows:
    """Gives the same columns for the same events, however much of them is in slots."""

    def __init__(self, fields: Choice[Fields], columns: Mapping[str, Column], id_starts: Mapping[str, str]) -> None:
        self.fields, self._columns, self._id_starts = fields.compact(), columns, id_starts

    @staticmethod
    def of_events(events: Sequence[Fields]) -> "Rows":
        return Rows(Choice(list(events), np.arange(len(events))), {}, {})

    @staticmethod
    def of_table(table: Table, capture_id: str) -> "Rows":
        starts = {name: f"{capture_id}-{ID_LETTERS[kind]}" for name, kind in (("id", table.type), ("task", "task"))}
        fields = each(table.templates, lambda template: template.fields | {"id": Slot("id")})
        return Rows(fields, table.columns | {"id": table.keys}, starts)

    @staticmethod
    def of_tasks_of(runs: Table) -> "Rows":
        """Each run's task, which has no fields if it is not known. Of its numbers, only those below can be read."""
        measures = runs.measures
        numbers = {"time_ns": "task_time_ns", "thread_id": "task_thread", "begin_ns": "call_begin_ns"}
        columns: dict[str, Column] = {**runs.details, **{slot: measures[name] for slot, name in numbers.items()}}
        return Rows(each(runs.details["task"], lambda template: template.fields), columns, {})

    def __len__(self) -> int:
        return len(self.fields.index)

    def __getitem__(self, rows: Any) -> "Rows":
        return Rows(self.fields[rows], {name: column[rows] for name, column in self._columns.items()}, self._id_starts)

    def part(self, name: str) -> "Rows":
        """A field that has fields of its own, such as `compute`."""
        return Rows(each(self.values(name), lambda part: part or _NO_FIELDS), self._columns, {})

    def values(self, name: str) -> Choice[Any]:
        """A field that is no number, or None where it is absent."""
        own, slot, in_slot = self._find(name)
        if slot is None:
            return Choice(own, self.fields.index)
        if isinstance(column := self._columns[slot], Choice):
            filled = each(column, lambda shared: shared.value)
        else:
            start, digits = self._id_starts[slot], column.tobytes().hex(" ", column.itemsize).split()
            filled = Choice([start + key for key in digits], np.arange(len(self)))
        return Choice(own + filled.values, np.where(in_slot, len(own) + filled.index, self.fields.index))

    def numbers(self, name: str) -> Numbers:
        own, slot, in_slot = self._find(name)
        # An event from a source can hold a number of any size.
        fits = [type(value) is int and abs(value) < 2**63 for value in own]
        values = np.array([value if fit else 0 for value, fit in zip(own, fits, strict=True)], np.int64)
        values, known = values[self.fields.index], np.array(fits, bool)[self.fields.index]
        if slot is None:
            return Numbers(values, known)
        column = self._columns[slot]
        assert not isinstance(column, Choice)
        return Numbers(np.where(in_slot, column, values), known | in_slot)

    def _find(self, name: str) -> tuple[list[Any], str | None, NDArray[np.bool_]]:
        """Each template's own value, the column that fills in for some, and the rows where it does."""
        own: list[Any] = [fields.get(name) for fields in self.fields.values]
        is_slot = [type(value) is Slot for value in own]
        if True not in is_slot:
            return own, None, np.zeros(0, bool)
        slot, in_slot = own[is_slot.index(True)].column, np.array(is_slot)[self.fields.index]
        return [None if is_open else value for value, is_open in zip(own, is_slot, strict=True)], slot, in_slot


class Batch(NamedTuple):
    """Holds some events of one type from one capture."""

    type: str
    events: Rows
    # For runs: the task of each. For other events: the events themselves.
    tasks: Rows
    # For runs, which are of one device: the rows that have counters, and msprof's columns for those.
    counters: tuple[Ints, Columns] = (np.zeros(0, np.int64), {})
