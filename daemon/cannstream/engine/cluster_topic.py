"""Copies what `cluster` needs of one capture to a topic that is keyed by job and group.

A group's owner reads that key alone, so what is said of the whole capture goes under each of its groups.
"""

from collections.abc import Iterable

import numpy as np

from cannstream.events.encoding import Encoder
from cannstream.events.table import Fields, Table
from cannstream.sinks.base import Chunk, Sink

_MOST_GROUPS = 256
_MOST_NOTICES = 128


class ClusterTopicWriter:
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

    def device_times(self, groups: list[str], events: list[bytes]) -> None:
        by_group: dict[str, list[bytes]] = {}
        for group, event in zip(groups, events, strict=True):
            by_group.setdefault(group, []).append(event)
        for group, own in by_group.items():
            self._send("hccl_run", [group], own)

    def heartbeat(self, fields: Fields, event: bytes) -> None:
        for group in fields["last_seqs"]:
            self._join(group)
        self.to_all("heartbeat", [event])

    def notice(self, suffix: str, event: bytes) -> None:
        self._notices[suffix] = event
        if len(self._notices) > _MOST_NOTICES:
            del self._notices[next(name for name in self._notices if name != "began")]
        self.to_all("capture", [event])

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
