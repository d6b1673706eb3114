"""Where one capture's events leave: encodes them, hands them to the sink, and counts them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Protocol

import numpy as np

from cannstream.analysis.analyzer import AnalyzerOutput
from cannstream.analysis.heartbeat import Heartbeat
from cannstream.associate.evaluate import ACL_CALLS
from cannstream.capture.records import Flags, Ints, Rows
from cannstream.engine.cluster_topic import ClusterTopicWriter
from cannstream.engine.event_filter import FILTERED_TYPES, EventFilter, is_rank_wanted
from cannstream.engine.options import EventOptions
from cannstream.engine.sent_events import SentEvents
from cannstream.engine.unmatched_patterns import UnmatchedPatterns
from cannstream.events.encoding import Encoder
from cannstream.events.lines import Lines
from cannstream.events.table import EVENT_TYPES, Fields, Table
from cannstream.events.types import job_of
from cannstream.metrics.progress import Counters
from cannstream.sinks.base import Chunk, Oversize, Sink
from cannstream.state.checkpoint import Checkpoint
from cannstream.state.revisions import Revisions

# More events than are sent between two checkpoints.
_MOST_UNSURE = 500_000
# An output may come from a state in a pruned capture's marker, which a job can write. It must not set these.
_COMMON_FIELDS = ("v", "type", "id", "rev", "node", "capture", "labels")


@dataclass(frozen=True, slots=True)
class Needs:
    """Says what must be worked out for an observer, which may be shown more."""

    types: frozenset[str]
    # Whether it is shown events whose stamps are far in the future.
    strays: bool = False


_METRICS_NEED = Needs(frozenset(EVENT_TYPES) - {"api", "fusion_op", "heartbeat", "hccl_run"} | {ACL_CALLS})


class Observer(Protocol):
    """Is shown a capture's events before they are filtered or encoded, sent or not."""

    def observe(self, table: Table) -> None: ...

    def observe_output(self, event_type: str, suffix: str, fields: Fields, *, is_revision: bool) -> None: ...


@dataclass(frozen=True, slots=True)
class Delivery:
    """Where the events of every capture go, and in what form."""

    options: EventOptions
    sink: Sink
    revisions: Revisions
    # Of events that the sink dropped, which it may do after their capture has been closed.
    drops: Counters = field(default_factory=Counters)
    observer_needs: Needs = _METRICS_NEED
    # Whether every capture is known to have ended cleanly, so that no rank can be waiting for another.
    all_ended: bool = False


class EventWriter:
    """Sends the events that the options let pass. Methods that take tables yield after each chunk, to wait for room."""

    def __init__(
        self, delivery: Delivery, saved: Checkpoint, observer: Observer | None = None, rank: int | None = None
    ) -> None:
        options, capture_id, name = delivery.options, saved.capture_id, saved.name
        labels = saved.labels | options.labels
        self.counters = Counters()
        self._delivery, self._capture_id, self._observer = delivery, capture_id, observer
        self._observed = delivery.observer_needs if observer else Needs(frozenset())
        self._encoder = Encoder(options.encoding, capture_id, options.node, name, labels)
        self._key = f"{options.node}/{name}".encode()
        self._cluster_topic = None
        if topic := options.kafka_cluster_topic:
            self._cluster_topic = ClusterTopicWriter(
                delivery.sink,
                topic,
                job_of(labels),
                self._encoder,
                with_collectives=not options.kafka_cluster_summaries_only,
            )
        is_wanted = is_rank_wanted(options, capture_id, rank)
        self._sent_types = frozenset(options.types) - (frozenset() if is_wanted else FILTERED_TYPES)
        self.chooses_steps = is_wanted and options.slow_steps_per_hour > 0
        self._sent_types |= {"chosen_step"} if self.chooses_steps else set()
        # Which times lie in steps whose tasks may have been sent. `ChosenSteps` sets it.
        self.in_chosen_steps: Callable[[Ints], Flags] = lambda times: np.zeros(len(times), bool)
        self._chosen_filter = EventFilter(replace(options, sample_steps=1), saved)
        self._filter = (EventFilter(options, saved) or None) if self._sent_types & FILTERED_TYPES else None
        sends_tasks = self.chooses_steps or self._sent_types & {"task", "run"}
        self.unmatched_patterns = UnmatchedPatterns(options.only_operators if sends_tasks else (), name)
        # How many more of the events that filters cut may have been sent before a crash, when less was known of them.
        self._unsure = _MOST_UNSURE if self._filter and self._filter.may_change and saved.announced else 0
        # A late record can change any later run, so all of those are worked out again, and few of them differ.
        self._sent_events = {name: SentEvents() for name in ("run", *["task"] * self.chooses_steps)}
        wants_heartbeat = "heartbeat" in options.types
        self._heartbeat = Heartbeat(rank, saved.analyses.get("heartbeat")) if wants_heartbeat else None
        # The tables that it can use: metrics count what is not sent, too.
        self.needs = frozenset(options.types).union(
            self._observed.types,
            ["hccl_op", ACL_CALLS] * wants_heartbeat,
            ["task", "run"] * self.chooses_steps,
            self._filter.needs if self._filter else (),
        )

    def state(self) -> dict[str, bytes]:
        heartbeat = {"heartbeat": self._heartbeat.state()} if self._heartbeat else {}
        return heartbeat | (self._filter.state() if self._filter else {})

    def heartbeat(self, published_ns: int, quiet_seconds: float, caught_up: bool) -> None:
        if self._heartbeat:
            self.emit(self._heartbeat.tick(published_ns, quiet_seconds, caught_up=caught_up))

    def last_heartbeat(self, last_ns: int) -> None:
        if self._heartbeat and not self._delivery.all_ended:
            self.emit(self._heartbeat.end(last_ns))

    def follow_host(self, tables: Mapping[str, Table]) -> None:
        """A window of the host's events that has been sent, or sent again."""
        if self._heartbeat:
            self.emit(self._heartbeat.follow(tables))

    def look_ahead(self, tables: Mapping[str, Table], *, unsure: bool) -> None:
        """The next window, before it is sent. `unsure` if a process that crashed may have sent it too."""
        if self._filter:
            self._filter.look_ahead(tables)
            self._unsure *= unsure

    def add(self, table: Table, *, is_stray: bool = False) -> Iterator[None]:
        """Events that are sent for the first time. Those with stray stamps would spoil the metrics of time."""
        if self._observer and len(table) and (self._observed.strays or not is_stray):
            self._observer.observe(table)
        self.unmatched_patterns.check(table)
        if self._filter and table.type in FILTERED_TYPES and self._is_sent(table.type, len(table)):
            matching, sampled = self._filter.matching(table), self._filter.sampled(table)
            if self._unsure:
                cut = np.flatnonzero(sampled & ~matching)[: self._unsure]
                self._unsure -= len(cut)
                yield from self.retract(table.type, table.keys[cut], table.numbers("time_ns")[cut])
            table = table.where(matching & sampled)
        if self._is_sent(table.type, len(table)):
            if sent := self._sent_events.get(table.type):
                sent.note(table)
            self.counters.events[table.type] += len(table)
            yield from self._send_table(table)

    def revise(self, table: Table) -> Iterator[None]:
        self.unmatched_patterns.check(table, is_revision=True)
        if self._filter and table.type in FILTERED_TYPES and self._is_sent(table.type, len(table)):
            # Nothing records whether an earlier revision passed, perhaps under other settings.
            passes = self._filter.matching(table) & self._filter.sampled(table)
            yield from self.retract(table.type, table.keys[~passes], table.numbers("time_ns")[~passes])
            table = table.where(passes)
        if self._is_sent(table.type, len(table)) and (sent := self._sent_events.get(table.type)):
            table = table.where(sent.note(table)[1])
        if self._is_sent(table.type, len(table)):
            self.counters.revisions[table.type] += len(table)
            yield from self._send_table(table)

    def matching(self, table: Table) -> Flags:
        """The tasks or runs of a chosen step that pass the filters."""
        return self._chosen_filter.matching(table)

    def send_chosen(self, table: Table, rows: Ints) -> Iterator[None]:
        """The rows of a chosen step, and any others that were sent before, unless they are known to be unchanged."""
        sent = self._sent_events[table.type]
        table = table[np.union1d(rows, np.flatnonzero(sent.holds(table.keys)))]
        is_known, differs = sent.note(table)
        if differs.any():
            self.counters.events[table.type] += int((~is_known).sum())
            self.counters.revisions[table.type] += int((is_known & differs).sum())
            yield from self._send_table(table.where(differs))

    def retract(self, event_type: str, keys: Rows, times: Ints) -> Iterator[None]:
        is_chosen = self.chooses_steps and event_type == "task"
        if is_chosen:
            keys, times = keys[rows := self.in_chosen_steps(times)], times[rows]
        if len(keys) and (is_chosen or event_type in self._sent_types):
            if sent := self._sent_events.get(event_type):
                sent.forget(keys)
            self.counters.retractions[event_type] += len(keys)
            rev = self._delivery.revisions.next()
            if self._cluster_topic and event_type == "hccl_op":
                for events in self._encoder.retractions(event_type, keys, times, rev):
                    self._cluster_topic.retract_collectives(events)
            yield from self._send(event_type, self._encoder.retractions(event_type, keys, times, rev))

    def wants(self, event_type: str) -> bool:
        return event_type in self._observed.types or event_type in self._sent_types

    def emit(self, outputs: Iterable[AnalyzerOutput]) -> None:
        """Events that are made one by one."""
        for event_type, same_type in groupby(outputs, lambda output: output.type):
            batch = list(same_type)
            if self._observer:
                for _, suffix, fields, is_revision in batch:
                    self._observer.observe_output(event_type, suffix, fields, is_revision=is_revision)
            if event_type in self._sent_types:
                revs = [self._delivery.revisions.next() for _ in batch]
                events = list(map(self._single, batch, revs))
                self._delivery.sink.send(Chunk(event_type, self._key, events, self._lost_as_oversize))
                if self._cluster_topic:
                    self._cluster_topic.copy(batch, revs, events)

    def _single(self, output: AnalyzerOutput, rev: int) -> bytes:
        counters = self.counters
        counts = counters.revisions if output.is_revision else counters.events
        (counters.retractions if "retracted" in output.fields else counts)[output.type] += 1
        fields = {name: value for name, value in output.fields.items() if name not in _COMMON_FIELDS}
        return self._encoder.single(output.type, output.suffix, rev, fields)

    def _lost_as_oversize(self, dropped: Oversize) -> Chunk | None:
        """Its id comes from the dropped event's, so a drop that a restart repeats is still one loss to a consumer."""
        self._delivery.drops.losses["limit"] += 1
        if "capture" not in self._sent_types:
            return None
        self._delivery.drops.events["capture"] += 1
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
        encode = self._encoder.lines if self._delivery.sink.takes_lines else self._encoder.table
        return self._send(table.type, encode(table, rev))

    def _send(self, event_type: str, chunks: Iterator[list[bytes] | Lines]) -> Iterator[None]:
        for events in chunks:
            self._delivery.sink.send(Chunk(event_type, self._key, events, self._lost_as_oversize))
            yield
