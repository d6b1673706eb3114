"""Picks the settled events of a time window.

In a stream, any later event can move, withdraw or precede one that came before, so all wait on disk until it ends.
Of captures, only the window is worked out.
"""

import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import orjson

from cannstream.capture.discovery import Location
from cannstream.engine.event_writer import Delivery
from cannstream.engine.options import EventOptions
from cannstream.errors import CommandError
from cannstream.events.table import Fields
from cannstream.kafka.connection import KafkaOptions
from cannstream.metrics.progress import Counters
from cannstream.reader.source import read
from cannstream.service.excerpts import Excerpts
from cannstream.service.isolation import isolated
from cannstream.service.replay import replay_capture
from cannstream.sinks.base import Chunk, ImmediateSink
from cannstream.state.revisions import Revisions

MOST_EVENTS = 1_000_000
DRAWN_TYPES = ("api", "task", "hccl_op", "run", "step", "finding", "capture")
# Captures of this size in all are analyzed in well under a second.
MOST_ANALYZED_BYTES = 64 << 20

# These rest on all of a capture.
_ANALYZED_TYPES = ("step", "finding")
_FOR_EVER = 2**63 - 1
_KEEP_WINNER = """
    INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET rev = excluded.rev, first = excluded.first, last = excluded.last,
        body = excluded.body
    WHERE excluded.rev > rev
"""
_INSIDE = "first < :end AND last >= :begin"


@dataclass(frozen=True, slots=True)
class TimeRange:
    """The stretch of time that a trace covers. With no length, it lasts to the end of the source."""

    # From the first work in the source, or from the Unix epoch if `absolute`.
    start_ns: int = 0
    length_ns: int | None = None
    absolute: bool = False

    def bounds(self, origin_ns: int) -> tuple[int, int]:
        begin = min(self.start_ns + (0 if self.absolute else origin_ns), _FOR_EVER)
        return begin, _FOR_EVER if self.length_ns is None else min(begin + self.length_ns, _FOR_EVER)


def end_of(event: Fields) -> int | None:
    end_ns: int | None = event.get("end_ns")
    if end_ns is None and event.get("duration_ns") is not None:
        end_ns = event["time_ns"] + event["duration_ns"]
    return end_ns


def _as_sent(fields: Fields) -> Fields:
    """Without the nulls that an event's class gives to absent fields, which would clutter a slice's arguments."""
    present = ((name, value) for name, value in fields.items() if value is not None)
    return {name: _as_sent(value) if isinstance(value, dict) else value for name, value in present}


class EventSelection:
    """Keeps the latest revision of each event on disk, and gives those that overlap the window."""

    def __init__(self, window: TimeRange) -> None:
        self._window = window
        # Events whose times no trace can hold.
        self.unplaced = 0
        # Whether steps and findings were left out, though nobody said so.
        self.lacks_analysis = False
        # The time that captures cover. Of those, only the window's events are added.
        self._covered: tuple[int, int] | None = None
        # With no name, the database is a temporary file that SQLite unlinks.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE events (id TEXT UNIQUE, rev, capture, type, first, last, body)")

    def close(self) -> None:
        self._database.close()

    def add_events(self, source: str, kafka: KafkaOptions) -> None:
        for event in read(source, kafka=kafka):
            self._add(_as_sent(msgspec.to_builtins(event)))

    def add_captures(self, locations: Sequence[Location], *, analyze: bool | None) -> list[str]:
        """Returns a line for each that could not be read. With None, they are analyzed if that costs little more."""

        def take(chunk: Chunk) -> None:
            for event in chunk.events:
                self._add(orjson.loads(event), event)

        def delivery(types: tuple[str, ...]) -> Delivery:
            return Delivery(EventOptions(types=types), ImmediateSink(take), Revisions())

        recorded = tuple(name for name in DRAWN_TYPES if name not in _ANALYZED_TYPES)
        with Excerpts(locations, delivery(recorded)) as excerpts:
            self._covered = excerpts.covered
            excerpts.send(*self._window.bounds(self._covered[0]) if self._covered else (0, _FOR_EVER))
        if analyze is None:
            analyze = excerpts.bytes <= MOST_ANALYZED_BYTES or self._window == TimeRange()
            self.lacks_analysis = not analyze
        for location in excerpts.readable if analyze else ():
            with isolated(location, excerpts.note_failure):
                deque(replay_capture(location, delivery(_ANALYZED_TYPES), Counters()), 0)
        return excerpts.failures

    def _add(self, event: Fields, encoded: bytes | None = None) -> None:
        if event["type"] not in DRAWN_TYPES:
            return
        first = last = body = None
        if not event.get("retracted") and (extent := self._extent(event)):
            first, last = extent
            begin, end = self._window.bounds(0)
            if not self._window.absolute or (first < end and last >= begin) or event["type"] == "capture":
                body = encoded or orjson.dumps(event)
        # An id begins with its capture's, which tells apart folders of the same name.
        capture = orjson.dumps([event["node"], event["capture"], event["id"].partition("-")[0]])
        self._database.execute(_KEEP_WINNER, (event["id"], event["rev"], capture, event["type"], first, last, body))

    def select(self) -> tuple[int, int]:
        """Call when all is added. Gives the window's beginning and its number of events."""
        # A capture can begin long before its job does any work.
        origin, latest = (
            self._covered
            or self._database.execute(
                "SELECT coalesce(min(first) FILTER (WHERE type NOT IN ('capture', 'finding')), min(first)), max(first)"
                " FROM events"
            ).fetchone()
        )
        if origin is None:
            raise CommandError("the source has no event that can be drawn")
        begin, end = self._window.bounds(origin)
        self._bounds = {"begin": begin, "end": end}
        query = f"SELECT count(*), count(*) FILTER (WHERE first < :begin AND last = {_FOR_EVER}) FROM events"
        [(number, still_open)] = self._database.execute(f"{query} WHERE {_INSIDE}", self._bounds)
        extent = f"the source covers {(latest - origin) / 1e9:.6f} s from {origin}"
        # An open finding lasts for ever, and so is even in a window that lies past the source's end.
        if not number or (number == still_open and begin > latest):
            raise CommandError(f"no event is in the window; {extent}")
        if number > MOST_EVENTS:
            limit = f"the window has {number:,} events, and a trace may have {MOST_EVENTS:,}"
            raise CommandError(f"{limit}; shorten it with --length ({extent})")
        return begin, number

    def events(self) -> Iterator[tuple[bytes, Fields]]:
        """Each with a key for its capture, a capture at a time. A capture's beginning comes even from outside."""
        query = f"""
            SELECT capture, body, {_INSIDE} FROM events
            WHERE ({_INSIDE}) OR (type = 'capture' AND body IS NOT NULL
                AND capture IN (SELECT capture FROM events WHERE {_INSIDE}))
            ORDER BY capture, first, id
        """
        for capture, body, inside in self._database.execute(query, self._bounds):
            event = orjson.loads(body)
            if inside or event.get("state") == "began":
                yield capture, event

    def _extent(self, event: Fields) -> tuple[int, int] | None:
        times = [event["time_ns"]]
        if (end_ns := end_of(event)) is not None:
            times.append(end_ns)
        if event["type"] == "finding" and event.get("state") == "open":
            times.append(_FOR_EVER)
        if span := event.get("api"):
            times += span["begin_ns"], span["end_ns"]
        if min(times) < 0 or max(times) > _FOR_EVER:
            self.unplaced += 1
            return None
        return min(times), max(times)
