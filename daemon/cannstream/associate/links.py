"""Finds the task that a device run belongs to, among tasks that are kept in a compact form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cannstream.associate.details import NOTHING
from cannstream.associate.paths import NONE, padded
from cannstream.capture.records import Flags, Ints, Rows
from cannstream.events.arrays import all_of
from cannstream.events.choice import Choice, Vocabulary, paired
from cannstream.events.table import KEY, EventTemplate, Fields, Slot, Table, memoized, present

NO_CONTEXT = 0xFFFF
_NARROW = {"device": np.uint16, "covers_contexts": np.uint8, "thread_id": np.uint32}
_SHARED = ("op_name", "inputs", "outputs", "hccl")


def slots(streams: Ints, batches: Ints, tasks: Ints, contexts: Ints | int) -> Ints:
    """One number for what a run and its task have in common. Without its low 16 bits, it names the track record."""
    records = (streams & 0x7FFF) << 32 | (batches & 0xFFFF) << 16 | tasks & 0xFFFF
    keys: Ints = records << 16 | np.minimum(contexts, NO_CONTEXT)
    return keys


@dataclass(frozen=True)
class Tasks:
    """What runs need to know of their tasks."""

    keys: Rows
    numbers: dict[str, Ints]
    # Each task's template under `task`, and its `op_name`, `inputs`, `outputs` and `hccl`.
    details: dict[str, Choice[Any]]

    @staticmethod
    def of(table: Table, *, with_batches: bool) -> "Tasks":
        measures, batches = table.measures, table.numbers("batch_id") * with_batches
        numbers = {name: measures[name] for name in ("device", "stamp", "covers_contexts")}
        numbers["slot"] = slots(table.numbers("stream_id"), batches, table.numbers("task_id"), measures["context"])
        numbers |= {name: table.numbers(name) for name in ("thread_id", "begin_ns")}
        # Many are kept. `join` widens these again.
        numbers |= {name: numbers[name].astype(kind) for name, kind in _NARROW.items()}
        return Tasks(table.keys, numbers, {"task": table.templates} | {name: table.shared(name) for name in _SHARED})

    @staticmethod
    def join(parts: list["Tasks"]) -> "Tasks":
        """The last row is the one at NONE, which stands for no task."""
        details = {name: _joined([part.details[name] for part in parts], blank) for name, blank in _BLANKS.items()}
        parts = [*parts, _NO_TASK]
        keys = np.concatenate([part.keys.view(np.uint8) for part in parts]).view(KEY)
        numbers = {name: np.concatenate([part.numbers[name] for part in parts]) for name in _NO_TASK.numbers}
        return Tasks(keys, numbers, details)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def stamps(self) -> Ints:
        return self.numbers["stamp"]

    def take(self, rows: Ints) -> "Tasks":
        """It keeps no other task's values alive, but for those in a vocabulary."""
        numbers = {name: column[rows] for name, column in self.numbers.items()}
        details = {
            name: column[rows] if isinstance(column.values, Vocabulary) else column[rows].compact()
            for name, column in self.details.items()
        }
        return Tasks(self.keys.take(rows), numbers, details)

    def compact(self) -> "Tasks":
        """To be kept for long, and so with no vocabulary."""
        return Tasks(self.keys, self.numbers, {name: column.compact() for name, column in self.details.items()})

    @cached_property
    def shape_count(self) -> int:
        return len(self.details["inputs"].used())

    def find(self, wanted: Ints, started: Ints) -> tuple[Ints, Flags]:
        """The row of each run's task or NONE, and whether its track record is here. These are one device's, joined.

        Where a slot was used twice, the task is the last one launched by the time that the run started.
        """
        order, ordered = self._by_slot
        if not len(order):
            return np.full(len(wanted), NONE), np.zeros(len(wanted), bool)
        at = ordered.searchsorted(wanted)
        here = ordered.take(at, mode="clip")
        has_record = found = here == wanted
        rows = order.take(at, mode="clip")
        if not all_of(found):
            has_record = (here >> 16 == wanted >> 16) | (ordered[at - 1] >> 16 == wanted >> 16)
            rows[~found] = NONE
        has_twin = found & (at + 1 < len(order)) & (ordered.take(at + 1, mode="clip") == wanted)
        for run in has_twin.nonzero()[0].tolist():
            twins = order[at[run] : np.searchsorted(ordered, wanted[run], "right")]
            stamps = self.stamps[twins]
            launched = stamps[stamps <= started[run]]
            rows[run] = twins[np.argmax(stamps == (launched.max() if len(launched) else stamps.min()))]
        return rows, has_record

    @cached_property
    def _by_slot(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.numbers["slot"][:-1], kind="stable")
        return order, self.numbers["slot"][order]


NO_TASK = EventTemplate({})
_ZERO = np.zeros(1, np.int64)
_NO_TASK = Tasks(
    np.zeros(1, KEY),
    dict.fromkeys(("device", "stamp", "covers_contexts", "slot", "thread_id", "begin_ns"), _ZERO),
    {},
)
_BLANKS: dict[str, object] = {"task": NO_TASK} | dict.fromkeys(_SHARED, NOTHING)


def _joined(parts: list[Choice[Any]], blank: object) -> Choice[Any]:
    column = (Choice.join(parts) if parts else Choice([], _ZERO[:0])).with_first(blank)
    return Choice(column.values, padded(column.index))


def operator_names(task: Fields) -> tuple[str | Slot | None, str | None]:
    """The name and type of a task's kernel, or the name of the collective that it is part of."""
    compute = task.get("compute", {})
    return compute.get("op_name", task["api"]["name"] if "hccl" in task else None), compute.get("op_type")


@memoized
def is_graph_task(template: EventTemplate) -> bool:
    """Whether it may be recorded once and run many times."""
    task = template.fields
    is_dynamic = task.get("compute", {}).get("dynamic")
    return "model_id" in task and task.get("task_type") != "MODEL_EXECUTE" and not is_dynamic


def run_templates(device: int, tasks: Choice[EventTemplate], has_context: Flags) -> Choice[EventTemplate]:
    pairs = paired(tasks, Choice([False, True], has_context.view(np.uint8)))
    return Choice([_of_task(device, task, has_context=has) for task, has in pairs.values], pairs.index)


def _of_task(device: int, task: EventTemplate, *, has_context: bool) -> EventTemplate:
    if task is NO_TASK:
        return _run_template({"device_id": device}, has_task=False, has_context=has_context)
    return (_context_run_of if has_context else _run_of)(task)


def _run_template(task: Fields, *, has_task: bool = True, has_context: bool) -> EventTemplate:
    op_name, op_type = operator_names(task)
    fields = present(
        time_ns=Slot("time_ns"),
        duration_ns=Slot("duration_ns"),
        device_id=task["device_id"],
        stream_id=Slot("stream_id"),
        task_id=Slot("task_id"),
        context_id=Slot("context_id") if has_context else None,
        task=Slot("task") if has_task else None,
        kind=task.get("kind"),
        task_type=task.get("task_type"),
        op_name=op_name,
        op_type=op_type,
    )
    return EventTemplate(fields)


_RunOf = Callable[[EventTemplate], EventTemplate]
_run_of: _RunOf = memoized(lambda task: _run_template(task.fields, has_context=False))
_context_run_of: _RunOf = memoized(lambda task: _run_template(task.fields, has_context=True))
