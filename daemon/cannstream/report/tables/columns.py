"""The columns of the four tables. docs/report.md lists them.

- Tensors have `;` between them, as in `8,4096;4096`.
- `api_elapsed_ns` is how long the host's call had taken when it submitted the task.
- `queued_ns` is null in a graph, whose tasks were submitted once for all runs.
- A collective's `execution` counts from 1. A launch with no known run has one row, with the launch's time and no
  `execution` or `duration_ns`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cannstream.associate.links import is_graph_task
from cannstream.events.choice import Choice
from cannstream.events.roles import operator_of
from cannstream.events.table import EventTemplate, Fields, present
from cannstream.report.tables.input import Capture
from cannstream.report.tables.rows import Batch, Numbers, Rows, each

Floats = NDArray[np.float64]
_UNITS = {"%": "percent", "GB/s": "gb_per_s"}


class Cells(NamedTuple):
    """Holds one column of a batch. Text and flags are a `Choice`, and a float that is not known is NaN."""

    kind: type
    cells: Choice[Any] | Numbers | Floats


Columns = Iterator[tuple[str, Cells]]


def shapes(tensors: Sequence[Fields] | None) -> str | None:
    return ";".join(",".join(map(str, tensor["shape"])) for tensor in tensors) if tensors else None


def dtypes(tensors: Sequence[Fields] | None) -> str | None:
    return ";".join(tensor["dtype"] or "" for tensor in tensors) if tensors else None


def formats(tensors: Sequence[Fields] | None) -> str | None:
    return ";".join(tensor["format"] or "" for tensor in tensors) if tensors else None


def _fields(rows: Rows, kind: type, *names: str, prefix: str = "") -> Columns:
    for name in names:
        yield prefix + name, Cells(kind, rows.numbers(name) if kind is int else rows.values(name))


def _difference(later: Numbers, earlier: Numbers, applies: NDArray[np.bool_] | bool = True) -> Cells:
    known = later.known & earlier.known & applies
    return Cells(int, Numbers((later.values - earlier.values) * known, known))


def _kernel(tasks: Rows) -> Columns:
    compute = tasks.part("compute")
    yield from _fields(compute, str, "core_type")
    yield from _fields(compute, int, "block_num", "mix_block_num")
    for side in ("input", "output"):
        tensors = compute.values(f"{side}s").compact()
        for describe in (shapes, dtypes, formats):
            yield f"{side}_{describe.__name__}", Cells(str, each(tensors, describe))


def _transfer(tasks: Rows) -> Columns:
    hccl = tasks.part("hccl")
    yield from _fields(hccl, str, "name", "group", "link", "transport", prefix="hccl_")
    yield from _fields(hccl, int, "local_rank", "remote_rank", "bytes", prefix="hccl_")
    yield from _fields(hccl, bool, "master", prefix="hccl_")


def _tasks(batch: Batch) -> Columns:
    tasks = batch.events
    yield from _fields(tasks, int, "time_ns", "thread_id", "device_id", "stream_id", "batch_id", "task_id")
    yield from _fields(tasks, int, "context_id", "model_id", "request_id")
    yield from _fields(tasks, str, "kind", "task_type", "kernel_name")
    api, compute, memcpy = map(tasks.part, ("api", "compute", "memcpy"))
    yield from _fields(api, str, "level", "name", prefix="api_")
    yield "api_elapsed_ns", _difference(tasks.numbers("time_ns"), api.numbers("begin_ns"))
    yield "api_duration_ns", _difference(api.numbers("end_ns"), api.numbers("begin_ns"))
    yield from _fields(compute, str, "op_name", "op_type")
    yield from _fields(compute, bool, "dynamic", "hf32")
    yield from _kernel(tasks)
    yield from _transfer(tasks)
    yield from _fields(memcpy, int, "bytes", prefix="memcpy_")
    yield from _fields(memcpy, str, "direction", prefix="memcpy_")


def _was_launched_once(task: Fields) -> bool:
    return not is_graph_task(EventTemplate(present(**task)))


def _runs(batch: Batch) -> Columns:
    runs, tasks = batch.events, batch.tasks
    yield from _fields(runs, str, "task")
    yield from _fields(runs, int, "time_ns", "duration_ns")
    is_eager = tasks.fields.mapped(_was_launched_once)
    yield "queued_ns", _difference(runs.numbers("time_ns"), tasks.numbers("time_ns"), is_eager)
    yield from _fields(runs, int, "device_id", "stream_id", "task_id", "context_id")
    yield from _fields(tasks, int, "model_id")
    yield from _fields(runs, str, "kind", "task_type", "op_name", "op_type", "bound")
    yield from _kernel(tasks)
    yield from _transfer(tasks)
    yield from _fields(runs.part("counters"), str, "metric_set")
    yield from _counters(batch)


def _counters(batch: Batch) -> Columns:
    """msprof's columns, with names that need no quotes in SQL, and without the figures that are impossible."""
    rows, columns = batch.counters
    is_possible = ~batch.events.part("counters").values("rejected").mapped(bool)[rows]
    for heading, figures in columns.items():
        cells = np.full(len(batch.events), np.nan)
        cells[rows[is_possible]] = figures[is_possible]
        name, _, unit = heading.removesuffix(")").partition("(")
        yield (f"{name}_{_UNITS.get(unit, unit)}" if unit else name).lower(), Cells(float, cells)


def _collectives(batch: Batch) -> Columns:
    rows = batch.events
    yield from _fields(rows, int, "execution", "time_ns", "duration_ns", "launch_ns", "launch_duration_ns")
    yield from _fields(rows, int, "thread_id", "device_id", "model_id")
    yield "operator", Cells(str, each(rows.values("name"), lambda name: operator_of(name or "")))
    yield from _fields(rows, str, "name", "op_type", "group")
    yield "group_rank", Cells(int, rows.numbers("rank"))
    yield "group_size", Cells(int, rows.numbers("rank_size"))
    yield from _fields(rows, int, "seq", "count", "bytes")
    yield from _fields(rows, str, "data_type", "algorithm")


def _steps(batch: Batch) -> Columns:
    yield from _fields(batch.events, int, "index", "time_ns", "end_ns", "duration_ns", "launches")
    yield from _fields(batch.events, str, "source")


# By the type of event that a table's rows are.
TABLES: dict[str, tuple[str, Callable[[Batch], Columns]]] = {
    "task": ("tasks", _tasks),
    "run": ("runs", _runs),
    "hccl_op": ("collectives", _collectives),
    "step": ("steps", _steps),
}


def columns_of(capture: Capture, batch: Batch) -> dict[str, Cells]:
    facts = {"capture": capture.name, "capture_id": capture.id, "rank": capture.rank}
    common = Rows(Choice([facts], np.zeros(len(batch.events), np.int64)), {}, {})
    columns = dict(_fields(batch.events, str, "id"))
    columns.update(_fields(common, str, "capture", "capture_id"))
    columns.update(_fields(common, int, "rank"))
    return columns | dict(TABLES[batch.type][1](batch))
