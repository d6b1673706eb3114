"""Gives device runs their tasks: the recent ones from memory, and any others by reading the host files again."""

from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from cannstream.associate import late
from cannstream.associate.batches import by_stream, stream_keys
from cannstream.associate.links import Tasks, slots
from cannstream.associate.placement import only_tasks
from cannstream.associate.reuse import DoubtfulRuns, LoggedRuns
from cannstream.capture.device_log import streams_and_tasks
from cannstream.capture.info import Clock
from cannstream.capture.records import LAST_STAMP, Ints, Records
from cannstream.capture.stream import Stream
from cannstream.engine import windows
from cannstream.engine.capture_reader import Snapshot
from cannstream.events.arrays import extremes
from cannstream.events.table import Table

_MAX_RECENT = 100_000
# A distinct list of tensors takes kilobytes, so where launches seldom share a shape, fewer tasks are kept.
_TASKS_FOR_A_SHAPE = 6
_MAX_OLDER = 200_000
_MAX_ABSENT = 100_000
_MAX_RANGES = 32
_QUEUE_NS = 10**9
# Tasks this close together are worked out in one go.
_NEARBY_NS = 10**7


class Published(NamedTuple):
    """The host's side, as runs are linked to it."""

    snapshot: Snapshot
    watermark: int
    # The first and last stamp of each stream's track records.
    extents: Mapping[int, late.Range]


class DeviceLog(NamedTuple):
    """One device's log, for a look at the runs before those that are being linked."""

    stream: Stream
    clock: Clock
    expanded: bool

    def read(self, host: Clock, since: int, last_place: int) -> LoggedRuns:
        """The runs up to a place, from the blocks that reach a host stamp."""
        first = self.clock.stamp_at(host.at(since)) - 1
        blocks = self.stream.index.overlapping(first, LAST_STAMP, 0, last_place + 1)
        parts = self.stream.fetch(0, LAST_STAMP, blocks[-1].end, blocks[0].start) if blocks else ()
        runs = Records.join(
            "api_event", [part.where((part.places <= last_place) & (part.last >= first)) for part in parts]
        )
        streams, tasks = streams_and_tasks(runs, expanded=self.expanded)
        own = slots(streams, np.zeros_like(tasks), tasks, runs["request"].astype(np.int64))
        return LoggedRuns(runs.places, own, host.stamps_at(self.clock.wall_ns(runs.first)))


class TaskLookup:
    """Finds a run's task however long ago that was sent, in bounded memory."""

    def __init__(self, *, with_batches: bool) -> None:
        self._with_batches = with_batches
        self.clear()

    def clear(self) -> None:
        self._recent: deque[Tasks] = deque()
        self._recent_weight = 0
        self._older: list[Tasks] = []
        # Track records that give no task, or were looked for in vain, by device.
        self._absent: set[tuple[int, int]] = set()
        # By device, the stamp from which its next runs are likely to look among the recent tasks.
        self._since: dict[int, int] = {}

    def remember(self, table: Table) -> None:
        self._recent.append(Tasks.of(table, with_batches=self._with_batches))
        self._recent_weight += _weight(self._recent[-1])
        while self._recent_weight - _weight(self._recent[0]) > _MAX_RECENT:
            self._recent_weight -= _weight(self._recent.popleft())

    def drop_passed(self, devices: Iterable[int]) -> None:
        """Let go of the recent tasks that the logs of all these devices have left behind."""
        since = min((self._since.get(device, 0) for device in devices), default=0)
        while self._recent and self._recent[0].stamps[-1] < since:
            self._recent_weight -= _weight(self._recent.popleft())

    def forget(self, first: int, last: int) -> None:
        """The tasks in this range of stamps have changed."""

        def unchanged(parts: Iterable[Tasks]) -> Iterator[Tasks]:
            for tasks in parts:
                if tasks.stamps[-1] < first or tasks.stamps[0] > last:
                    yield tasks
                elif len(rows := np.flatnonzero((tasks.stamps < first) | (tasks.stamps > last))):
                    yield tasks.take(rows).compact()

        self._recent = deque(unchanged(self._recent))
        self._recent_weight = sum(map(_weight, self._recent))
        self._older = list(unchanged(self._older))
        self.forget_absent()

    def forget_absent(self) -> None:
        """Tasks that were looked for in vain may be there now."""
        self._absent.clear()

    def link(
        self, published: Published, device: int, runs: LoggedRuns, latest: int, log: DeviceLog
    ) -> Generator[None, None, tuple[Tasks, Ints]]:
        """Tasks, and each run's row among them. No task after the stamp `latest` is looked for."""
        view, wanted = published.snapshot.view, runs.slots
        doubtful = DoubtfulRuns(runs, device, view.batches, view.traits.tick_ns)
        if len(doubtful.rows):
            witnesses, started = doubtful.witnesses(partial(log.read, view.clock))
            candidates = doubtful.wanted(witnesses)
            earliest = np.full(len(candidates), started.min())
            tasks, *_ = yield from self._find(published, device, candidates, earliest, latest)
            wanted = doubtful.decide(tasks, witnesses, started)
        tasks, rows, absent = yield from self._find(published, device, wanted, runs.started, latest)
        # Not so the other candidates, which may be launched yet.
        self._absent.update((device, record) for record in absent.tolist())
        return tasks, rows

    def _find(
        self, published: Published, device: int, wanted: Ints, started: Ints, latest: int
    ) -> Generator[None, None, tuple[Tasks, Ints, Ints]]:
        """With the track records that were looked for in vain."""
        snapshot, extents = published.snapshot, published.extents
        tick_ns = snapshot.view.traits.tick_ns
        since, self._since[device] = (stamp - int(_QUEUE_NS / tick_ns) for stamp in extremes(started))
        if sum(map(len, self._older)) > _MAX_OLDER or len(self._absent) > _MAX_ABSENT:
            self._older, self._absent = [], set()
        recent = [tasks for tasks in self._recent if tasks.stamps[-1] >= since and tasks.stamps[0] <= latest]
        tasks = _of_device([*self._older, *recent], device)
        rows, has_record = tasks.find(wanted, started)
        missing = np.unique(wanted[~has_record] >> 16)
        missing = missing[np.array([(device, record) not in self._absent for record in missing.tolist()], bool)]
        if not len(missing):
            return tasks, rows, missing
        stamps: list[Ints] = []
        for stream, own in by_stream(missing >> 32):
            if extent := extents.get(device << 16 | stream):
                stamps += self._locate(snapshot, device << 16 | stream, missing[own], extent[0], min(extent[1], latest))
                yield
        for first, last in ranges_around(np.concatenate([missing[:0], *stamps]), tick_ns):
            for outcome in windows.each_window(snapshot, first - 1, last, lambda e: e.outcome(["task"], Counter())):
                if table := outcome.tables.get("task"):
                    found = Tasks.of(table, with_batches=self._with_batches)
                    own = np.flatnonzero(
                        np.isin(found.numbers["slot"] >> 16, missing) & (found.numbers["device"] == device)
                    )
                    self._older += [found.take(own).compact()] if len(own) else []
                yield
        tasks = _of_device([*self._older, *recent], device)
        rows, has_record = tasks.find(wanted, started)
        return tasks, rows, np.unique(wanted[~has_record] >> 16)

    def _locate(self, snapshot: Snapshot, stream: int, records: Ints, first: int, last: int) -> Iterator[Ints]:
        """The stamps of one stream's track records, looking back from `last` in longer and longer strides."""
        view = snapshot.view
        stride = int(_QUEUE_NS / view.traits.tick_ns)
        while len(records) and last >= first:
            found = []
            for tracks in view.source.fetch("task_track", max(first, last - stride), last):
                tracks = tracks.where(stream_keys(tracks) == stream)
                batches, ids = view.batches.ids(tracks, view.traits)
                own = slots(stream_keys(tracks), batches * self._with_batches, ids, 0) >> 16
                found.append(own)
                yield only_tasks(tracks.where(np.isin(own, records)))["stamp"]
                # The stream's earlier batches cannot have them.
                if self._with_batches and len(own) and (batches & 0xFFFF).min() < (records >> 16 & 0xFFFF).min():
                    first = max(first, last - stride)
            records = np.setdiff1d(records, np.concatenate([records[:0], *found]))
            last, stride = last - stride - 1, stride * 4


def _weight(tasks: Tasks) -> int:
    return max(len(tasks), _TASKS_FOR_A_SHAPE * tasks.shape_count)


def _of_device(parts: list[Tasks], device: int) -> Tasks:
    owns = (part.numbers["device"] == device for part in parts)
    return Tasks.join([p if own.all() else p.take(np.flatnonzero(own)) for p, own in zip(parts, owns, strict=True)])


def ranges_around(stamps: Ints, tick_ns: float) -> list[late.Range]:
    """A few ranges that hold all these stamps, and little else."""
    if not len(stamps):
        return []
    stamps = np.unique(stamps)
    gaps = np.diff(stamps)
    cuts = np.sort(np.argsort(gaps)[-_MAX_RANGES:])
    cuts = cuts[gaps[cuts] > _NEARBY_NS / tick_ns]
    return list(zip(stamps[np.append(0, cuts + 1)].tolist(), stamps[np.append(cuts, -1)].tolist(), strict=True))
