"""Tells a record with a stamp far in the future from the first records after a pause.

Either leaves a gap among the newest stamps. After a pause, all that is written next lies beyond the gap. After a stray
record, the job goes on before it. No record is dropped, so a wrong guess costs no event.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cannstream.capture.records import SPAN, Records

GAP_NS = 10 * 10**9
# Threads report out of order by far less. Older records are replayed ones, which prove nothing.
_DISORDER_NS = 10**9
# With this many distinct stamps beyond a gap, they are taken for the present, and all that follows is late.
MAX_STRAYS = 16
# Up to this many stamps are quicker to sort than to narrow down.
_SHORT = 1024


class Gap(NamedTuple):
    """Two stamps with none between them."""

    before: int
    beyond: int


@dataclass(slots=True)
class NewestStamps:
    """Of one data folder. Adding records a second time changes nothing, so it need not be saved in step with them."""

    highest: dict[str, list[int]] = field(default_factory=dict)
    last_written: dict[str, int] = field(default_factory=dict)

    def add(self, stream: str, records: Records, last_stamp: int) -> None:
        """Stamps above the stream's `last_stamp` are of records that were torn, or are not yet whole spans."""
        stamps = np.maximum(records.first, records.last) if records.rows.dtype is SPAN else records.first
        # The highest are no lower than the last few, unless some of those are left out below.
        if len(stamps) > _SHORT and 0 < min(tail := stamps[-MAX_STRAYS:].tolist()) <= max(tail) <= last_stamp:
            stamps = stamps[stamps >= min(tail)]
        ordered = stamps.copy()
        ordered.sort()
        if ordered.size and not (ordered.item(0) > 0 and ordered.item(-1) <= last_stamp):
            stamps, ordered = (each[(each > 0) & (each <= last_stamp)] for each in (stamps, ordered))
        if stamps.size:
            highest = sorted({*self.highest.get(stream, ()), *ordered[-MAX_STRAYS:].tolist(), last_stamp})
            self.highest[stream] = highest[: bisect_right(highest, last_stamp)][-MAX_STRAYS:]
            self.last_written[stream] = stamps.item(-1)

    def gaps(self, tick_ns: float) -> list[Gap]:
        stamps = sorted(set().union(*self.highest.values()))[-MAX_STRAYS:]
        return [Gap(before, beyond) for before, beyond in pairwise(stamps) if (beyond - before) * tick_ns > GAP_NS]

    def is_proven(self, gap: Gap, tick_ns: float) -> bool:
        """Whether a file went on from where it was, after a record beyond the gap. Any reading of it finds that."""
        written = ((own, self.last_written.get(name, 0)) for name, own in self.highest.items() if own)
        return any(own[-1] >= gap.beyond > last >= own[0] - _DISORDER_NS / tick_ns for own, last in written)
