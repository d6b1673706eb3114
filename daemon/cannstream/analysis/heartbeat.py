"""On the node: says that a capture is silent, so that `cluster` can tell a hung rank from a daemon that is down."""

from contextlib import suppress

import numpy as np
import orjson

from cannstream.analysis.analyzer import AnalyzerOutput
from cannstream.events.roles import is_paired, operator_of
from cannstream.events.table import Table, present

MOST_GROUPS = 256
# While collectives come more often than this, they are sign of life enough.
_PAUSE_SECONDS = 1.0


class Heartbeat:
    """Emits `heartbeat` while no collectives are sent. It tells of the daemon, so it sees events as first sent."""

    def __init__(self, rank: int | None, saved: bytes | None) -> None:
        self._rank = rank
        self._last_seqs: dict[str, int] = {}
        self._latest_ns, self._paired = 0, False
        with suppress(ValueError, LookupError, TypeError):
            state = orjson.loads(saved or b"")
            self._last_seqs, self._latest_ns, self._paired = state["last_seqs"], state["latest_ns"], state["paired"]
        # After a restart, the first one tells the writer which groups the capture has.
        self._is_due = bool(self._last_seqs)
        self._has_beaten = False

    def observe(self, table: Table) -> None:
        """Collectives that have been sent."""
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

    def tick(self, published_ns: int, quiet_seconds: float, *, caught_up: bool) -> list[AnalyzerOutput]:
        pause = quiet_seconds + ((published_ns - self._latest_ns) / 1e9 if self._last_seqs else 0)
        if pause < _PAUSE_SECONDS and not self._is_due:
            return []
        status = {"time_ns": published_ns, "caught_up": caught_up, "quiet_ns": int(quiet_seconds * 1e9)}
        fields = present(**status, last_seqs=self._last_seqs.copy(), paired=self._paired, rank=self._rank)
        output = AnalyzerOutput("heartbeat", "heartbeat", fields, is_revision=self._has_beaten)
        self._is_due, self._has_beaten = False, True
        return [output]

    def state(self) -> bytes:
        return orjson.dumps({"last_seqs": self._last_seqs, "latest_ns": self._latest_ns, "paired": self._paired})
