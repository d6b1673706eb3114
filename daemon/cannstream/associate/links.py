"""Finds the task that a device run belongs to, among tasks that are kept in a compact form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cannstream.associate.paths import NONE
from cannstream.capture.records import Flags, Ints, Rows
from cannstream.events.table import KEY, Choice, EventTemplate, Fields, Slot, Table, memoized, present

NO_CONTEXT = 0xFFFF


def slots(streams: Ints, batches: Ints, tasks: Ints, contexts: Ints | int) -> Ints:
    """One number for what a run and its task have in common. Without its low 16 bits, it names the track record."""
    records = (streams & 0x7FFF) << 32 | (batches & 0xFFFF) << 16 | tasks & 0xFFFF
    keys: Ints = records << 16 | np.minimum(contexts, NO_CONTEXT)
    return keys


@dataclass(frozen=True)
class Tasks:
    """What runs need to know of their tasks."""

    slots: Ints
    devices: Ints
    stamps: Ints
    threads: Ints
    covers_contexts: Ints
    keys: Rows
    templates: Choice[EventTemplate]

    @staticmethod
    def of(table: Table, *, with_batches: bool) -> "Tasks":
        measures, batches = table.measures, table.numbers("batch_id") * with_batches
        own = slots(table.numbers("stream_id"), batches, table.numbers("task_id"), measures["context"])
        facts = (measures["device"], measures["stamp"], table.numbers("thread_id"), measures["covers_contexts"])
        return Tasks(own, *facts, table.keys, table.templates)

    @staticmethod
    def join(parts: list["Tasks"]) -> "Tasks":
        none = np.zeros(0, np.int64)
        columns = (np.concatenate([none, *(part._numbers[at] for part in parts)]) for at in range(5))
        keys = np.concatenate([np.zeros(0, np.uint8), *(part.keys.view(np.uint8) for part in parts)]).view(KEY)
        offsets = np.cumsum([0, *(len(part.templates.values) for part in parts)]).tolist()
        index = np.concatenate([none, *(part.templates.index + at for part, at in zip(parts, offsets, strict=False))])
        own, devices, stamps, threads, covers = columns
        templates = Choice([template for part in parts for template in part.templates.values], index)
        return Tasks(own, devices, stamps, threads, covers, keys, templates)

    def __len__(self) -> int:
        return len(self.slots)

    def take(self, rows: Ints) -> "Tasks":
        own, devices, stamps, threads, covers = (column[rows] for column in self._numbers)
        return Tasks(own, devices, stamps, threads, covers, self.keys.take(rows), self.templates[rows])

    def find(self, wanted: Ints, started: Ints) -> tuple[Ints, Flags]:
        """The row of each run's task or NONE, and whether its track record is here. The tasks are of one device.

        Where a slot was used twice, the task is the last one launched by the time that the run started.
        """
        order, ordered = self._by_slot
        if not len(order):
            return np.full(len(wanted), NONE), np.zeros(len(wanted), bool)
        at = np.searchsorted(ordered, wanted)
        here, after = np.minimum(at, len(order) - 1), np.minimum(at + 1, len(order) - 1)
        found = ordered[here] == wanted
        has_record = (ordered[here] >> 16 == wanted >> 16) | (ordered[at - 1] >> 16 == wanted >> 16)
        rows = np.where(found, order[here], NONE)
        for run in np.flatnonzero(found & (after > here) & (ordered[after] == wanted)).tolist():
            twins = order[at[run] : np.searchsorted(ordered, wanted[run], "right")]
            stamps = self.stamps[twins]
            launched = stamps[stamps <= started[run]]
            rows[run] = twins[np.argmax(stamps == (launched.max() if len(launched) else stamps.min()))]
        return rows, has_record

    @property
    def _numbers(self) -> tuple[Ints, ...]:
        return self.slots, self.devices, self.stamps, self.threads, self.covers_contexts

    @cached_property
    def _by_slot(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.slots, kind="stable")
        return order, self.slots[order]


def operator_names(task: Fields) -> tuple[str | None, str | None]:
    """The name and type of a task's kernel, or the name of the collective that it is part of."""
    compute = task.get("compute", {})
    return compute.get("op_name", task["api"]["name"] if "hccl" in task else None), compute.get("op_type")


@memoized
def is_graph_task(template: EventTemplate) -> bool:
    """Whether it may be recorded once and run many times."""
    task = template.fields
    is_dynamic = task.get("compute", {}).get("dynamic")
    return "model_id" in task and task.get("task_type") != "MODEL_EXECUTE" and not is_dynamic


def run_template(device: int, task: EventTemplate | None, *, has_context: bool) -> EventTemplate:
    if task is None:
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
