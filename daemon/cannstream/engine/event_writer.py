"""Where one capture's events leave: encodes them, hands them to the sink, and counts them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import numpy as np

from cannstream.analysis.analyzer import AnalyzerOutput, CaptureFacts
from cannstream.associate.evaluate import ACL_CALLS
from cannstream.capture.records import Ints, Rows
from cannstream.engine.cluster_topic import ClusterTopicWriter
from cannstream.engine.event_filter import FILTERED_TYPES, EventFilter, is_rank_wanted
from cannstream.engine.options import EventOptions
from cannstream.events.encoding import Encoder
from cannstream.events.labels import job_of
from cannstream.events.table import Fields, Table
from cannstream.metrics.progress import Totals
from cannstream.sinks.base import Chunk, Oversize, Sink
from cannstream.state.checkpoint import Checkpoint
from cannstream.state.revisions import Revisions

_OBSERVED_TYPES = ("task", "hccl_op", "run", ACL_CALLS)
# More events than are sent between two checkpoints.
_MOST_UNSURE = 500_000


class Observer(Protocol):
    def observe(self, table: Table) -> None: ...

    def hear(self, event_type: str, fields: Fields, *, is_revision: bool) -> None: ...


@dataclass(frozen=True, slots=True)
class Delivery:
    """What all captures share."""

    options: EventOptions
    sink: Sink
    totals: Totals
    revisions: Revisions


class EventWriter:
    """The methods that take tables yield after each chunk, so that the caller can wait for room."""

    def __init__(self, delivery: Delivery, saved: Checkpoint, observe: Observer | None) -> None:
        options, capture_id, name = delivery.options, saved.capture_id, saved.name
        labels = saved.labels | options.labels
        self.totals = delivery.totals
        # What is worked out: metrics count what is not sent, too.
        self.types = frozenset((*options.types, *(_OBSERVED_TYPES if observe else ())))
        self._delivery, self._capture_id, self._observe = delivery, capture_id, observe
        self._encoder = Encoder(options.encoding, capture_id, options.node, name, labels)
        self._key = f"{options.node}/{name}".encode()
        topic, job = options.kafka_cluster_topic, job_of(labels)
        self._cluster_topic = ClusterTopicWriter(delivery.sink, topic, job, self._encoder) if topic else None
        self._sent_types = frozenset(options.types)
        self._event_filter: EventFilter | None = None
        # How many more of the events that filters cut may have been sent before a crash, when less was known of them.
        self._unsure = 0

    def select(self, subject: CaptureFacts, saved: Mapping[str, bytes]) -> None:
        """Set up filters and sampling. Comes before any event."""
        options = self._delivery.options
        if not is_rank_wanted(options, subject):
            self._sent_types -= FILTERED_TYPES
        if self._sent_types & FILTERED_TYPES and (event_filter := EventFilter(options, subject, saved)):
            self._event_filter, self._unsure = event_filter, _MOST_UNSURE if saved and event_filter.is_fickle else 0
            self.types |= event_filter.needs

    def state(self) -> dict[str, bytes]:
        return self._event_filter.state() if self._event_filter else {}

    def look_ahead(self, tables: Mapping[str, Table], *, unsure: bool) -> None:
        """The next window, before it is sent. `unsure` if a process that crashed may have sent it too."""
        if self._event_filter:
            self._event_filter.look_ahead(tables)
            self._unsure *= unsure

    def add(self, table: Table) -> Iterator[None]:
        """Events that are sent for the first time."""
        if self._observe and len(table):
            self._observe.observe(table)
        if self._event_filter and table.type in FILTERED_TYPES and self._is_sent(table.type, len(table)):
            matching, sampled = self._event_filter.matching(table), self._event_filter.sampled(table)
            if self._unsure:
                cut = np.flatnonzero(sampled & ~matching)[: self._unsure]
                self._unsure -= len(cut)
                yield from self.retract(table.type, table.keys[cut], table.numbers("time_ns")[cut])
            table = table[np.flatnonzero(matching & sampled)]
        if self._is_sent(table.type, len(table)):
            self.totals.events[table.type] += len(table)
            yield from self._send_table(table)

    def revise(self, table: Table) -> Iterator[None]:
        if self._event_filter and table.type in FILTERED_TYPES and self._is_sent(table.type, len(table)):
            # Nothing records whether an earlier revision passed, perhaps under other settings.
            passes = self._event_filter.matching(table) & self._event_filter.sampled(table)
            yield from self.retract(table.type, table.keys[~passes], table.numbers("time_ns")[~passes])
            table = table[np.flatnonzero(passes)]
        if self._is_sent(table.type, len(table)):
            self.totals.revisions[table.type] += len(table)
            yield from self._send_table(table)

    def retract(self, event_type: str, keys: Rows, times: Ints) -> Iterator[None]:
        if self._is_sent(event_type, len(keys)):
            self.totals.retractions[event_type] += len(keys)
            rev = self._delivery.revisions.next()
            if self._cluster_topic and event_type == "hccl_op":
                for events in self._encoder.retractions(event_type, keys, times, rev):
                    self._cluster_topic.to_all(event_type, events)
            yield from self._send(event_type, self._encoder.retractions(event_type, keys, times, rev))

    def wants_any(self, event_types: Iterable[str]) -> bool:
        return self._observe is not None or any(name in self._delivery.options.types for name in event_types)

    def say(self, events: list[AnalyzerOutput]) -> None:
        """What analyzers have concluded."""
        if self._observe:
            for said in events:
                self._observe.hear(said.type, said.fields, is_revision=said.is_revision)
        totals, revisions = self.totals, self._delivery.revisions
        for event_type, same_type in groupby(events, lambda said: said.type):
            if self._is_sent(event_type, 1):
                encoded, batch = [], list(same_type)
                for _, suffix, fields, is_revision in batch:
                    counts = totals.revisions if is_revision else totals.events
                    (totals.retractions if "retracted" in fields else counts)[event_type] += 1
                    encoded.append(self._encoder.single(event_type, suffix, revisions.next(), fields))
                    if self._cluster_topic and event_type == "heartbeat":
                        self._cluster_topic.heartbeat(fields, encoded[-1])
                if self._cluster_topic and event_type == "hccl_run":
                    self._cluster_topic.device_times([said.fields["group"] for said in batch], encoded)
                self._delivery.sink.send(Chunk(event_type, self._key, encoded, self._lost_as_oversize))

    def announce(self, suffix: str, fields: Fields, *, again: bool = False) -> None:
        """One `capture` event."""
        if self._is_sent("capture", 1):
            totals = self.totals
            (totals.retractions if "retracted" in fields else totals.revisions if again else totals.events)[
                "capture"
            ] += 1
            event = self._encoder.single("capture", suffix, self._delivery.revisions.next(), fields)
            self._delivery.sink.send(Chunk("capture", self._key, [event], self._lost_as_oversize))
            if self._cluster_topic:
                self._cluster_topic.notice(suffix, event)

    def _lost_as_oversize(self, dropped: Oversize) -> Chunk | None:
        """Its id comes from the dropped event's, so a drop that a restart repeats is still one loss to a consumer."""
        self.totals.losses["limit"] += 1
        if not self._is_sent("capture", 1):
            return None
        self.totals.events["capture"] += 1
        suffix = f"lost-limit-event-{dropped.id.removeprefix(f'{self._capture_id}-')}"
        fields: Fields = {
            "time_ns": dropped.time_ns,
            "state": "lost",
            "capture_id": self._capture_id,
            "reason": "limit",
            "detail": f"Event {dropped.id} was dropped, since its {dropped.bytes:,} bytes are too many for a message.",
        }
        notice = self._encoder.single("capture", suffix, self._delivery.revisions.next(), fields)
        # With no `on_oversize`, or labels that make every event too large would make notices without end.
        return Chunk("capture", self._key, [notice])

    def _is_sent(self, event_type: str, count: int) -> bool:
        return count > 0 and event_type in self._sent_types

    def _send_table(self, table: Table) -> Iterator[None]:
        rev = self._delivery.revisions.next()
        if self._cluster_topic and table.type == "hccl_op":
            self._cluster_topic.collectives(table, rev)
        return self._send(table.type, self._encoder.table(table, rev))

    def _send(self, event_type: str, slabs: Iterator[list[bytes]]) -> Iterator[None]:
        for events in slabs:
            self._delivery.sink.send(Chunk(event_type, self._key, events, self._lost_as_oversize))
            yield
