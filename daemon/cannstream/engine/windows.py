"""Cuts a range of time into windows that are quick to work out, and keeps count of the collectives across them."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from cannstream.associate.collectives import CollectiveCounts, CollectiveRecords, Counts, bounded
from cannstream.associate.evaluate import Evaluation
from cannstream.associate.window import Overfull
from cannstream.capture.losses import SliceGone
from cannstream.engine.capture_reader import Snapshot

T = TypeVar("T")

WINDOW_BYTES = 8 << 20


def first_window(
    snapshot: Snapshot, after: int, limit: int, work: Callable[[Evaluation], T], scale: int = 1
) -> tuple[int, T]:
    """Do `work` on the first window of `(after, limit]`. Returns where that ends, and the result."""
    until, most = limit, scale * WINDOW_BYTES
    # A small rest would cost as much in calls as a whole window, so it is not split off.
    if snapshot.prefix.bytes_ahead_of(after) > most + WINDOW_BYTES // 2:
        _, lasts, sizes = snapshot.prefix.ahead_of(after)
        if sizes[lasts <= limit].sum() > most + WINDOW_BYTES // 2:
            order = np.argsort(lasts)
            until = int(lasts[order[np.searchsorted(np.cumsum(sizes[order]), most)]])
    while True:
        try:
            return until, work(Evaluation(snapshot.view, after, until))
        except Overfull as overfull:
            until = overfull.middle
        except SliceGone:
            continue


def each_window(snapshot: Snapshot, after: int, limit: int, work: Callable[[Evaluation], T]) -> Iterator[T]:
    while after < limit:
        after, result = first_window(snapshot, after, limit, work)
        yield result


def count_on(snapshot: Snapshot, counts: Counts, after: int, until: int) -> Counts:
    """Each group's collectives up to `until`, given those up to `after`."""
    narrowed = replace(snapshot, view=replace(snapshot.view, source=CollectiveRecords(snapshot.view.source)))
    while after < until:
        # Most of a window's bytes are not read, so it can be larger.
        after, groups = first_window(narrowed, after, until, lambda evaluation: evaluation.collectives.groups, scale=4)
        counts = bounded(counts + Counter(groups))
    return counts


def counts_at(
    snapshot: Snapshot, marks: CollectiveCounts, stamp: int, deleted_until: int
) -> Generator[None, None, Counts]:
    """Each group's collectives up to a stamp, counted from the nearest mark across records that are still on disk."""
    if (counts := marks.at(stamp)) is not None:
        return counts
    earlier, later = marks.around(stamp)
    backwards = deleted_until <= stamp and (earlier < deleted_until or later - stamp < stamp - earlier)
    between: Counts = Counter()
    after, until = (stamp, later) if backwards else (earlier, stamp)
    for groups in each_window(snapshot, after, until, lambda evaluation: evaluation.collectives.groups):
        between.update(groups)
        yield
    mark = marks.at(later if backwards else earlier) or Counter()
    counts = bounded(mark - between if backwards else mark + between)
    marks.mark(stamp, counts)
    return counts
