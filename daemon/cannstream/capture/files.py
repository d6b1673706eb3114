"""The files of one data folder, followed together."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cannstream.capture.dictionaries import Bookmark, Dictionaries
from cannstream.capture.folder import Folder, is_settled
from cannstream.capture.follow import Cursor, Follower
from cannstream.capture.held import HeldFolder
from cannstream.capture.index import Extents
from cannstream.capture.losses import Loss, take_all
from cannstream.capture.outliers import Gap, NewestStamps
from cannstream.capture.records import Ints, Records, least
from cannstream.capture.slices import Listing, is_counter_file, list_slices
from cannstream.capture.stream import BLOCK_BYTES, Stream

# A long capture has many files. Listing them may take this share of the time at most, for each of a node's captures.
_LISTING_SHARE = 0.005


class Arrival(NamedTuple):
    """Something was read. Records come as written, so span edges are not paired."""

    size: int
    tag: str = ""
    records: Records | None = None


@dataclass(frozen=True, slots=True)
class Prefix:
    """The files as they stood at one time. It can be read any number of times, whatever is appended since."""

    streams: dict[str, Stream]
    cursors: dict[str, Cursor]
    bookmarks: dict[str, Bookmark]
    # The streams with each tag, in the order of their places.
    tagged: dict[str, list[Stream]]

    def fetch(self, tag: str, first_stamp: int, last_stamp: int) -> Iterator[Records]:
        """The records with this tag that overlap a range of stamps, in the order of their places."""
        for stream in self.tagged.get(tag, ()):
            for records in stream.fetch(first_stamp, last_stamp, self.cursors[stream.name].end):
                if (inside := records.overlapping(first_stamp, last_stamp)).places.size:
                    yield inside

    def changes_since(self, earlier: "Prefix", last_stamp: int) -> Iterator[tuple[str, Records]]:
        """The records that begin by `last_stamp` and may be in only one of two prefixes."""
        for name, cursor in self.cursors.items():
            stream, before = self.streams[name], earlier.cursors.get(name)
            if before and before.end == cursor.end:
                continue
            old_end, old_tail = (before.end, before.tail) if before else (0, 0)
            for records in stream.fetch(0, last_stamp, cursor.end, old_tail):
                new = records.first[records.places.searchsorted(old_end) :]
                if new.size and least(new) <= last_stamp:
                    yield stream.kind.tag, records.where((records.places >= old_end) & (records.first <= last_stamp))
            # The last record may have turned out to be the start of one and the rest of the next.
            if before and cursor.repairs != before.repairs:
                for end in (old_end, min(cursor.end, old_end + BLOCK_BYTES)):
                    for records in stream.fetch(0, last_stamp, end, old_tail):
                        yield stream.kind.tag, records.where(records.first <= last_stamp)

    def ahead_of(self, stamp: int) -> tuple[Ints, Ints, Ints]:
        """The first stamp, last stamp and size of each block with later stamps."""
        parts = [stream.index.ahead_of(stamp) for stream in self.streams.values()]
        first, last, size = (np.concatenate([np.zeros(0, np.int64), *(part[n] for part in parts)]) for n in range(3))
        return first, last, size

    def bytes_ahead_of(self, stamp: int) -> int:
        return sum([stream.index.bytes_ahead_of(stamp) for stream in self.streams.values()])


class CaptureFiles:
    """Indexes whatever is appended to a data folder, and keeps none of it in memory but the names."""

    def __init__(
        self, data: Folder, max_stamp: int, tick_ns: float, newest: NewestStamps, *, of_counters: bool = False
    ) -> None:
        """Counter files are followed apart from the rest, so that their stamps have no say in what the present is."""
        self._data, self._max_stamp, self._tick_ns, self._of_counters = data, max_stamp, tick_ns, of_counters
        self._losses: list[Loss] = []
        self.newest = newest
        # Set by the owner once the job has ended cleanly. No stamp up to it has strayed.
        self.end_stamp: int | None = None
        # Among the newest stamps, with whether the job has been seen to go on before each.
        self.gaps = dict.fromkeys(newest.gaps(tick_ns), False)
        self.dictionaries = Dictionaries(data)
        self.streams: dict[str, Stream] = {}
        self.listing = Listing({}, [], 0, [])
        self._followers: dict[str, Follower] = {}
        # Replaced when a stream is added, since prefixes share it.
        self._tagged: dict[str, list[Stream]] = {}
        self._listed_version: int | None = None
        self._next_listing = self._next_check = 0.0
        self._changed_since_check = True

    @property
    def last_stamp(self) -> int:
        return max([follower.last_stamp for follower in self._followers.values()], default=0)

    @property
    def newest_stamp(self) -> int:
        """The job's present: the last stamp, less any that seem to have strayed into the future."""
        doubted = (gap.before for gap, was_passed in self.gaps.items() if was_passed or gap == self.stray)
        return next(doubted, self.last_stamp)

    @property
    def stray(self) -> Gap | None:
        """The gap before the first stamp that is proven to have strayed."""
        after_end = (gap for gap in self.gaps if gap.beyond > (self.end_stamp or 0))
        return next((gap for gap in after_end if self.newest.is_proven(gap, self._tick_ns)), None)

    @property
    def whole_from(self) -> int:
        """The stamp before which some stream's slices are missing."""
        return max([each.index.first_stamp for each in self.streams.values() if each.slices[:1] != [0]], default=0)

    def take_losses(self) -> list[Loss]:
        streams = [each.losses for each in self._followers.values() if each.losses]
        return take_all(self._losses, self.dictionaries.losses, *streams)

    @property
    def written_ns(self) -> int:
        return max([follower.written_ns for follower in self._followers.values()], default=0)

    def drop_caches(self) -> None:
        """Let go of the records that are kept for a busy capture."""
        for follower in self._followers.values():
            follower.drop_caches()

    def trim_caches(self, sent_until: int) -> None:
        """Let go of most of them, while other captures have their turns."""
        for stream in self.streams.values():
            stream.trim_fresh(sent_until)

    @property
    def is_waiting(self) -> bool:
        """Whether a stream is held up, waiting for bytes that should be there."""
        return bool([follower for follower in self._followers.values() if follower.waiting_since is not None])

    def open_span_begins(self) -> list[int]:
        return [stamp for follower in self._followers.values() for stamp, _ in follower.open_edges.values()]

    def prefix(self) -> Prefix:
        cursors = {name: self._followers[name].cursor for name in sorted(self._followers)}
        return Prefix(self.streams, cursors, dict(self.dictionaries.bookmarks), self._tagged)

    def summary(self, watermark: int) -> dict[str, tuple[Cursor, Extents]]:
        """What `restore` takes."""
        cursors = self.prefix().cursors.items()
        return {name: (cursor, self.streams[name].index.summary(cursor.tail, watermark)) for name, cursor in cursors}

    def restore(self, streams: dict[str, tuple[Cursor, Extents]], bookmarks: dict[str, Bookmark]) -> Iterator[int]:
        for name, (cursor, extents) in streams.items():
            follower = self._add_stream(name, cursor)
            for extent, carried in extents:
                follower.stream.index.put(extent, carried)
                follower.last_stamp_before = max(follower.last_stamp_before, extent.last_stamp)
            follower.restore()
        self._list()
        yield from self.dictionaries.restore(bookmarks)

    def follow(self, now: float, *, finished: bool) -> Iterator[Arrival]:
        """Read and index all that is new. `finished` says that nothing more will be written."""
        thorough = finished or now >= self._next_check
        if thorough:
            self._next_check = now + 1
        modified_ns = self._data.status().st_mtime_ns
        # While the folder is as it was listed, no slice or marker has come or gone.
        probe = finished or modified_ns != self._listed_version
        self._changed_since_check |= probe
        if finished or (probe and now >= self._next_listing):
            began = time.process_time()
            self._list()
            self._next_listing = now + (time.process_time() - began) / _LISTING_SHARE
        has_grown, marked = False, self.listing.marked if modified_ns == self._listed_version else None
        for follower in self._followers.values():
            if thorough:
                follower.check_holes(marked, folder_changed=self._changed_since_check)
            for records, size in follower.follow(now, None if finished else marked, finished=finished):
                self.newest.add(follower.stream.name, records, follower.last_stamp)
                has_grown = True
                yield Arrival(size, follower.stream.kind.tag, records)
        if has_grown:
            former = {gap.beyond: (gap.before, was_passed) for gap, was_passed in self.gaps.items()}
            gaps = self.newest.gaps(self._tick_ns)
            self.gaps = {gap: former.get(gap.beyond, (gap.before, False)) != (gap.before, False) for gap in gaps}
        thorough &= self._changed_since_check
        for name in self.listing.dictionaries:
            yield from map(Arrival, self.dictionaries.follow(name, finished=finished, thorough=thorough))
        if thorough:
            self._changed_since_check = False

    def _list(self) -> None:
        modified_ns = self._data.status().st_mtime_ns
        self._listed_version = modified_ns if is_settled(modified_ns) else None
        self.listing = list_slices(self._data)
        for name in self.listing.not_plain[:1]:
            detail = "Links, FIFOs and devices among the slices are not read."
            self._losses.append(Loss("damaged", "not-plain", detail, name))
        for name in self.listing.streams.keys() - self.streams.keys():
            if is_counter_file(name) == self._of_counters:
                self._add_stream(name)
        for name, stream in self.streams.items():
            stream.slices = self.listing.streams.get(name, [])
            if stream.aging and isinstance(self._data, HeldFolder):
                self._data.hold_listed(stream)
            oldest = stream.place(stream.slices[0]) if stream.slices else self._followers[name].cursor.end
            if (start := stream.index.start) is not None and start < oldest:
                stream.forget(start, oldest)

    def _add_stream(self, name: str, cursor: Cursor | None = None) -> Follower:
        stream = self.streams[name] = Stream(name, self._data, self._max_stamp)
        same_tag = sorted([*self._tagged.get(stream.kind.tag, ()), stream], key=lambda each: each.name)
        self._tagged = self._tagged | {stream.kind.tag: same_tag}
        self._followers[name] = Follower(self.streams[name], self._data, cursor)
        return self._followers[name]
