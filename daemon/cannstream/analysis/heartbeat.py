"""On the node: says that a capture is silent, so that `cluster` can tell a hung rank from a daemon that is down."""

from collections.abc import Iterable, Mapping

import numpy as np
import orjson

from cannstream.analysis.analyzer import Analyzer, AnalyzerOutput, CaptureFacts, Status
from cannstream.events.operators import is_paired, operator_of
from cannstream.events.table import Table, present

MOST_GROUPS = 256
# While collectives come more often than this, they are sign of life enough.
_PAUSE_SECONDS = 1.0


class Heartbeat(Analyzer):
    needs = ("hccl_op",)
    says = ("heartbeat",)

    def __init__(self, subject: CaptureFacts, saved: bytes | None) -> None:
        super().__init__(subject, saved)
        state = orjson.loads(saved) if saved else {}
        self._last_seqs: dict[str, int] = state.get("last_seqs", {})
        self._latest_ns: int = state.get("latest_ns", 0)
        self._paired: bool = state.get("paired", False)
        # After a restart, the first one tells the writer which groups the capture has.
        self._is_due = bool(self._last_seqs)
        self._has_beaten = False

    def host_events(self, tables: Mapping[str, Table]) -> Iterable[AnalyzerOutput]:
        if not (table := tables.get("hccl_op")):
            return ()
        templates, times = table.templates.compact(), table.numbers("time_ns")
        last_seqs = np.zeros(len(templates.values), np.int64)
        np.maximum.at(last_seqs, templates.index, table.numbers("seq"))
        for template, seq in zip(templates.values, last_seqs.tolist(), strict=True):
            if (group := template.fields.get("group")) is not None:
                self._last_seqs[group] = max(seq, self._last_seqs.pop(group, 0))
        self._last_seqs = dict(list(self._last_seqs.items())[-MOST_GROUPS:])
        if times.max() >= self._latest_ns:
            fields = templates.values[templates.index[times.argmax()]].fields
            self._latest_ns = int(times.max())
            self._paired = is_paired(operator_of(fields.get("op_type") or fields.get("name") or ""))
        return ()

    def late_events(self, tables: Mapping[str, Table]) -> Iterable[AnalyzerOutput]:
        return self.host_events(tables)

    def tick(self, status: Status) -> Iterable[AnalyzerOutput]:
        pause = status.quiet_seconds + ((status.published_ns - self._latest_ns) / 1e9 if self._last_seqs else 0)
        if pause < _PAUSE_SECONDS and not self._is_due:
            return ()
        fields = present(
            time_ns=status.published_ns,
            caught_up=status.caught_up,
            quiet_ns=int(status.quiet_seconds * 1e9),
            last_seqs=self._last_seqs.copy(),
            paired=self._paired,
            rank=self.subject.rank,
        )
        said = AnalyzerOutput("heartbeat", "heartbeat", fields, is_revision=self._has_beaten)
        self._is_due, self._has_beaten = False, True
        return (said,)

    def state(self) -> bytes:
        return orjson.dumps({"last_seqs": self._last_seqs, "latest_ns": self._latest_ns, "paired": self._paired})
