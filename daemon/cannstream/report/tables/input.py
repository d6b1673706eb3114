"""The single events of a source, one capture after another, in batches and with each run beside its task."""

import logging
import sqlite3
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from pathlib import Path

import msgspec

from cannstream.associate.counter_rows import counter_columns_of_events, counter_columns_of_table
from cannstream.capture.discovery import Location
from cannstream.capture.info import number_in
from cannstream.engine.event_writer import Delivery, Needs
from cannstream.engine.options import EventOptions
from cannstream.errors import describe
from cannstream.events.table import Fields, Table
from cannstream.events.types import CaptureEvent, Event, RunEvent
from cannstream.kafka.connection import KafkaOptions
from cannstream.metrics.progress import Counters
from cannstream.report.sources import is_folder, settled_events
from cannstream.report.tables.rows import Batch, Rows
from cannstream.service.isolation import isolated
from cannstream.service.replay import replay_capture, search
from cannstream.sinks.base import ImmediateSink
from cannstream.state.revisions import Revisions

log = logging.getLogger(__name__)

NO_SINGLE_EVENTS = "these tables need task and run events, and the source has none: give the folder of captures"
BATCH_ROWS = 4096
_IN_ORDER = """
    SELECT own.body, task.body FROM events AS own LEFT JOIN events AS task ON task.id = own.task
    WHERE own.capture = ? AND own.type = ? ORDER BY own.rowid
"""


@dataclass(slots=True)
class Capture:
    """Holds what is known of a capture as a whole."""

    id: str
    name: str
    rank: int | None = None
    level: int | None = None
    platform: int | None = None
    # None if it is known only by its events.
    location: Location | None = None

    def began(self, fields: Fields) -> None:
        self.level, self.platform = fields.get("level"), fields.get("platform")
        self.rank = self.rank if fields.get("rank") is None else number_in(fields["rank"])


def captures(
    sources: Sequence[str], kafka: KafkaOptions, types: Collection[str], problems: list[str]
) -> Iterator[tuple[Capture, Iterator[Batch]]]:
    """Each capture once. Its batches must be taken before the next capture is."""
    locations, failures = search([Path(source) for source in sources if is_folder(source)])
    problems += failures
    seen = set()
    for location in locations:
        collector = _Collector(location)
        batches = collector.batches(types, problems)
        # By its first batch, a capture has begun.
        if (first := next(batches, None)) and collector.capture.id not in seen:
            seen.add(collector.capture.id)
            yield collector.capture, chain([first], batches)
    if streams := [source for source in sources if not is_folder(source)]:
        # A run can come long before or after its task, so they meet on disk, in a file that SQLite unlinks.
        with closing(sqlite3.connect("")) as database:
            for capture in _store(database, settled_events(streams, kafka, {"capture", "task", *types}, problems)):
                if capture.id not in seen:
                    yield capture, _stored_batches(database, capture, types)


class _Collector:
    """Takes a capture's tables from the engine, so that no event is encoded."""

    def __init__(self, location: Location) -> None:
        self.capture = Capture("", location.name, location=location)
        self._location, self._tables = location, deque[Table]()
        self._steps: dict[str, Fields] = {}

    def observe(self, table: Table) -> None:
        self._tables.append(table)

    def observe_output(self, event_type: str, suffix: str, fields: Fields, *, is_revision: bool) -> None:
        if event_type == "capture" and suffix == "began":
            self.capture.id = fields["capture_id"]
            self.capture.began(fields)
        elif event_type == "step":
            self._steps[suffix] = fields | {"id": f"{self.capture.id}-{suffix}"}

    def batches(self, types: Collection[str], problems: list[str]) -> Iterator[Batch]:
        def note_failure(location: Location, error: Exception) -> None:
            log.debug("reading %s failed", location.path, exc_info=error)
            problems.append(f"cannot read {location.path}: {describe(error)}")

        sink, needs = ImmediateSink(lambda chunk: None), Needs(frozenset(types), strays=True)
        delivery = Delivery(EventOptions(types=()), sink, Revisions(), observer_needs=needs)
        with isolated(self._location, note_failure):
            for _ in replay_capture(self._location, delivery, Counters(), self):
                while self._tables:
                    if (table := self._tables.popleft()).type in types:
                        yield _table_batch(table, self.capture.id)
        if steps := Rows.of_events([step for step in self._steps.values() if "retracted" not in step]):
            yield Batch("step", steps, steps)


def _table_batch(table: Table, capture_id: str) -> Batch:
    rows = Rows.of_table(table, capture_id)
    if table.type != "run":
        return Batch(table.type, rows, rows)
    return Batch("run", rows, Rows.of_tasks_of(table), counter_columns_of_table(table))


def _store(database: sqlite3.Connection, events: Iterable[Event]) -> list[Capture]:
    found: dict[str, Capture] = {}

    def row(event: Event) -> tuple[str, str, str, str | None, bytes]:
        if (capture := found.get(capture_id := event.id.partition("-")[0])) is None:
            capture = found[capture_id] = Capture(capture_id, event.capture, number_in(event.labels.get("rank")))
        if isinstance(event, CaptureEvent) and event.state == "began":
            capture.began(msgspec.structs.asdict(event))
        task = event.task if isinstance(event, RunEvent) else None
        return event.id, capture_id, event.type, task, msgspec.json.encode(event)

    database.execute("CREATE TABLE events (id TEXT UNIQUE, capture TEXT, type TEXT, task TEXT, body BLOB)")
    database.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", map(row, events))
    database.execute("CREATE INDEX in_order ON events (capture, type)")
    return list(found.values())


def _stored_batches(database: sqlite3.Connection, capture: Capture, types: Collection[str]) -> Iterator[Batch]:
    for event_type in types:
        cursor = database.execute(_IN_ORDER, (capture.id, event_type))
        for pairs in iter(partial(cursor.fetchmany, BATCH_ROWS), []):
            if event_type == "run":
                yield from _run_batches(pairs)
            else:
                rows = Rows.of_events([msgspec.json.decode(own) for own, _ in pairs])
                yield Batch(event_type, rows, rows)


def _run_batches(pairs: list[tuple[bytes, bytes | None]]) -> Iterator[Batch]:
    decoded = ((msgspec.json.decode(run, type=RunEvent), task) for run, task in pairs)
    for _, of_device in groupby(decoded, lambda pair: pair[0].device_id):
        runs, bodies = zip(*of_device, strict=True)
        tasks = Rows.of_events([msgspec.json.decode(task or b"{}") for task in bodies])
        yield Batch("run", Rows.of_events(msgspec.to_builtins(runs)), tasks, counter_columns_of_events(runs))
