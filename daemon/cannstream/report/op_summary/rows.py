"""The rows of msprof's two operator tables, for one capture."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cannstream.capture.records import NO_ID
from cannstream.events.choice import Choice, paired
from cannstream.events.table import Fields, Ints
from cannstream.report.op_summary.clock import PYTHON_EXPORTED_PLATFORMS, read_clocks
from cannstream.report.op_summary.counters import NA, CounterCells
from cannstream.report.tables.collectives import Executions
from cannstream.report.tables.columns import dtypes, formats
from cannstream.report.tables.input import BATCH_ROWS, Capture
from cannstream.report.tables.rows import Batch, each

_FIRST_COLUMNS = (
    "Device_id,Model ID,Task ID,Stream ID,Op Name,OP Type,OP State,Task Type,"
    "Task Start Time(us),Task Duration(us),Task Wait Time(us)"
)
_KERNEL_COLUMNS = (
    "Block Num,Mix Block Num,HF32 Eligible,Input Shapes,Input Data Types,Input Formats,"
    "Output Shapes,Output Data Types,Output Formats"
)
_STATISTIC_COLUMNS = "Device_id,OP Type,Core Type,Count,Total Time(us),Min Time(us),Avg Time(us),Max Time(us),Ratio(%)"
_NO_TENSORS = f"{NA},{NA},{NA}"
# Core types that are no operators of their own, and those that are parts of a collective.
_UNLISTED, _IN_COLLECTIVE = ("WRITE_BACK", "INVALID"), ("COMMUNICATION", "HCCL_AI_CPU")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NEEDS_QUOTES = re.compile('[",\r\n]')
_ABSENT = -1
# Rows are held until all are known, so text is held once and each row has its number.
_ROW = np.dtype(
    [(name, np.int64) for name in ("start", "duration", "task", "context")]
    + [(name, np.int32) for name in ("device", "stream", "kernel", "inputs", "outputs", "counters")]
)


class _Kernel(NamedTuple):
    """Holds the cells that all runs of one kernel, or one execution of a collective, have in common."""

    model: int
    name: str
    op_type: str
    state: str
    core_type: str
    # Block Num, Mix Block Num and HF32 Eligible.
    blocks: str

    @property
    def is_listed(self) -> bool:
        on_vector_cores = self.core_type == "COMMUNICATION" and self.name.endswith("AivKernel")
        return on_vector_cores or self.core_type not in (*_UNLISTED, *_IN_COLLECTIVE)


def _named(pair: tuple[_Kernel | None, str]) -> _Kernel | None:
    """A template may have only a slot for the name."""
    kernel, name = pair
    return kernel and kernel._replace(name=name)


class OpSummary:
    """Takes a capture's batches, and after `finish` gives the text of both tables."""

    def __init__(self, capture: Capture, counters: CounterCells) -> None:
        self._capture, self._executions = capture, Executions()
        self._clocks = read_clocks(capture.location) if capture.location else {}
        self._kernels: dict[_Kernel, int] = {}
        self._tensors = {_NO_TENSORS: 0}
        self._pieces: list[NDArray[np.void]] = []
        self._rows = np.zeros(0, _ROW)
        self._has_kernels = False
        self._counters = counters
        # The count, total, shortest and longest of the runs, by device, operator type and core type.
        self._statistics: dict[tuple[int, str, str], tuple[int, int, int, int]] = {}

    def add(self, batch: Batch) -> None:
        self._executions.add(batch)
        if batch.type != "run":
            return
        names = batch.tasks.part("compute").values("op_name")
        kernels = each(paired(each(batch.tasks.fields, self._kernel), names), _named)
        if not len(described := np.flatnonzero(kernels.mapped(bool))):
            return
        self._has_kernels = True
        runs, tasks = batch.events[described], batch.tasks[described]
        kernels, compute = kernels[described].compact(), tasks.part("compute")
        rows = np.zeros(len(runs), _ROW)
        for name, field in (("device", "device_id"), ("stream", "stream_id"), ("task", "task_id")):
            rows[name] = runs.numbers(field).values
        contexts = runs.numbers("context_id")
        rows["context"] = np.where(contexts.known, contexts.values, _ABSENT)
        rows["start"], rows["duration"] = runs.numbers("time_ns").values, runs.numbers("duration_ns").values
        rows["kernel"] = kernels.mapped(self._number, int)
        in_node = tasks.part("api").values("level").mapped(lambda level: level == "node")
        for side, is_node in product(("inputs", "outputs"), (True, False)):
            own = in_node == is_node
            rows[side][own] = compute.values(side)[own].mapped(partial(self._tensors_number, in_node=is_node), int)
        rows["counters"] = self._counters.add(batch)[described]
        collected_ns = self._set_times(rows)
        is_counted = rows["start"] > collected_ns
        self._count(rows[is_counted], kernels[is_counted])
        is_listed = kernels.mapped(lambda kernel: bool(kernel and kernel.is_listed))
        is_listed &= rows["start"] + rows["duration"] >= collected_ns
        self._pieces.append(rows[is_listed])

    def finish(self) -> bool:
        """Returns whether there are any rows."""
        self._rows = np.concatenate([*self._pieces, self._collectives()])
        self._pieces = []
        return len(self._rows) > 0

    def lines(self) -> Iterator[str]:
        """The text of `op_summary.csv`, in pieces."""
        headings = [_FIRST_COLUMNS, *[_KERNEL_COLUMNS] * self._has_kernels, "Context ID", *self._counters.headings]
        yield ",".join(headings) + "\n"
        order, waits = self._order_and_waits()
        kernels, tensors = list(self._kernels), list(self._tensors)
        names = [",".join(map(_text, (each.name, each.op_type, each.state, each.core_type))) for each in kernels]
        for at in range(0, len(order), BATCH_ROWS):
            rows, lines = self._rows[order[at : at + BATCH_ROWS]], []
            figures = zip(waits[at : at + BATCH_ROWS].tolist(), self._counters.cells(rows["counters"]), strict=True)
            for row, (wait, counters) in zip(rows.tolist(), figures, strict=True):
                start, duration, task, context, device, stream, number, inputs, outputs, _ = row
                kernel, ids = kernels[number], f"{NA},{NA}" if task == _ABSENT else f"{task},{stream}"
                # With no kernels, msprof puts a collective's Block Num under this heading.
                rest = "0"
                if self._has_kernels:
                    rest = f"{kernel.blocks},{tensors[inputs]},{tensors[outputs]},{NA if context < 0 else context}"
                # The tab is msprof's. It keeps a spreadsheet from cutting the time to 15 digits.
                times = f"{start // 1000}.{start % 1000:03}\t,{duration / 1000:.3f},{wait:.3f}"
                lines.append(f"{device},{kernel.model},{ids},{names[number]},{times},{rest}{counters}\n")
            yield "".join(lines)

    def statistic_lines(self) -> Iterator[str]:
        """The text of `op_statistic.csv`, or nothing where msprof writes none."""
        totals = Counter[int]()
        for (device, _, _), (_, total_ns, _, _) in self._statistics.items():
            totals[device] += total_ns
        listed = sorted(key for key in self._statistics if key[1] != NA and key[2] not in _UNLISTED)
        if not listed or self._capture.level == 0:
            return
        by_device = self._capture.platform in PYTHON_EXPORTED_PLATFORMS
        yield _STATISTIC_COLUMNS + "\n"
        for key in sorted(listed, key=lambda key: (key[0] * by_device, -self._statistics[key][1])):
            (device, op_type, core_type), (count, total_ns, shortest_ns, longest_ns) = key, self._statistics[key]
            times = (ns / 1000 for ns in (total_ns, shortest_ns, total_ns / count, longest_ns))
            figures = ",".join(f"{figure:.3f}" for figure in (*times, 100 * total_ns / (totals[device] or 1)))
            yield f"{device},{_text(op_type)},{_text(core_type)},{count},{figures}\n"

    def _kernel(self, task: Fields) -> _Kernel | None:
        """None unless msprof has a description of it, which takes a name, and above level 0 a type."""
        compute, level = task.get("compute") or {}, self._capture.level
        name, op_type, dynamic, hf32 = map(compute.get, ("op_name", "op_type", "dynamic", "hf32"))
        if name is None or (level and op_type is None):
            return None
        # Of a kernel that only its track record describes, msprof knows no model.
        model = None if op_type is not None and dynamic is None else task.get("model_id")
        op_type, core_type = (None, None) if level == 0 else (op_type, compute.get("core_type"))
        state = NA if dynamic is None else "dynamic" if dynamic else "static"
        flag = NA if hf32 is None else "YES" if hf32 else "NO"
        blocks = f"{compute.get('block_num') or 0},{compute.get('mix_block_num') or 0},{flag}"
        return _Kernel(NO_ID if model is None else model, name, _or_na(op_type), state, _or_na(core_type), blocks)

    def _number(self, kernel: Any) -> int:
        return self._kernels.setdefault(kernel, len(self._kernels))

    def _tensors_number(self, tensors: Sequence[Fields] | None, *, in_node: bool) -> int:
        if not tensors:
            return 0
        # msprof reads a dimension as unsigned, and its quotes are part of the cell.
        shapes = ";".join(",".join(str(length & NO_ID) for length in tensor["shape"]) for tensor in tensors)
        # Where an ACL graph describes the kernel, a lone scalar has no shape.
        shapes = f'"{shapes}"' if shapes or in_node else NA
        cells = ",".join(map(_text, (shapes, dtypes(tensors) or "", formats(tensors) or "")))
        return self._tensors.setdefault(cells, len(self._tensors))

    def _set_times(self, rows: NDArray[np.void]) -> Ints:
        """Rounds their times as msprof does. Returns when each one's device started collecting, where that is known."""
        collected_ns = np.full(len(rows), np.iinfo(np.int64).min)
        for device, clock in self._clocks.items():
            own = rows["device"] == device
            starts, ends = rows["start"][own], rows["start"][own] + rows["duration"][own]
            starts, ends = (clock.printed(times, self._capture.platform) for times in (starts, ends))
            rows["start"][own], rows["duration"][own], collected_ns[own] = starts, ends - starts, clock.start_ns
        return collected_ns

    def _count(self, rows: NDArray[np.void], kernels: Choice[Any]) -> None:
        classes = kernels.classified(lambda kernel: (kernel.op_type, kernel.core_type))
        keys = rows["device"].astype(np.int64) << 32 | classes.index
        order = np.argsort(keys, kind="stable")
        distinct, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
        figures = (way.reduceat(rows["duration"][order], firsts).tolist() for way in (np.add, np.minimum, np.maximum))
        for number, count, total, shortest, longest in zip(distinct.tolist(), counts.tolist(), *figures, strict=True):
            key = (number >> 32, *classes.values[number & NO_ID])
            if key[2] not in _IN_COLLECTIVE:
                was = self._statistics.get(key, (0, 0, shortest, longest))
                self._statistics[key] = (was[0] + count, was[1] + total, min(was[2], shortest), max(was[3], longest))

    def _collectives(self) -> NDArray[np.void]:
        """One row for each execution, named by its group, its launch's place in that, and its own number."""
        launches, cells, last_id = Counter[tuple[int, str, bool]](), [], None
        for fields in self._executions.rows():
            if "execution" not in fields:
                continue
            device = (fields.get("device_id") or 0) % 2**31
            name, group = fields.get("name") or NA, _group_id(fields["group"])
            series, clock = (device, group, "AicpuKernel" in name), self._clocks.get(device)
            if clock is None or fields["time_ns"] >= clock.start_ns:
                launches[series] += fields["id"] != last_id
                last_id = fields["id"]
                name = f"{name}_{group[-3:]}_{launches[series] - 1}_{fields['execution']}"
                model = NO_ID if fields.get("model_id") is None else fields["model_id"]
                kernel = _Kernel(model, name, _or_na(fields.get("op_type")), NA, "COMMUNICATION", f"0,{NA},{NA}")
                times = (fields["time_ns"], fields["duration_ns"])
                cells.append((*times, _ABSENT, _ABSENT, device, 0, self._number(kernel), 0, 0, _ABSENT))
        rows = np.array(cells, _ROW)
        self._set_times(rows)
        return rows

    def _order_and_waits(self) -> tuple[Ints, NDArray[np.float64]]:
        """A row's wait is from the end of the row above it, on whichever stream."""
        devices, starts, durations = (self._rows[name] for name in ("device", "start", "duration"))
        if self._capture.platform in PYTHON_EXPORTED_PLATFORMS:
            order = np.lexsort((starts, devices))
            waits = (np.diff(starts[order]) - durations[order][:-1]) / 1000 * (np.diff(devices[order]) == 0)
        else:
            # This exporter sorts devices as text, and works from the floats that it reads back from its own cells.
            numbers, index = np.unique(devices, return_inverse=True)
            order = np.lexsort((starts, np.argsort(np.argsort(numbers.astype(str)))[index]))
            whole_us, ns = np.divmod(starts[order], 1000)
            waits = np.diff(whole_us + ns / 1000) - durations[order][:-1] / 1000
        return order, np.append(0, np.where(waits > 0, waits, 0))


def _group_id(group: str | None) -> str:
    """The digits under which the profiler files a group's name. A name that never arrived is its digits already."""
    if group is None or group.isdecimal():
        return _or_na(group)
    high = low = 0
    for byte in group.encode():
        high, low = (29 * high + byte) & NO_ID, (131 * low + byte) & NO_ID
    return str(high << 32 | low)


def _or_na(text: str | None) -> str:
    return NA if text is None else text


def _text(text: str) -> str:
    """A cell that a spreadsheet shows as text, whatever it starts with."""
    text = "'" + text if text.startswith(_FORMULA_STARTS) else text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
