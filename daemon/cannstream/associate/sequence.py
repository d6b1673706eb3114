"""Each group's count of collectives, which gives `seq`.

The counts are kept at a few marks in time, closer together near the present. The counts at any other stamp are found by
reading from the nearest mark.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from cannstream.capture.records import Ints

MAX_GROUPS = 4096
_MARKS = 24

Counts = Counter[int]


@dataclass(slots=True)
class CollectiveCounts:
    """The marks: stamps in order, each with every group's count by then."""

    stamps: list[int] = field(default_factory=lambda: [0])
    # Of the collectives that began up to each stamp. A counter is never changed once it is here.
    counts: list[Counts] = field(default_factory=lambda: [Counter()])

    def copy(self) -> "CollectiveCounts":
        return CollectiveCounts(self.stamps.copy(), self.counts.copy())

    def at(self, stamp: int) -> Counts | None:
        """The counts at a stamp, if they are known without reading."""
        at = bisect_right(self.stamps, stamp) - 1
        if self.stamps[at] == stamp or at == len(self.stamps) - 1 or self.counts[at] == self.counts[at + 1]:
            return self.counts[at]
        return None

    def around(self, stamp: int) -> tuple[int, int]:
        at = bisect_right(self.stamps, stamp)
        return self.stamps[at - 1], self.stamps[at]

    def mark(self, stamp: int, counts: Counts) -> None:
        at = bisect_left(self.stamps, stamp)
        end = at + (self.stamps[at : at + 1] == [stamp])
        self.stamps[at:end], self.counts[at:end] = [stamp], [counts]

    def cut(self, stamp: int, counts: Counts) -> None:
        """Make this the last mark."""
        at = bisect_left(self.stamps, stamp)
        self.stamps[at:], self.counts[at:] = [stamp], [counts]

    def shift(self, begins: Ints, groups: list[int], sign: int) -> None:
        """Add or take away collectives, given in order of begin, at every mark that they precede."""
        for at, preceding in enumerate(np.searchsorted(begins, self.stamps, "right").tolist()):
            if preceding:
                change = Counter(groups[:preceding])
                self.counts[at] = bounded(self.counts[at] + change if sign > 0 else self.counts[at] - change)

    def thin(self) -> None:
        while len(self.stamps) > _MARKS:
            stamps, now = self.stamps, self.stamps[-1]
            at = min(range(1, len(stamps) - 1), key=lambda n: (stamps[n + 1] - stamps[n - 1]) / (now - stamps[n]))
            del self.stamps[at], self.counts[at]


def number(groups: list[int], before: Counts) -> tuple[Ints, Counts]:
    """The place of each collective in its group, and the counts after them."""
    counts, seqs = before.copy(), []
    for group in groups:
        seqs.append(counts[group])
        counts[group] += 1
    return np.array(seqs, np.int64), bounded(counts)


def bounded(counts: Counts) -> Counts:
    return counts if len(counts) <= MAX_GROUPS else Counter(dict(list(counts.items())[:MAX_GROUPS]))
