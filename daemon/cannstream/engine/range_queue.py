"""Keeps the tables of published windows until analyzers take them.

Whatever is not there, after a restart, a late record or a long wait for a device's log, is read from the files again.
"""

from collections import deque
from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple

from cannstream.capture.records import LAST_STAMP
from cannstream.events.table import Table

# Besides its newest window, a queue holds this many rows, of about 30 bytes for the host and 110 for runs.
MAX_QUEUED_ROWS = 150_000


class TableRange(NamedTuple):
    """All events of some types in the stamps `(after, until]`, or all runs in the places `[after, until)`."""

    after: int
    until: int
    tables: Mapping[str, Table]
    is_deleted: bool = False


# Works out the first part of a range from the files.
ReadAgain = Callable[[int, int], Generator[None, None, TableRange]]


class RangeQueue:
    """Published ranges, in order and perhaps with gaps, cut down to the columns that analyzers read."""

    def __init__(self, needs: Mapping[str, set[str]]) -> None:
        self.needs = needs
        self._ranges: deque[TableRange] = deque()
        # The position up to which analyzers may go, and the one that the next tick will allow.
        self.watermark = self._next_watermark = 0

    def tick(self, published: int, *, at_once: bool) -> None:
        self.watermark, self._next_watermark = published if at_once else self._next_watermark, published

    def add(self, new: TableRange) -> None:
        self.drop(new.after + 1, LAST_STAMP)
        while self._rows() > MAX_QUEUED_ROWS or len(self._ranges) > 1024:
            self._ranges.popleft()
        tables = {name: table.only(self.needs[name]) for name, table in new.tables.items() if name in self.needs}
        self._ranges.append(new._replace(tables=tables))

    def put_back(self, rest: TableRange) -> None:
        self._ranges.appendleft(rest)

    def drop(self, first: int, last: int) -> None:
        if self._ranges and self._ranges[-1].until >= first:
            self._ranges = deque(each for each in self._ranges if each.until < first or each.after >= last)

    @property
    def due_until(self) -> int:
        """The watermark, or further if the next `add` would drop ranges."""
        return max(self.watermark, self._ranges[len(self._ranges) // 2].until if self._rows() > MAX_QUEUED_ROWS else 0)

    def take(self, after: int, limit: int, read_again: ReadAgain) -> Generator[None, None, TableRange]:
        """As much as is at hand from `after` on, up to the end of the range that holds `limit`."""
        ranges = self._ranges
        while ranges and ranges[0].after < after:
            ranges.popleft()
        if not ranges or ranges[0].after > after:
            return (yield from read_again(after, min(limit, ranges[0].after) if ranges else limit))
        parts = [ranges.popleft()]
        while ranges and ranges[0].after == parts[-1].until < limit:
            parts.append(ranges.popleft())
        by_type = {name: [part.tables[name] for part in parts if name in part.tables] for name in self.needs}
        return TableRange(after, parts[-1].until, {name: Table.join(some) for name, some in by_type.items() if some})

    def _rows(self) -> int:
        return sum(len(table) for each in self._ranges for table in each.tables.values())
