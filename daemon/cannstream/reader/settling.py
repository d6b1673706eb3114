"""Keeps each id's winning revision, on disk, so that memory does not grow with the stream."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing

import msgspec

from cannstream.events.types import CLASSES, Event, UnknownEvent

_KEEP_WINNER = """
    INSERT INTO events VALUES (?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET (rev, type, body) = (excluded.rev, excluded.type, excluded.body)
    WHERE excluded.rev > rev
"""


def settle(events: Iterable[Event]) -> Iterator[Event]:
    """The winners that are not retractions, in the order in which their ids first came."""
    # With no name, the database is a temporary file that SQLite unlinks.
    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("CREATE TABLE events (id TEXT UNIQUE, rev INTEGER, type TEXT, body BLOB)")
        rows = ((e.id, e.rev, e.type, None if e.retracted else msgspec.json.encode(e)) for e in events)
        database.executemany(_KEEP_WINNER, rows)
        for name, body in database.execute("SELECT type, body FROM events WHERE body IS NOT NULL ORDER BY rowid"):
            yield msgspec.json.decode(body, type=CLASSES.get(name, UnknownEvent))
