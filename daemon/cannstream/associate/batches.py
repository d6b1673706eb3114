"""Batch ids: how often a stream's task ids had wrapped. A task's batch is counted from the stream's flip records.

The device writes its own record of them only at stop. But a stream runs its tasks in order, so its task ids fall from
high to low exactly where they wrap. Each such fall is matched with a flip on the host, and parts two batches though the
clocks have drifted. Time decides only across lost logs, and gives the first guess where a stream was destroyed (see
`reuse`).
"""

from bisect import bisect_right, insort
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from cannstream.associate.placement import FLIP_TASK, only_tasks
from cannstream.associate.window import Source, Traits
from cannstream.capture.records import LAST_PLACE, LAST_STAMP, Ints, Records
from cannstream.events.arrays import differs_from_previous, extremes, stable_order, unique

MAX_FLIPS = 200_000
# Each race is decided by reading the tracks before it.
MAX_RACES = 4096
# A flip loses the race for id 0 by microseconds. Tasks older than this keep their batch.
RACE_NS = 10**9

_DESTROYED = 0xFFFF
# How far a run may be stamped before its task.
TOLERANCE_NS = 250_000_000
_LONGEST_QUEUE_NS = 60 * 10**9
_HALF_OF_IDS = 0x8000
# Enough to link again the runs that a pruned capture keeps.
_KEPT_WRAPS = 1024
# Stands for the last task id of a stream whose log has a gap.
LOST = -1


class Flip(NamedTuple):
    """Marks where a stream's task ids wrapped, or where the stream was destroyed."""

    stamp: int
    place: int
    # Its own task id, or 0 if it cannot have lost the race.
    task: int
    # The new batch begins after this stamp and place.
    after_stamp: int
    after_place: int
    destroyed: bool = False


def stream_keys(records: Records) -> Ints:
    keys: Ints = records["device"].astype(np.int64) << 16 | records["stream"]
    return keys


def by_stream(streams: Ints, wanted: Container[int] | None = None) -> Iterator[tuple[int, Ints]]:
    """Each stream with its rows, in order. It costs one sort, however many streams there are."""
    if not len(streams) or (wanted is not None and not wanted):
        return
    order = stable_order(streams)
    (starts,) = differs_from_previous(streams[order]).nonzero()
    bounds = pairwise([*starts.tolist(), len(order)])
    for stream, (start, end) in zip(streams[order[starts]].tolist(), bounds, strict=True):
        if wanted is None or stream in wanted:
            yield stream, order[start:end]


def flips_in(tracks: Records) -> Iterator[tuple[int, Flip]]:
    flips = tracks.where(tracks["task_type"] == FLIP_TASK)
    columns = (stream_keys(flips), flips["stamp"], flips.places, flips["task"])
    for stream, stamp, place, word in zip(*(column.tolist() for column in columns), strict=True):
        destroyed = word >> 16 == _DESTROYED
        yield stream, Flip(stamp, place, 0 if destroyed else word & 0xFFFF, stamp, LAST_PLACE, destroyed)


@dataclass(frozen=True, slots=True)
class Batches:
    """By device and stream. It is never changed: `adding` and the others give a new one."""

    flips: Mapping[int, list[Flip]] = field(default_factory=dict)
    # The number of flips that are older than any record still on disk.
    folded: Mapping[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self.flips.values()))

    def ids(self, tracks: Records, traits: Traits) -> tuple[Ints, Ints]:
        """The batch id and task id of each track record."""
        words = tracks["task"].astype(np.int64)
        if not traits.v6 and not traits.counts_flips:
            return words >> 16, words & 0xFFFF
        if traits.v6 or not self.flips or not len(words):
            return np.zeros(len(words), np.int64), words if traits.v6 else words & 0xFFFF
        streams, earliest = stream_keys(tracks), extremes(tracks["stamp"])[0]
        present = unique(streams)
        flips = {stream: self.flips.get(stream, ()) for stream in present.tolist()}
        counts = np.array([self.folded.get(stream, 0) + len(own) for stream, own in flips.items()], np.int64)
        batches = counts[present.searchsorted(streams)]
        # Most tasks come after every flip of their stream.
        unsure = {stream for stream, own in flips.items() if own and own[-1].after_stamp >= earliest}
        for stream, rows in by_stream(streams, unsure):
            passed = _passed(self.flips[stream], tracks["stamp"][rows], tracks.places[rows])
            batches[rows] = self.folded.get(stream, 0) + passed
        return batches, words & 0xFFFF

    def adding(self, new: Iterable[tuple[int, Flip]]) -> "Batches":
        changed: dict[int, list[Flip]] = {}
        for stream, flip in new:
            if stream not in changed:
                changed[stream] = list(self.flips.get(stream, ()))
            insort(changed[stream], flip)
        return Batches({**self.flips, **changed}, self.folded) if changed else self

    def racing(self, first_stamp: int, last_stamp: int, traits: Traits) -> list[tuple[int, int]]:
        """The stream and position of each flip whose race may be changed by track records in this range."""
        reach = int(RACE_NS / traits.tick_ns)
        return [
            (stream, at)
            for stream, flips in self.flips.items()
            for at, flip in enumerate(flips)
            if flip.task and flip.stamp >= first_stamp and flip.stamp - reach <= last_stamp
        ][-MAX_RACES:]

    def deciding(self, stream: int, at: int, source: Source, traits: Traits) -> "Batches":
        """Go back from a flip while the stream's task ids are below its own: those tasks took their ids after it."""
        flip = self.flips[stream][at]
        oldest = max(flip.stamp - int(RACE_NS / traits.tick_ns), 0)
        start = (oldest, LAST_PLACE)
        for first in (max(flip.stamp - int(1e6 / traits.tick_ns), oldest), oldest):
            if ends := list(_ends_of_old_batch(source.fetch("task_track", first + 1, flip.stamp), stream, flip.task)):
                start = max(ends)
                break
        if start == flip[3:5]:
            return self
        flips = self.flips[stream].copy()
        flips[at] = flip._replace(after_stamp=start[0], after_place=start[1])
        return Batches({**self.flips, stream: flips}, self.folded)

    def first_difference(self, earlier: "Batches") -> int:
        """No task before this stamp had another batch in `earlier`."""
        first = LAST_STAMP
        for stream, flips in self.flips.items():
            if flips is not (former := earlier.flips.get(stream, [])) and (changed := set(flips) - set(former)):
                # A later flip may reach back past a new one, and its number has grown.
                since = min(changed).stamp
                first = min(first, *(flip.after_stamp for flip in (*flips, *former) if flip.stamp >= since))
        return first

    def folding(self, stamp: int, spared: set[int]) -> "Batches":
        """Keep only a count of the flips before `stamp`, but for the spared streams."""
        flips, folded = dict(self.flips), dict(self.folded)
        for stream in self.flips.keys() - spared:
            flips[stream] = [flip for flip in self.flips[stream] if flip.stamp >= stamp]
            folded[stream] = folded.get(stream, 0) + len(self.flips[stream]) - len(flips[stream])
        return Batches(flips, folded)


def _ends_of_old_batch(parts: Iterable[Records], stream: int, task: int) -> Iterator[tuple[int, int]]:
    for tracks in map(only_tasks, parts):
        older = tracks.where((stream_keys(tracks) == stream) & (tracks["task"] & 0xFFFF >= task))
        if len(older):
            stamp = older["stamp"].max()
            yield int(stamp), int(older.places[older["stamp"] == stamp].max())


def _passed(flips: list[Flip], stamps: Any, places: Ints) -> Ints:
    """How many of the flips each task comes after."""
    starts, earliest = [], (LAST_STAMP, LAST_PLACE)
    for flip in reversed(flips):
        earliest = min(earliest, flip[3:5])
        starts.append(earliest)
    after_stamps, after_places = np.array(starts[::-1], np.int64).reshape(-1, 2).T
    passed: Ints = np.searchsorted(after_stamps, stamps, "left")
    tied_until = np.searchsorted(after_stamps, stamps, "right")
    for row in np.flatnonzero(tied_until > passed).tolist():
        passed[row] += np.searchsorted(after_places[passed[row] : tied_until[row]], places[row], "left")
    return passed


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
        new = list(map(Wrap, places[falls].tolist(), stamps[falls].tolist()))
        if last_tasks.get(stream, LOST) == LOST:
            # After lost logs, a low id is as good as a fall.
            fell = stream in last_tasks and bool(ids[0] < _HALF_OF_IDS)
            new.insert(0, Wrap(int(places[rows[0]]), int(stamps[rows[0]]), fell))
        last_tasks[stream] = int(ids[-1])
        if new:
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
    by_fall = last_of(np.array(list(matches), np.int64), np.array(list(matches.values()), np.int64), places)
    by_reuse = last_of(np.flatnonzero(destroyed), flip_stamps[destroyed], stamps)
    by_time = last_of(np.flatnonzero(unmatched), flip_stamps[unmatched], stamps - waited)
    return np.maximum(by_fall, np.maximum(by_reuse, by_time))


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
