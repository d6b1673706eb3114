"""Copies what `cluster` needs of one capture to a topic that is keyed by job and group.

A group's owner reads that key alone, so what is said of the whole capture goes under each of its groups.
"""

from collections.abc import Iterable

import numpy as np

from cannstream.analysis.analyzer import AnalyzerOutput
from cannstream.events.encoding import Encoder
from cannstream.events.table import Table
from cannstream.sinks.base import Chunk, Sink

_MOST_GROUPS = 256
_MOST_NOTICES = 128


class ClusterTopicWriter:
    """Gives each of a capture's groups its collectives, and every event about the capture as a whole."""

    def __init__(self, sink: Sink, topic: str, job: str, encoder: Encoder) -> None:
        self._sink, self._topic, self._job, self._encoder = sink, topic, job, encoder
        self._groups: dict[str, None] = {}
        # The latest revision of each `capture` event, for groups that turn up later.
        self._notices: dict[str, bytes] = {}

    def collectives(self, table: Table, rev: int) -> None:
        templates = table.templates.compact()
        groups = [template.fields.get("group") for template in templates.values]
        for group in dict.fromkeys(groups):
            if group is not None:
                self._join(group)
                rows = np.flatnonzero(np.array([each == group for each in groups])[templates.index])
                for events in self._encoder.table(table[rows], rev):
                    self._send("hccl_op", [group], events)

    def copy(self, outputs: list[AnalyzerOutput], events: list[bytes]) -> None:
        """Those that `cluster` reads, of some events of one type."""
        event_type = outputs[0].type
        by_group: dict[str | None, list[bytes]] = {}
        for output, event in zip(outputs, events, strict=True):
            by_group.setdefault(output.fields.get("group"), []).append(event)
            for group in output.fields.get("last_seqs", ()):
                self._join(group)
            if event_type == "capture":
                self._notices[output.suffix] = event
                if len(self._notices) > _MOST_NOTICES:
                    del self._notices[next(name for name in self._notices if name != "began")]
        for group, own in by_group.items() if event_type in ("hccl_run", "heartbeat", "capture") else ():
            self._send(event_type, [group] if group is not None else self._groups or [""], own)

    def to_all(self, event_type: str, events: list[bytes]) -> None:
        self._send(event_type, self._groups or [""], events)

    def _join(self, group: str) -> None:
        try:
            del self._groups[group]
        except KeyError:
            self._send("capture", [group], list(self._notices.values()))
        self._groups[group] = None
        if len(self._groups) > _MOST_GROUPS:
            del self._groups[next(iter(self._groups))]

    def _send(self, event_type: str, groups: Iterable[str], events: list[bytes]) -> None:
        for group in groups:
            key = f"{self._job}/{group}".encode(errors="backslashreplace")
            self._sink.send(Chunk(event_type, key, events, topic=self._topic))
