"""Which batch of its stream a device run belongs to, without the device's own record of wraps.

A stream runs its tasks in order, so its task ids fall from high to low exactly where they wrap. Each such fall is
matched with a flip on the host, and parts two batches though the clocks have drifted. Time decides only where there is
no fall to go by: for a stream that was destroyed and reused, and across device logs that were lost.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from cannstream.associate.batches import Flip, by_stream
from cannstream.capture.records import Ints

# How far a run may be stamped before its task.
TOLERANCE_NS = 250_000_000
_LONGEST_QUEUE_NS = 60 * 10**9
_HALF_OF_IDS = 0x8000
_KEPT_WRAPS = 32
# Stands for the last task id of a stream whose log has a gap.
LOST = -1


class Wrap(NamedTuple):
    """The first run after a fall: its place in the device log, and its start in host stamps."""

    place: int
    stamp: int
    # False for a stream's first run after no log or a lost one, where only time can tell how far it has come.
    fell: bool = True


def note_wraps(
    streams: Ints, tasks: Ints, places: Ints, stamps: Ints, last_tasks: dict[int, int], wraps: dict[int, list[Wrap]]
) -> None:
    """Add the falls in the next runs of a log. A graph's replay falls back too, but never by half of all ids."""
    for stream, rows in by_stream(streams):
        ids = tasks[rows]
        falls = rows[np.diff(ids, prepend=last_tasks.get(stream, 0)) < -_HALF_OF_IDS][-_KEPT_WRAPS:]
        if last_tasks.get(stream, LOST) == LOST:
            # After lost logs, a low id is as good as a fall.
            fell = stream in last_tasks and bool(ids[0] < _HALF_OF_IDS)
            wraps[stream] = [*wraps.get(stream, ()), Wrap(int(places[rows[0]]), int(stamps[rows[0]]), fell)][
                -_KEPT_WRAPS:
            ]
        last_tasks[stream] = int(ids[-1])
        if len(falls):
            new = map(Wrap, places[falls].tolist(), stamps[falls].tolist())
            wraps[stream] = [*wraps.get(stream, ()), *new][-_KEPT_WRAPS:]


def flips_passed(flips: list[Flip], wraps: list[Wrap], tasks: Ints, places: Ints, stamps: Ints, tick_ns: float) -> Ints:
    """For each run of one stream, how many of its flips came before its task."""
    tolerance = int(TOLERANCE_NS / tick_ns)
    matches = _match(flips, wraps, tolerance)
    flip_stamps = np.array([flip.stamp for flip in flips], np.int64)
    destroyed = np.array([flip.destroyed for flip in flips], bool)
    unmatched = ~destroyed
    unmatched[list(matches)] = False

    def last_of(numbers: Ints, thresholds: Ints, values: Ints) -> Ints:
        passed: Ints = np.append(0, numbers + 1)[np.searchsorted(thresholds, values, "right")]
        return passed

    # With no fall seen, a high id may still be queued from before the flip, and a low one cannot be.
    waited = np.where(tasks < _HALF_OF_IDS, tolerance, int(_LONGEST_QUEUE_NS / tick_ns))
    passed: Ints = np.maximum.reduce(
        [
            last_of(np.array(list(matches), np.int64), np.array(list(matches.values()), np.int64), places),
            last_of(np.flatnonzero(destroyed), flip_stamps[destroyed], stamps),
            last_of(np.flatnonzero(unmatched), flip_stamps[unmatched], stamps - waited),
        ]
    )
    return passed


def _match(flips: list[Flip], wraps: list[Wrap], tolerance: int) -> dict[int, int]:
    """The place of each wrap, by the position of its flip."""
    positions = [at for at, flip in enumerate(flips) if not flip.destroyed]
    stamps = [flips[at].stamp for at in positions]
    matches, unused, lead = {}, 0, 0
    for wrap in wraps:
        latest = bisect_right(stamps, wrap.stamp - lead + (tolerance if wrap.fell else -tolerance)) - 1
        if latest < unused:
            continue
        if not wrap.fell:
            matches[positions[latest]], unused = wrap.place, latest + 1
            continue
        # Flips that time cannot tell apart are taken in order. Any before those had their runs in lost logs.
        chosen = max(unused, bisect_right(stamps, min(stamps[latest], wrap.stamp - lead) - tolerance, hi=latest))
        matches[positions[chosen]] = wrap.place
        # A device can run behind its host for many reasons, but ahead only by drift.
        unused, lead = chosen + 1, min(wrap.stamp - stamps[chosen], 0)
    return matches
