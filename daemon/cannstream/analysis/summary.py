"""Cuts a device's time into ranges of about a second, and emits a `summary` of each.

Steps are found on the host, which runs ahead of the device. On the device, a step begins with the first kernel or graph
execution that was launched in it. So runs wait until it is known which step launched them.
"""

import zlib
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec import Struct, field

from cannstream.analysis.analyzer import Analyzer, AnalyzerOutput, CaptureFacts
from cannstream.analysis.device_time import DeviceTime, MainStreams
from cannstream.analysis.steps import Steps
from cannstream.analysis.totals import Totals
from cannstream.events.roles import Role
from cannstream.events.table import EventTemplate, Ints, Table, present

SECOND_NS = 10**9
# Whole steps are added until they come to this, so that they come to a second on average.
ENOUGH_NS = 750_000_000
# The time of a longer step is summarized by the second.
MAX_STEP_NS = 60 * SECOND_NS
MAX_STEPS_AHEAD = 4096
# A range is cut before a kernel, since few runs are under way then. After this long without one, any run will do.
_PATIENCE_NS = 10 * SECOND_NS
# These are the profiler's own tasks, which can run long before and after the job's. msprof leaves them out too.
_PROFILER_TYPES = ("PROFILING_ENABLE", "PROFILING_DISABLE")


class _HostStep(NamedTuple):
    """A step, by the host's clock."""

    begin_ns: int
    end_ns: int
    number: int


class _SummariesState(Struct):
    """What `Summaries` saves."""

    steps: bytes = b""
    host_ns: int = 0
    host_has_ended: bool = False
    # The steps that no run has passed yet, in order, and the latest launch among the runs.
    ahead: list[_HostStep] = []
    launch_ns: int = 0
    # The range under way: its begin, the end of its latest run, its steps that are over, and the one that is not.
    begin_ns: int | None = None
    end_ns: int = 0
    durations_ns: list[int] = []
    first_step: int = 0
    step: _HostStep | None = None
    # Runs come in order of their ends, so the first range reaches back by this much, to the first run that began.
    lead_ns: int | None = 0
    streams: MainStreams = field(default_factory=MainStreams)
    time: DeviceTime = field(default_factory=DeviceTime)
    totals: Totals = field(default_factory=Totals)
    # Whether the log begins with what was launched before profiling began, which has no kernels and so looks idle.
    begins_unknown: bool = False


class Summaries(Analyzer):
    """Emits summaries that follow each other with no gap, so that they add up to the device's whole time."""

    needs: ClassVar = {
        **Steps.needs,
        "run": (
            *("time_ns", "duration_ns", "stream_id", "task_id", "place", "role", "of_graph"),
            *("task_time_ns", "call_begin_ns", "task", "op_name", "inputs", "hccl"),
        ),
    }
    emits = feed = "summary"
    _state: _SummariesState
    _state_type = _SummariesState
    # The state is mostly small numbers, in which a search for repeats takes long and finds only their zeros.
    _zlib_strategy = zlib.Z_RLE

    def __init__(self, facts: CaptureFacts, saved: bytes | None) -> None:
        super().__init__(facts, saved)
        self._steps = Steps(CaptureFacts(), self._state.steps)

    def state(self) -> bytes:
        self._state.steps = self._steps.state()
        return super().state()

    def host_events(self, tables: Mapping[str, Table]) -> list[AnalyzerOutput]:
        if tasks := tables.get("task"):
            self._state.host_ns, self._state.host_has_ended = int(tasks.numbers("time_ns")[-1]), False
        return self._note(self._steps.host_events(tables))

    def skip(self) -> list[AnalyzerOutput]:
        return list(self._steps.skip())

    def host_ended(self) -> list[AnalyzerOutput]:
        self._state.host_has_ended = True
        return self._note(self._steps.finish(clean=True))

    def is_full(self) -> bool:
        return len(self._state.ahead) >= MAX_STEPS_AHEAD

    def ready_for(self, runs: Table) -> int:
        undecided_ns = self._steps.undecided_from(self._state.host_ns - 2 * MAX_STEP_NS)
        if undecided_ns is None or self._state.host_has_ended:
            return len(runs)
        return int(np.searchsorted(self._launches(runs), undecided_ns))

    def device_runs(self, table: Table) -> Iterator[AnalyzerOutput]:
        if (is_profilers := table.templates.mapped(_switches_profiling)).any():
            table = table.where(~is_profilers)
        if not table:
            return
        state, launches = self._state, self._launches(table)
        begins, ends = table.numbers("time_ns"), table.numbers("time_ns") + table.numbers("duration_ns")
        if state.begin_ns is None:
            state.begin_ns = state.end_ns = int(begins[0])
            state.begins_unknown = not table.measures["task_time_ns"][0]
        added, reached = 0, np.maximum.accumulate(ends)
        for row, step in self._step_changes(launches):
            while state.step is None and (cut := self._next_second(table, added, row)) is not None:
                yield self._close(table[added:cut], int(begins[cut]))
                added = cut
            if row == len(table):
                break
            if state.step:
                state.first_step = state.first_step if state.durations_ns else state.step.number
                state.durations_ns.append(state.step.end_ns - state.step.begin_ns)
            elapsed_ns = int(begins[row]) - state.begin_ns
            if elapsed_ns > 0 and (elapsed_ns >= ENOUGH_NS or not (step and state.step)):
                yield self._close(table[added:row], int(begins[row]))
                added = row
            elif step and state.durations_ns:
                state.time.begin_step(max(state.end_ns, int(reached[row])))
            state.step = step
        self._add(table[added:])
        state.launch_ns, state.end_ns = int(launches[-1]), max(state.end_ns, int(reached[-1]))
        del state.ahead[: max(bisect_right(state.ahead, state.launch_ns, key=lambda step: step.begin_ns) - 1, 0)]

    def finish(self, *, clean: bool) -> Iterator[AnalyzerOutput]:
        state = self._state
        if state.begin_ns is not None and (state.end_ns > state.begin_ns or state.totals.sums):
            # If the log ends within a step, the range is not one of whole steps.
            state.durations_ns *= state.step is None
            yield self._close(None, max(state.end_ns, state.begin_ns))

    def _note(self, outputs: Iterator[AnalyzerOutput]) -> list[AnalyzerOutput]:
        steps = (output.fields for output in outputs if 0 < output.fields.get("duration_ns", 0) <= MAX_STEP_NS)
        self._state.ahead += [_HostStep(step["time_ns"], step["end_ns"], step["index"]) for step in steps]
        self._state.ahead.sort()
        return []

    def _launches(self, runs: Table) -> Ints:
        """For each run, the latest launch so far of a kernel or a graph's execution."""
        is_kernel = (runs.measures["role"] == int(Role.KERNEL)) & (runs.measures["of_graph"] == 0)
        launches = runs.measures["task_time_ns"] * (is_kernel | runs.templates.mapped(_executes))
        return np.maximum(np.maximum.accumulate(launches), self._state.launch_ns)

    def _step_changes(self, launches: Ints) -> Iterator[tuple[int, _HostStep | None]]:
        """Each row that is of another step than the row before, with that step if it is known. Then the end."""
        ahead = self._state.ahead
        at = np.searchsorted(np.array([step.begin_ns for step in ahead], np.int64), launches, "right") - 1
        at[launches >= np.array([*(step.end_ns for step in ahead), 0], np.int64)[at]] = -1
        for row in np.flatnonzero(np.diff(at, prepend=-2)).tolist():
            if (step := ahead[at[row]] if at[row] >= 0 else None) != self._state.step:
                yield row, step
        yield len(launches), None

    def _next_second(self, runs: Table, start: int, stop: int) -> int | None:
        state = self._state
        ages = runs.numbers("time_ns")[start:stop] - (state.begin_ns or 0)
        # Unknown runs at the start get a summary of their own, so that their time is not held against the host.
        least_ns = 1 if state.begins_unknown and state.lead_ns is not None else SECOND_NS
        is_due = (ages >= _PATIENCE_NS) | ((ages >= least_ns) & (runs.measures["role"][start:stop] == int(Role.KERNEL)))
        return start + int(is_due.argmax()) if is_due.any() else None

    def _add(self, runs: Table | None) -> None:
        if runs:
            state = self._state
            if state.lead_ns is not None:
                state.lead_ns = max(state.lead_ns, (state.begin_ns or 0) - int(runs.numbers("time_ns").min()))
            main = state.streams.follow(runs)
            state.time.add(runs, *main)
            state.totals.add(runs, *main)

    def _close(self, last_runs: Table | None, end_ns: int) -> AnalyzerOutput:
        self._add(last_runs)
        state, facts = self._state, self.facts
        begin_ns, durations = (state.begin_ns or 0) - (state.lead_ns or 0), state.durations_ns
        state.begin_ns, state.durations_ns, state.lead_ns = end_ns, [], None
        fields = present(time_ns=begin_ns, end_ns=end_ns, device_id=facts.device, rank=facts.rank, pid=facts.pid)
        fields["steps"] = len(durations)
        if durations:
            fields |= {"first_step": state.first_step, "steps_ns": sum(durations)}
            fields |= {"shortest_step_ns": min(durations), "longest_step_ns": max(durations)}
        fields |= state.time.take(begin_ns, end_ns, len(durations)) | state.totals.take()
        return AnalyzerOutput("summary", f"summary-{facts.device}-{begin_ns - facts.anchor_ns:x}", fields)


def _executes(run: EventTemplate) -> bool:
    return run.fields.get("task_type") == "MODEL_EXECUTE"


def _switches_profiling(run: EventTemplate) -> bool:
    return run.fields.get("task_type") in _PROFILER_TYPES
