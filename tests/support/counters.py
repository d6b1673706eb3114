"""Captures with AI Core counters."""

import struct

import msgspec
import numpy as np

from cannstream import RunEvent
from cannstream.associate.counter_rows import counter_columns_of_events, counter_columns_of_table
from cannstream.demo import records as r
from cannstream.demo.records import Core, TaskType
from cannstream.demo.writer import CaptureWriter, Origin
from support.engine import Live

T = Origin().stamp + 10**6
PIPES = "0x8,0xa,0x9,0xb,0xc,0xd,0x54,0x55"


def sample(metric_set="PipeUtilization", events=PIPES, vector_events=None):
    return {
        "ai_core_metrics": metric_set,
        "ai_core_profiling_events": events,
        "aiv_profiling_events": vector_events or events,
    }


def launch(capture, at, task, core, blocks=24, ratio=0):
    name = f"{core.name}{task}"
    capture.add(r.task_track(at + 1, TaskType.KERNEL_AICORE, task), r.span(r.LAUNCH, at, at + 2, name))
    capture.add(r.node_basic_info(at + 2, name, core.name, core, blocks=blocks, ratio=ratio))
    if core in (Core.MIX_AIC, Core.MIX_AIV):
        capture.add(r.context_id_info(at + 2, name, [0]))


def counted_run(begin, task, core, counts, *blocks, length=100_000):
    """The log's records, and then those of the counters."""
    context, end = 0 if core in (Core.MIX_AIC, Core.MIX_AIV) else None, begin + length
    of_blocks = [r.kernel_counters(end - 9, task, core, each, of_block=True) for each in blocks]
    return [r.run(begin, end, task, context=context), *of_blocks, r.kernel_counters(end - 5, task, core, counts)]


def clock_rates(*changes):
    """Each change is a stamp and a rate in MHz."""
    body = b"".join(struct.pack("<QI4x", *change) for change in changes)
    return struct.pack("<I4x", len(changes)) + body.ljust(55 * 16, b"\0")


def write_counted_job(path, rng, rounds=10):
    """Four tasks that run again and again, as a graph's do, while the clock changes. Returns the number of runs."""
    cores = [Core.AI_CORE, Core.AI_VECTOR_CORE, Core.MIX_AIC, Core.MIX_AIV]

    def counts():
        cycles = rng.randrange(1000, 10**6) if rng.random() < 0.95 else 10**13
        return [cycles, *(rng.randrange(1000) for _ in range(8))]

    with CaptureWriter(path) as capture:
        device = capture.device(burst_bytes=1, slice_bytes=rng.choice([3000, 1 << 20]), counters=sample())
        for task, core in enumerate(cores):
            launch(capture, T + 10 * task, task, core, ratio=2 * (task > 1))
        for number in range(4 * rounds):
            begin, task = T + (number + 1) * 200_000, number % 4
            device.add(*counted_run(begin, task, cores[task], counts(), *(counts() for _ in range(3 * (task > 1)))))
            if rng.random() < 0.15:
                changes = ((begin - before, rng.choice([800, 1800])) for before in (150_000, 0))
                device.data.add("lpmFreqConv.data.0", clock_rates(*changes))
    return 4 * rounds


class _KeepingTables(Live):
    def observe(self, table):
        self.run_tables += [table] * (table.type == "run")


def _rows(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*map(np.ndarray.tolist, columns.values()), strict=True)]


def counter_cells(path):
    """The runs, and msprof's counter cells for each that has some. Tables and events must give the same."""
    with _KeepingTables(path, types=("run",)) as live:
        live.run_tables = []
        live.end()
    rows, columns = counter_columns_of_events(msgspec.convert(live.events, list[RunEvent]))
    assert _rows(columns) == [row for table in live.run_tables for row in _rows(counter_columns_of_table(table)[1])]
    return live.events, dict(zip(rows.tolist(), _rows(columns), strict=True))
