"""How long each collective took on the device, from its first task's start to its last one's end."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np
from msgspec import Struct, msgpack
from numpy.typing import NDArray

from cannstream.analysis.analyzer import Analyzer, AnalyzerOutput, CaptureFacts
from cannstream.events.table import Table

# Launches that await their runs. One burst of a device's log holds about 16,000 tasks, and a collective has many.
MOST_PENDING = 4096
_LAUNCH, _RETURN, _THREAD, _GROUP, _SEQ, _DEVICE, _BEGIN, _END = range(8)
_WIDTH = 8
_NEVER = np.iinfo(np.int64).max


class _State(Struct):
    groups: list[str] = []
    pending: bytes = b""


class CollectiveTimes(Analyzer):
    needs = ("hccl_op", "run")
    says = ("hccl_run",)

    def __init__(self, subject: CaptureFacts, saved: bytes | None) -> None:
        super().__init__(subject, saved)
        state = msgpack.decode(zlib.decompress(saved), type=_State) if saved else _State()
        self._groups = state.groups
        # A column for each launch, in order of time.
        self._pending = np.frombuffer(state.pending, "<i8").reshape(_WIDTH, -1).astype(np.int64)

    def state(self) -> bytes:
        return zlib.compress(msgpack.encode(_State(self._groups, self._pending.astype("<i8").tobytes())), 1)

    def host_events(self, tables: Mapping[str, Table]) -> Iterable[AnalyzerOutput]:
        if not (table := tables.get("hccl_op")):
            return ()
        pending, templates = self._pending, table.templates.compact()
        in_use, pending[_GROUP] = np.unique(pending[_GROUP], return_inverse=True)
        numbers = {self._groups[old]: new for new, old in enumerate(in_use.tolist())}
        # A model's collective is launched once and runs many times.
        groups = [
            None if "model_id" in template.fields else template.fields.get("group") for template in templates.values
        ]
        new = np.zeros((_WIDTH, len(table)), np.int64)
        new[_GROUP] = np.array([-1 if name is None else numbers.setdefault(name, len(numbers)) for name in groups])[
            templates.index
        ]
        for row, name in ((_LAUNCH, "time_ns"), (_RETURN, "end_ns"), (_THREAD, "thread_id"), (_SEQ, "seq")):
            new[row] = table.numbers(name)
        new[_BEGIN] = _NEVER
        pending = np.hstack([pending, new[:, new[_GROUP] >= 0]])
        self._groups = list(numbers)
        self._pending = pending[:, np.argsort(pending[_LAUNCH], kind="stable")[-MOST_PENDING:]]
        return ()

    def late_events(self, tables: Mapping[str, Table]) -> Iterable[AnalyzerOutput]:
        return self.host_events(tables)

    def device_runs(self, table: Table) -> Iterable[AnalyzerOutput]:
        pending = self._pending
        if not pending.size:
            return ()
        submitted, threads = table.measures["task_time_ns"], table.measures["task_thread"]
        for thread in np.unique(pending[_THREAD]).tolist():
            own = np.flatnonzero(pending[_THREAD] == thread)
            # Before the first launch, the index is -1 and finds the 0, which no task's time is below.
            at = np.searchsorted(pending[_LAUNCH, own], submitted, "right") - 1
            rows = np.flatnonzero((submitted < np.append(pending[_RETURN, own] + 1, 0)[at]) & (threads == thread))
            launches, begins = own[at[rows]], table.numbers("time_ns")[rows]
            np.minimum.at(pending[_BEGIN], launches, begins)
            np.maximum.at(pending[_END], launches, begins + table.numbers("duration_ns")[rows])
            pending[_DEVICE, launches] = table.templates.values[table.templates.index[0]].fields["device_id"]
        # A group's collectives run one after another, so one is over once a later one has a run.
        begun = np.flatnonzero(pending[_END])
        latest = np.full(len(self._groups), -1)
        np.maximum.at(latest, pending[_GROUP, begun], begun)
        return self._settle(np.arange(pending.shape[1]) < latest[pending[_GROUP]])

    def finish(self, *, clean: bool) -> Iterable[AnalyzerOutput]:
        return self._settle(self._pending[_END] > 0) if clean else ()

    def _settle(self, is_over: NDArray[np.bool_]) -> list[AnalyzerOutput]:
        over, self._pending = self._pending[:, is_over], self._pending[:, ~is_over]
        said = []
        for launch, _, thread, group, seq, device, begin, end in over[:, over[_END] > 0].T.tolist():
            times = {"time_ns": begin, "duration_ns": end - begin, "launch_ns": launch}
            fields = times | {"group": self._groups[group], "seq": seq, "device_id": device}
            said.append(AnalyzerOutput("hccl_run", f"hccl-run-{thread:x}-{launch:x}", fields))
        return said
