"""Each execution of a collective on its device, from its first task on the main stream to the end of its last.

`hccl_run` events will not do for this: a graph's collectives have none, nor has the last one of a job that died.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cannstream.events.table import Fields
from cannstream.report.tables.rows import Batch, listed

# The thread that made a launch, and when it began.
Launch = tuple[int, int]


@dataclass(slots=True)
class _Execution:
    """Holds the extent of an execution's runs so far, and the group that its first names."""

    begin_ns: int
    end_ns: int
    group: str | None


class Executions:
    """Matches one capture's `hccl_op` and `run` events, in whichever order they come."""

    def __init__(self) -> None:
        self._launches: dict[Launch, tuple[Fields, str, int, int]] = {}
        self._executions: dict[Launch, list[_Execution]] = {}
        # How often each task of a graph has run. Its second run is part of its collective's second execution.
        self._runs = Counter[tuple[Launch, int, int, int]]()

    def add(self, batch: Batch) -> None:
        if batch.type == "run":
            self._add_runs(batch)
        elif batch.type == "hccl_op":
            rows = batch.events
            threads, begins, ends, seqs = (
                rows.numbers(name).values.tolist() for name in ("thread_id", "time_ns", "end_ns", "seq")
            )
            facts = zip(listed(rows.fields), listed(rows.values("id")), ends, seqs, strict=True)
            self._launches.update(zip(zip(threads, begins, strict=True), facts, strict=True))

    def rows(self) -> Iterator[Fields]:
        """In order of launch: the fields of the `hccl_op`, with each execution's. One that never ran has one row."""
        for launch in sorted(self._launches, key=lambda launch: launch[::-1]):
            fields, event_id, end_ns, seq = self._launches[launch]
            own = {"id": event_id, "seq": seq, "launch_ns": launch[1], "launch_duration_ns": end_ns - launch[1]}
            fields = fields | own | {"thread_id": launch[0], "time_ns": launch[1]}
            if launch not in self._executions:
                yield fields
            for number, execution in enumerate(self._executions.get(launch, ()), 1):
                times = {"time_ns": execution.begin_ns, "duration_ns": execution.end_ns - execution.begin_ns}
                yield fields | times | {"execution": number, "group": execution.group or fields.get("group")}

    def _add_runs(self, batch: Batch) -> None:
        if not len(main := np.flatnonzero(batch.tasks.part("hccl").values("master").mapped(bool))):
            return
        runs, tasks = batch.events[main], batch.tasks[main]
        threads, calls = tasks.numbers("thread_id").values, tasks.part("api").numbers("begin_ns").values
        begins, durations, *ids = (
            runs.numbers(name).values.tolist()
            for name in ("time_ns", "duration_ns", "stream_id", "task_id", "context_id")
        )
        launches = zip(threads.tolist(), calls.tolist(), strict=True)
        in_models, groups = tasks.numbers("model_id").known.tolist(), listed(tasks.part("hccl").values("group"))
        for launch, begin_ns, duration_ns, in_model, group, stream, task, context in zip(
            launches, begins, durations, in_models, groups, *ids, strict=True
        ):
            number, executions = 0, self._executions.setdefault(launch, [])
            if in_model:
                number = self._runs[launch, stream, task, context]
                self._runs[launch, stream, task, context] += 1
            if number == len(executions):
                executions.append(_Execution(begin_ns, begin_ns, group))
            execution = executions[number]
            execution.begin_ns = min(execution.begin_ns, begin_ns)
            execution.end_ns = max(execution.end_ns, begin_ns + duration_ns)
