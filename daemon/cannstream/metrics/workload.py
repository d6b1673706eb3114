"""What a job did, counted from its events. Python runs once for each distinct template, and NumPy for the rows."""

import threading
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from cannstream.events.choice import Choice
from cannstream.events.roles import IN_COLUMN, UNKNOWN, is_communication, is_work, operator_type
from cannstream.events.table import EventTemplate, Fields, SharedValue, Table, memoized
from cannstream.events.types import OTHER
from cannstream.metrics import catalog
from cannstream.metrics.catalog import Spec

MAX_LABEL_LENGTH = 128
NS_PER_SECOND = 1e9
_STEP_DECADES = [tenths * 10**power / 1000 for power in range(4) for tenths in (10, 15, 20, 30, 45, 70)]
STEP_BUCKETS = (0.001, 0.002, 0.005, *_STEP_DECADES, 120.0, 300.0)
MAX_DEVICES = 64
# What is counted of the host's tables. Short ones are counted together, since the cost is mostly by the table.
_COUNTED_COLUMNS = {"task": ("launches", "launch_ns", "hccl"), "hccl_op": (), "api": ("time_ns", "end_ns")}
_MAX_WAITING_ROWS = 8192
_MAX_WAITING_TABLES = 16
_STEP_PARTS = {"compute": "compute_ns", "communication": "exposed_communication_ns", "idle": "idle_ns"}

Key = tuple[str, ...]
# What the metrics tell apart in tasks: device, kind, task type, and a kernel's operator type.
TaskClass = tuple[int | str, str, str, str | None]


def label_value(text: str) -> str:
    """The text as a label: short, and valid UTF-8 even if it is a file name that was not."""
    text = text[: MAX_LABEL_LENGTH + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"


class BoundedCounters:
    """One capture's series of some counters that share their labels.

    The first `limit` label sets get series. Later ones count under `other` in every label but `kept`, whose values
    are few and our own.
    """

    def __init__(self, *specs: Spec, limit: int, kept: str = "") -> None:
        self.specs = specs
        self.limit = limit
        self.rows: dict[Key, list[float]] = {}
        self._kept = [name == kept for name in specs[0].labels if name != "capture"]

    def add(self, key: Key, *amounts: float) -> None:
        row = self.rows.get(key) or self._row_for(key)
        for at, amount in enumerate(amounts):
            row[at] += amount

    def _row_for(self, key: Key) -> list[float]:
        key = tuple(map(label_value, key))
        if key not in self.rows and len(self.rows) >= self.limit:
            key = tuple(value if kept else OTHER for value, kept in zip(key, self._kept, strict=True))
        return self.rows.setdefault(key, [0.0] * len(self.specs))


def synchronizes(call: str) -> bool:
    """Whether this ACL call waits for the device to finish earlier work."""
    return "Synchronize" in call or call.endswith("WithDevSync")


@memoized
def _task_class(template: EventTemplate) -> TaskClass:
    fields = template.fields
    op_type = fields["compute"].get("op_type", UNKNOWN) if "compute" in fields else None
    return fields.get("device_id", UNKNOWN), fields["kind"], fields.get("task_type", UNKNOWN), op_type


@memoized
def _transfer_class(transfer: SharedValue) -> tuple[Key, int]:
    hccl = transfer.value or {}
    return tuple(hccl.get(label, UNKNOWN) for label in ("group", "link", "transport")), hccl.get("bytes", 0)


class Histogram:
    """Counts durations by bucket. One thread may observe while others read."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts, self._seconds = bounds, [0] * (len(bounds) + 1), 0.0
        self._lock = threading.Lock()

    def observe(self, seconds: float) -> None:
        with self._lock:
            self._counts[bisect_left(self._bounds, seconds)] += 1
            self._seconds += seconds

    def read(self) -> tuple[list[tuple[str, int]], float]:
        """Each bound with the count up to it, and the total time."""
        with self._lock:
            return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True)), self._seconds


class Workload:
    """The counters under one value of the `capture` label. One thread may observe while others take samples."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks = BoundedCounters(catalog.TASKS, limit=256, kept="kind")
        self._launches = BoundedCounters(catalog.LAUNCHES, catalog.LAUNCH_SECONDS, limit=256)
        self._calls = BoundedCounters(catalog.ACL_CALLS, catalog.ACL_SECONDS, limit=256, kept="sync")
        self._collectives = BoundedCounters(catalog.COLLECTIVES, catalog.COLLECTIVE_BYTES, limit=128)
        self._transfers = BoundedCounters(catalog.TRANSFERS, catalog.TRANSFER_BYTES, limit=128)
        self._runs = BoundedCounters(catalog.DEVICE_SECONDS, limit=256, kept="kind")
        self._devices = BoundedCounters(*catalog.DEVICE_TIMES, limit=MAX_DEVICES)
        self._device_steps = BoundedCounters(catalog.DEVICE_STEPS, limit=MAX_DEVICES)
        self._step_parts = BoundedCounters(catalog.DEVICE_STEP_SECONDS, limit=3 * MAX_DEVICES, kept="kind")
        self._links = BoundedCounters(catalog.LINK_BYTES, catalog.LINK_SECONDS, limit=128)
        self.counters = [group for group in vars(self).values() if isinstance(group, BoundedCounters)]
        self.steps = Histogram(STEP_BUCKETS)
        self._waiting: dict[str, list[Table]] = {event_type: [] for event_type in _COUNTED_COLUMNS}

    def observe(self, table: Table) -> None:
        if not len(table):
            return
        with self._lock:
            if table.type == "run":
                self._count_runs(table)
            elif (waiting := self._waiting.get(table.type)) is not None:
                waiting.append(table.only(_COUNTED_COLUMNS[table.type]))
                if len(waiting) >= _MAX_WAITING_TABLES or sum(map(len, waiting)) >= _MAX_WAITING_ROWS:
                    self._count_waiting(table.type)

    def observe_summary(self, summary: Fields) -> None:
        device, observed_ns = str(summary["device_id"]), summary["end_ns"] - summary["time_ns"]
        busy_ns, exposed_ns = summary["busy_ns"], summary["exposed_communication_ns"]
        idle_ns = max(observed_ns - busy_ns, 0)
        # The first includes waits for peers, and the second includes copies.
        host_wait_ns = min(idle_ns, summary["idle_ns"])
        times = (observed_ns, busy_ns, idle_ns, summary["communication_ns"], exposed_ns, host_wait_ns)
        with self._lock:
            self._devices.add((device,), *(ns / NS_PER_SECOND for ns in times))
            if summary["steps"]:
                self._device_steps.add((device,), summary["steps"])
                for kind, name in _STEP_PARTS.items():
                    self._step_parts.add((device, kind), summary[name] / NS_PER_SECOND)
            columns = (summary.get("links", {}).get(name, ()) for name in ("group", "link", "bytes", "transfer_ns"))
            for group, link, size, ns in zip(*columns, strict=True):
                self._links.add((device, group or OTHER, link or UNKNOWN), size, ns / NS_PER_SECOND)

    def samples(self) -> Iterator[tuple[Spec, Key, float]]:
        with self._lock:
            for event_type in self._waiting:
                self._count_waiting(event_type)
            copied = [(group.specs, key, row.copy()) for group in self.counters for key, row in group.rows.items()]
        for specs, key, row in copied:
            for spec, value in zip(specs, row, strict=True):
                yield spec, key, value

    def _count_waiting(self, event_type: str) -> None:
        tables, self._waiting[event_type] = self._waiting[event_type], []
        if tables:
            count = {"task": self._count_tasks, "hccl_op": self._count_collectives, "api": self._count_calls}
            count[event_type](Table.join(tables))

    def _count_tasks(self, table: Table) -> None:
        classes, measures = table.templates.classified(_task_class), table.measures
        for task_class, tasks, launches, launch_ns in classes.totals(measures["launches"], measures["launch_ns"]):
            device, kind, task_type, op_type = task_class
            self._tasks.add((str(device), kind, task_type), tasks)
            if op_type is not None and (launches or launch_ns):
                self._launches.add((op_type,), launches, launch_ns / NS_PER_SECOND)
        self._count_transfers(table.shared("hccl")[table.templates.mapped(is_communication).nonzero()[0]])

    def _count_runs(self, table: Table) -> None:
        device, rows = str(table.templates.values[0].fields["device_id"]), is_work(table.measures["role"])
        tasks, lengths = table.details["task"][rows], np.maximum(table.numbers("duration_ns")[rows], 0)
        by_name = False
        for task, _, ns in tasks.totals(lengths):
            if (op_type := operator_type(task)) == IN_COLUMN:
                by_name = True
            else:
                self._runs.add((device, task.fields.get("kind", UNKNOWN), op_type), ns / NS_PER_SECOND)
        if by_name:
            named = tasks.mapped(lambda task: operator_type(task) == IN_COLUMN)
            for name, _, ns in table.details["op_name"][rows][named].totals(lengths[named]):
                self._runs.add((device, "compute", name.value), ns / NS_PER_SECOND)

    def _count_transfers(self, steps: Choice[SharedValue]) -> None:
        for (key, size), tasks in steps.classified(_transfer_class).totals():
            if size:
                self._transfers.add(key, tasks, tasks * size)

    def _count_collectives(self, table: Table) -> None:
        for template, collectives in table.templates.totals():
            fields = template.fields
            key = (fields.get("group", UNKNOWN), fields.get("op_type", UNKNOWN))
            self._collectives.add(key, collectives, collectives * fields.get("bytes", 0))

    def _count_calls(self, table: Table) -> None:
        # A damaged span can end before it begins, and a counter may not fall.
        lengths = np.maximum(table.numbers("end_ns") - table.numbers("time_ns"), 0)
        for template, calls, length_ns in table.templates.totals(lengths):
            if template.fields["level"] == "acl":
                call = template.fields.get("name", UNKNOWN)
                self._calls.add((call, "true" if synchronizes(call) else "false"), calls, length_ns / NS_PER_SECOND)
