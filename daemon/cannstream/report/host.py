"""What a host launched and called. It is all that a capture with no device logs can tell, besides its steps."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from cannstream.associate.evaluate import ACL_CALLS
from cannstream.engine.event_writer import Needs
from cannstream.events.roles import UNKNOWN, operator_type, with_names
from cannstream.events.table import VERSION, EventTemplate, Fields, Table
from cannstream.events.types import Event

HOST_TOTALS = "host_totals"
# The event types that `HostLedger` takes.
HOST_TYPES = ("task", "api")

_KEEP_WINNER = """
    INSERT INTO work VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET (rev, name, time_ns, length_ns) = (
        excluded.rev, excluded.name, excluded.time_ns, excluded.length_ns
    ) WHERE excluded.rev > rev
"""
# A kernel with several contexts is several tasks, which have one time.
_TOTALS = """
    SELECT capture, type, name, count(*), count(DISTINCT time_ns), total(length_ns) FROM work
    WHERE name IS NOT NULL GROUP BY capture, type, name
"""


class HostTotals(Event, frozen=True, kw_only=True):
    """Stands in for one capture's task and api events on their way to a report. It is never sent."""

    # Kernel launches by operator.
    launches: dict[str, int]
    # The count and the time of ACL calls, by name.
    calls: dict[str, tuple[int, int]]


class HostCounter:
    """Counts one capture's launches and ACL calls from the tables of its replay, so that none is encoded."""

    needs = Needs(frozenset(("task", ACL_CALLS)))

    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self.calls_ns: Counter[str] = Counter()

    def observe(self, table: Table) -> None:
        if table.type == "task":
            types = with_names(table.templates.classified(operator_type), table.columns)
            for name, count in types[table.measures["launches"] != 0].totals():
                self.launches[name] += int(count)
        elif table.type == "api":
            names = table.templates.classified(lambda template: _call_name(template.fields))
            lengths = np.maximum(table.numbers("end_ns") - table.numbers("time_ns"), 0)
            for call, count, total_ns in names.totals(lengths):
                if call is not None:
                    self.calls[call] += int(count)
                    self.calls_ns[call] += int(total_ns)

    def observe_output(self, event_type: str, suffix: str, fields: Fields, *, is_revision: bool) -> None:
        pass

    def totals(self, like: Event) -> HostTotals:
        """`like` is any event of the capture."""
        return HostTotals(
            v=VERSION,
            type=HOST_TOTALS,
            id=f"{like.id.partition('-')[0]}-{HOST_TOTALS}",
            rev=like.rev,
            node=like.node,
            capture=like.capture,
            labels=like.labels,
            time_ns=like.time_ns,
            launches=dict(self.launches),
            calls={name: (count, self.calls_ns[name]) for name, count in self.calls.items()},
        )


class HostLedger:
    """Counts launches and ACL calls from decoded events. Only what settles them is kept, and on disk."""

    def __init__(self) -> None:
        # With no name, the database is a temporary file that SQLite unlinks.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE work (id TEXT UNIQUE, rev, capture, type, name, time_ns, length_ns)")
        # An event of each capture, by the capture's id.
        self.captures: dict[str, Event] = {}

    def close(self) -> None:
        self._database.close()

    def add(self, event: Fields) -> bool:
        """Returns whether the event is sound, and of a capture in `captures`. If not, it needs a closer look."""
        try:
            capture, time_ns = event["id"].partition("-")[0], event["time_ns"]
            if event["type"] == "api":
                name, length_ns = _call_name(event), max(event.get("end_ns", time_ns) - time_ns, 0)
            else:
                name, length_ns = operator_type(EventTemplate(event)) if event.get("kind") == "compute" else None, 0
            row = (event["id"], event["rev"], capture, event["type"], name, time_ns, length_ns)
            self._database.execute(_KEEP_WINNER, row)
        except (KeyError, TypeError, AttributeError, OverflowError, sqlite3.ProgrammingError):
            return False
        return capture in self.captures

    def totals(self) -> Iterator[HostTotals]:
        counters = defaultdict[str, HostCounter](HostCounter)
        for capture, event_type, name, count, times, total_ns in self._database.execute(_TOTALS):
            if event_type == "api":
                counters[capture].calls[name], counters[capture].calls_ns[name] = count, int(total_ns)
            else:
                counters[capture].launches[name] = times
        return (counters[capture].totals(like) for capture, like in self.captures.items())


def _call_name(call: Fields) -> str | None:
    return str(call.get("name", UNKNOWN)) if call.get("level") == "acl" else None
