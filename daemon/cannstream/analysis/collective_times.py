"""How long each collective took on the device, from its first task on the main stream to its last one there."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cannstream.analysis.analyzer import Analyzer, AnalyzerOutput
from cannstream.events.roles import is_on_main_stream
from cannstream.events.table import EventTemplate, Ints, Table

# Launches that await their runs: at any time, and for long: far ahead of the device, or passed by.
MOST_PENDING, MOST_KEPT = 1 << 17, 4096
_LAUNCH, _RETURN, _THREAD, _GROUP, _SEQ, _DEVICE, _BEGIN, _END = range(8)
_WIDTH = 8
_NEVER = np.iinfo(np.int64).max


class _TimesState(Struct):
    """What `CollectiveTimes` saves."""

    groups: list[str] = []
    pending: bytes = b""

    def columns(self) -> Ints:
        """One for each launch, in order of time."""
        return np.frombuffer(self.pending, "<i8").reshape(_WIDTH, -1).astype(np.int64)


class CollectiveTimes(Analyzer):
    """Emits `hccl_run` for a collective once the next of its group has a run, or the capture has ended cleanly."""

    needs: ClassVar = {
        "hccl_op": ("time_ns", "end_ns", "thread_id", "seq"),
        "run": ("time_ns", "duration_ns", "task_time_ns", "task_thread", "call_begin_ns", "hccl"),
    }
    emits, feed = "hccl_run", "device"
    _state: _TimesState
    _state_type = _TimesState

    def host_events(self, tables: Mapping[str, Table]) -> Iterable[AnalyzerOutput]:
        if not (table := tables.get("hccl_op")):
            return ()
        pending = self._state.columns()
        in_use, pending[_GROUP] = np.unique(pending[_GROUP], return_inverse=True)
        numbers = {self._state.groups[old]: new for new, old in enumerate(in_use.tolist())}

        def group_number(template: EventTemplate) -> int:
            fields = template.fields
            # A model's collective is launched once and runs many times.
            if "model_id" in fields or "group" not in fields or fields["device_id"] != self.facts.device:
                return -1
            return numbers.setdefault(fields["group"], len(numbers))

        new = np.zeros((_WIDTH, len(table)), np.int64)
        new[_GROUP] = table.templates.mapped(group_number, int)
        for row, name in ((_LAUNCH, "time_ns"), (_RETURN, "end_ns"), (_THREAD, "thread_id"), (_SEQ, "seq")):
            new[row] = table.numbers(name)
        new[_BEGIN] = _NEVER
        pending = np.hstack([pending, new[:, new[_GROUP] >= 0]])
        self._state.groups = list(numbers)
        self._state.pending = pending[:, np.argsort(pending[_LAUNCH], kind="stable")[-MOST_PENDING:]].tobytes()
        return ()

    def device_runs(self, table: Table) -> Iterable[AnalyzerOutput]:
        pending = self._state.columns()
        if not pending.size:
            return ()
        submitted, threads = table.measures["task_time_ns"], table.measures["task_thread"]
        launches = np.full(len(table), -1)
        # A helper stream starts to wait as soon as it is free, which can be long before the collective begins.
        submitted = submitted * (table.details["hccl"].mapped(is_on_main_stream) | _lost_their_spans(table))
        for thread in np.unique(pending[_THREAD]).tolist():
            own = np.flatnonzero(pending[_THREAD] == thread)
            # Before the first launch, the index is -1 and finds the 0, which no task's time is below.
            at = np.searchsorted(pending[_LAUNCH, own], submitted, "right") - 1
            rows = np.flatnonzero((submitted < np.append(pending[_RETURN, own] + 1, 0)[at]) & (threads == thread))
            launches[rows] = own[at[rows]]
        # A group's collectives run one after another, so one is over at the first run of a later one.
        rows = np.flatnonzero(launches >= 0)
        rows = rows[np.argsort(pending[_GROUP, launches[rows]], kind="stable")]
        order = pending[_GROUP, launches[rows]] * pending.shape[1] + launches[rows]
        rows = rows[order == np.maximum.accumulate(order)]
        launches, begins = launches[rows], table.numbers("time_ns")[rows]
        np.minimum.at(pending[_BEGIN], launches, begins)
        np.maximum.at(pending[_END], launches, begins + table.numbers("duration_ns")[rows])
        pending[_DEVICE, launches] = self.facts.device or 0
        begun, latest = np.flatnonzero(pending[_END]), np.full(len(self._state.groups), -1)
        np.maximum.at(latest, pending[_GROUP, begun], begun)
        is_over = np.arange(pending.shape[1]) < latest[pending[_GROUP]]
        passed = ~is_over & (pending[_END] == 0) & (pending[_LAUNCH] < submitted.max())
        is_over[np.flatnonzero(passed)[:-MOST_KEPT]] = True
        return self._settle(pending, is_over)

    def is_full(self) -> bool:
        return len(self._state.pending) >= 8 * _WIDTH * MOST_KEPT

    def finish(self, *, clean: bool) -> Iterable[AnalyzerOutput]:
        pending = self._state.columns()
        return self._settle(pending, pending[_END] > 0) if clean else ()

    def _settle(self, pending: Ints, is_over: NDArray[np.bool_]) -> list[AnalyzerOutput]:
        over, self._state.pending = pending[:, is_over], pending[:, ~is_over].tobytes()
        outputs = []
        for launch, _, thread, group, seq, device, begin, end in over[:, over[_END] > 0].T.tolist():
            times = {"time_ns": begin, "duration_ns": end - begin, "launch_ns": launch}
            fields = times | {"group": self._state.groups[group], "seq": seq, "device_id": device}
            outputs.append(AnalyzerOutput("hccl_run", f"hccl-run-{thread:x}-{launch:x}", fields))
        return outputs


def _lost_their_spans(runs: Table) -> NDArray[np.bool_]:
    """Which runs of collectives may have been on either stream, since the storage limit has deleted what tells."""
    is_bare_notify = runs.templates.mapped(
        lambda run: run.fields.get("kind") == "host" and "NOTIFY" in run.fields.get("task_type", "")
    )
    return np.asarray(is_bare_notify | (runs.measures["call_begin_ns"] == 0))
