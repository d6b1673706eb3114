"""Picks the settled events of a time window.

Any later event can move, withdraw or precede one that came before, so all wait on disk until the source ends.
"""

import asyncio
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import orjson

from cannstream.engine.options import EventOptions
from cannstream.errors import CommandError
from cannstream.events.table import Fields
from cannstream.kafka.connection import KafkaOptions
from cannstream.metrics.progress import Counters
from cannstream.reader.source import read
from cannstream.service.replay import replay
from cannstream.sinks.base import Chunk, ImmediateSink

MOST_EVENTS = 1_000_000
DRAWN_TYPES = ("api", "task", "hccl_op", "run", "step", "finding", "capture")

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


class EventSelection:
    """Keeps the latest revision of each event on disk, and gives those that overlap the window."""

    def __init__(self, window: TimeRange) -> None:
        self._window = window
        # Events whose times no trace can hold.
        self.unplaced = 0
        # With no name, the database is a temporary file that SQLite unlinks.
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE events (id TEXT UNIQUE, rev, capture, type, first, last, body)")

    def close(self) -> None:
        self._database.close()

    def add_events(self, source: str, kafka: KafkaOptions) -> None:
        for event in read(source, kafka=kafka):
            self._add(msgspec.to_builtins(event))

    def add_captures(self, folder: Path) -> None:
        def take(chunk: Chunk) -> None:
            for event in chunk.events:
                self._add(orjson.loads(event))

        asyncio.run(
            replay([folder], EventOptions(types=DRAWN_TYPES), ImmediateSink(take), Counters(), lambda done: None)
        )

    def _add(self, event: Fields) -> None:
        if event["type"] not in DRAWN_TYPES:
            return
        first = last = body = None
        if not event.get("retracted") and (extent := self._extent(event)):
            first, last = extent
            begin, end = self._window.bounds(0)
            if not self._window.absolute or (first < end and last >= begin) or event["type"] == "capture":
                body = orjson.dumps(event)
        # An id begins with its capture's, which tells apart folders of the same name.
        capture = orjson.dumps([event["node"], event["capture"], event["id"].partition("-")[0]])
        self._database.execute(_KEEP_WINNER, (event["id"], event["rev"], capture, event["type"], first, last, body))

    def select(self) -> tuple[int, int]:
        """Call when all is added. Gives the window's beginning and its number of events."""
        # A capture can begin long before its job does any work.
        origin, latest = self._database.execute(
            "SELECT coalesce(min(first) FILTER (WHERE type NOT IN ('capture', 'finding')), min(first)), max(first)"
            " FROM events"
        ).fetchone()
        if origin is None:
            raise CommandError("the source has no event that can be drawn")
        begin, end = self._window.bounds(origin)
        self._bounds = {"begin": begin, "end": end}
        [(number,)] = self._database.execute(f"SELECT count(*) FROM events WHERE {_INSIDE}", self._bounds)
        extent = f"the source covers {(latest - origin) / 1e9:.6f} s from {origin}"
        if not number:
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
