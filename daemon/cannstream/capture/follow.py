"""Follows one stream as it grows: through appends, half-written records, damage, and from slice to slice.

A slice is left behind once its `.done` marker agrees with its size. Where the files look unfinished instead (a slice
is missing, has no marker, or holds zeros), the follower waits a moment, then goes on and remembers the hole. If the
missing bytes turn up after all, it raises `Rewritten`.
"""

import zlib
from bisect import bisect_right
from collections.abc import Container, Generator, Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from cannstream.capture.decode import Decoded, OpenEdges
from cannstream.capture.folder import Folder, Version
from cannstream.capture.losses import FilledIn, Loss, Rewritten
from cannstream.capture.records import OFFSET_MASK, Records
from cannstream.capture.slices import closed_size
from cannstream.capture.stream import BLOCK_BYTES, MAX_SLICE_BYTES, Stream, block_of, cut_block, freed_at

HOLE_WAIT_SECONDS = 2.0
MAX_OPEN_EDGES = 1024
# Older holes are no longer watched for data that comes late.
_MAX_HOLES = 64
# The last block is decoded again each time it grows, so it is closed early.
_TAIL_BYTES = 64 << 10
_ZEROS = bytes(32)
_NO_BYTES = memoryview(b"")


class Cursor(Struct, frozen=True):
    """How far a stream has been read. The block from `tail` to `end` may still grow."""

    tail: int
    end: int
    checksum: int = 0
    # As they stood at `tail`.
    open_edges: OpenEdges = field(default_factory=dict)
    # How often damage was stepped over.
    repairs: int = 0
    # In the slice at the cursor.
    damaged_bytes: int = 0
    closed: bool = False
    # The holes: ranges of places that were passed while missing or zero. Checkpoints store them under this name.
    doubts: tuple[tuple[int, int], ...] = ()


class Follower:
    """Reads each byte of a stream once, and reports those that it had to pass over."""

    def __init__(self, stream: Stream, data: Folder, cursor: Cursor | None = None) -> None:
        self.stream = stream
        self.cursor = cursor or Cursor(stream.place(0), stream.place(0))
        self.open_edges = self.cursor.open_edges
        # The block at the cursor is apart, since its last record may turn out to be torn.
        self.last_stamp_before = self.last_stamp = 0
        # When the slice that last grew was written, in Unix nanoseconds.
        self.written_ns = 0
        self.waiting_since: float | None = None
        self._data = data
        self.losses: list[Loss] = []
        self._version: Version | None = None
        self._now = 0.0
        self._finished = self._has_caught_up = False
        self._reported_rest = 0
        # Those of the block at the cursor, while the capture is busy. To compare them is quicker than a checksum.
        self._tail_bytes = _NO_BYTES

    def drop_caches(self) -> None:
        self.stream.fresh, self._tail_bytes = {}, _NO_BYTES

    def restore(self) -> None:
        """Index the block at the cursor, which a summary leaves out."""
        cursor, self.last_stamp = self.cursor, self.last_stamp_before
        try:
            data = self.stream.read(cursor.tail, cursor.end - cursor.tail)
        except FileNotFoundError:
            return
        self._verify(data)
        self._index(self.stream.decode(data, cursor.tail).records, len(data))

    def follow(self, now: float, marked: Container[str] | None, *, finished: bool) -> Iterator[tuple[Records, int]]:
        """Index what is new, and yield its records as written, with their size. `finished`: no more will come.

        `marked` has the slices with a marker, or is None if the folder has changed since it was listed.
        """
        self._now, self._finished = now, finished
        while True:
            number = self.stream.slice_of(self.cursor.tail)
            if freed := freed_at(self.stream.freed, number):
                self.open_edges = freed.open_edges
                self._start_block(self.stream.place(freed.end))
                continue
            # Looked up first: once there is a next slice, this one has all its bytes.
            following = self._slice_after(number, probe=marked is None)
            version = self._data.version(name := self.stream.file_at(self.cursor.tail))
            try:
                if version and version != self._version:
                    if not (yield from self._read_slice(version)):
                        return
                    if marked is None or name in marked:
                        self._note_if_closed()
            except FileNotFoundError:
                version = None
            if following is None:
                if finished and version:
                    self._report_rest(version)
                self.waiting_since, self._has_caught_up = None, True
                return
            if not self._leave_slice(number, following, version):
                return

    def check_holes(self, marked: Container[str] | None, *, folder_changed: bool) -> None:
        """Look again at what may have changed without a sign."""
        if self._version and self._version.size > self.cursor.end & OFFSET_MASK:
            self._version = None
        elif folder_changed and (marked is None or self.stream.file_at(self.cursor.end) in marked):
            self._note_if_closed()
        for start, end in self.cursor.doubts:
            numbers, first = self.stream.slices, self.stream.slice_of(start)
            last = self.stream.slice_of(end - 1)
            for number in numbers[bisect_right(numbers, first - 1) : bisect_right(numbers, last)]:
                place = max(start, self.stream.place(number))
                try:
                    arrived = self.stream.read(place, min(end - place, BLOCK_BYTES))
                except FileNotFoundError:
                    continue
                was_missing = self.stream.slice_of(end) > first
                if arrived if was_missing else arrived.strip(b"\0"):
                    raise FilledIn(f"{self.stream.file_at(place)} was filled in after it had been passed")

    def _note_if_closed(self) -> None:
        """The marker is deleted with its slice, and then only this tells that nothing was missed."""
        end = self.cursor.end
        if not self.cursor.closed and closed_size(self._data, self.stream.file_at(end)) == end & OFFSET_MASK:
            self.cursor = replace(self.cursor, closed=True)

    def _slice_after(self, number: int, *, probe: bool) -> int | None:
        if freed_at(self.stream.freed, number + 1):
            return number + 1
        numbers = self.stream.slices
        at = bisect_right(numbers, number)
        # A listing can be a moment old, or have missed a file made while it ran.
        is_listed = numbers[at : at + 1] == [number + 1]
        if probe and not is_listed and self._data.version(f"{self.stream.name}.slice_{number + 1}"):
            numbers.insert(at, number + 1)
        return numbers[at] if at < len(numbers) else None

    def _read_slice(self, version: Version) -> Generator[tuple[Records, int], None, bool]:
        """Returns whether it got to the end."""
        while True:
            cursor = self.cursor
            remaining = min(version.size, MAX_SLICE_BYTES) - (cursor.tail & OFFSET_MASK)
            if remaining < 0:
                raise Rewritten(f"{self.stream.file_at(cursor.tail)} shrank")
            data = self.stream.read(cursor.tail, min(BLOCK_BYTES, remaining))
            self._verify(data)
            decoded = self.stream.decode(data, cursor.tail)
            records, size = cut_block(decoded, len(data))
            read_before = cursor.end - cursor.tail
            if size < read_before:
                # The last record was a short write, and the one inside it is not whole yet.
                return True
            if gaps := self._new_gaps(decoded, len(records), size):
                zeros = [zero_run for gap in gaps if (zero_run := _zero_run(data, *gap))]
                if zeros and self._still_waiting():
                    return False
                self._report_damage(sum(end - start for start, end in gaps))
                self._remember(*((cursor.tail + start, cursor.tail + end) for start, end in zeros))
            self._take_block(records, data, size)
            if size > read_before:
                self.written_ns = version.modified_ns
                yield records.part(slice(decoded.ends.searchsorted(read_before, "right"), None)), size - read_before
            if len(data) < BLOCK_BYTES:
                self._version = version
                return True

    def _new_gaps(self, decoded: Decoded, count: int, size: int) -> list[tuple[int, int]]:
        stride, read_before = self.stream.kind.size or 1, self.cursor.end - self.cursor.tail
        if size == count * stride:
            return []
        gaps = decoded.gaps(self.cursor.tail) if count else [(0, size)]
        return [(start, end) for start, end in gaps if read_before - stride < end <= size and start < size]

    def _take_block(self, records: Records, data: bytes, size: int) -> None:
        """Index the first `size` bytes of the block at the cursor."""
        tail, cut, is_full = self.cursor.tail, 0, len(data) == BLOCK_BYTES
        if not is_full and size >= _TAIL_BYTES and len(records) > 1:
            # The new block starts with the last record, so that there are always bytes to check the file by.
            cut = int(records.places[-1]) - tail
            self._index(records.part(slice(-1)), cut)
            self._start_block(tail + cut)
            records = records.part(slice(-1, None))
        self._index(records, size - cut)
        if is_full:
            self._start_block(tail + size)
        checksum = self._checksum(memoryview(data)[size if is_full else cut : size])
        self.cursor = replace(self.cursor, end=tail + size, checksum=checksum, closed=False)

    def _checksum(self, block: memoryview) -> int:
        """Of the block at the cursor, which has grown to these bytes."""
        cursor, self._tail_bytes = self.cursor, block
        if len(block) > _TAIL_BYTES:
            return zlib.crc32(block[-_TAIL_BYTES:])
        return zlib.crc32(block[cursor.end - cursor.tail :], cursor.checksum)

    def _index(self, records: Records, size: int) -> None:
        whole, self.open_edges, carried = self.stream.whole(records, self.cursor.open_edges)
        self.stream.index.take_back(self.cursor.tail)
        if len(whole):
            block = block_of(whole, self.cursor.tail, size)
            self.stream.index.put(block, carried)
            self.stream.keep(block, whole, is_live=self._has_caught_up)
            self.last_stamp = max(self.last_stamp_before, block.last_stamp)

    def _start_block(self, place: int) -> None:
        self.last_stamp_before = self.last_stamp
        if len(self.open_edges) > MAX_OPEN_EDGES:
            self.open_edges = dict(list(self.open_edges.items())[-MAX_OPEN_EDGES:])
            detail = f"Over {MAX_OPEN_EDGES:,} spans were begun and not ended; the oldest were given up."
            self.losses.append(Loss("limit", "open-spans", detail))
        self.cursor = replace(self.cursor, tail=place, end=place, checksum=0, open_edges=self.open_edges)

    def _verify(self, data: bytes) -> None:
        size = self.cursor.end - self.cursor.tail
        if len(self._tail_bytes) == size and data.startswith(self._tail_bytes):
            return
        if len(data) < size or zlib.crc32(data[:size][-_TAIL_BYTES:]) != self.cursor.checksum:
            raise Rewritten(f"{self.stream.file_at(self.cursor.tail)} was cut or replaced")

    def _leave_slice(self, number: int, following: int, version: Version | None) -> bool:
        stream, end = self.stream, self.cursor.end
        confirmed = closed_size(self._data, stream.file_at(end)) == version.size if version else self.cursor.closed
        # The profiler deletes oldest first, so there is nothing to wait for when what we were reading is gone.
        aged_out = stream.aging and version is None and end > stream.place(0)
        if not (aged_out or (confirmed and following == number + 1)) and self._still_waiting():
            return False
        if version:
            self._report_rest(version)
            stream.read_as[number] = version
        missed_from = stream.place(number + 1) if version or confirmed else end
        if missed_from < stream.place(following):
            self._report_missing(missed_from, following)
            self.open_edges = {}
        if not confirmed or following > number + 1:
            seen_up_to = stream.place(number, min(version.size, OFFSET_MASK)) if version else end
            self._remember((seen_up_to, stream.place(following)))
        self._start_block(stream.place(following))
        self.cursor = replace(self.cursor, damaged_bytes=0, closed=False)
        self._version, self._reported_rest = None, 0
        return True

    def _still_waiting(self) -> bool:
        if self.waiting_since is None:
            self.waiting_since = self._now
        return not self._finished and self._now - self.waiting_since < HOLE_WAIT_SECONDS

    def _remember(self, *holes: tuple[int, int]) -> None:
        if holes:
            self.cursor = replace(self.cursor, doubts=(*self.cursor.doubts, *holes)[-_MAX_HOLES:])

    def _report_missing(self, start: int, following: int) -> None:
        first, last = self.stream.slice_of(start), following - 1
        which = f"Slice {first} was" if first == last else f"Slices {first} to {last} were"
        partly = f" (from byte {start & OFFSET_MASK} on)" if start & OFFSET_MASK else ""
        name = self.stream.file_at(start)
        self.losses.append(Loss("deleted", name, f"{which} deleted before being read{partly}.", name))

    def _report_damage(self, size: int) -> None:
        if size:
            cursor = self.cursor
            self.cursor = replace(cursor, repairs=cursor.repairs + 1, damaged_bytes=cursor.damaged_bytes + size)
            self.losses.append(self._damage(self.cursor.damaged_bytes, size))

    def _report_rest(self, version: Version) -> None:
        """What follows a slice's last record, now that it will not become one."""
        name = self.stream.file_at(self.cursor.end)
        rest = min(version.size, MAX_SLICE_BYTES) - (self.cursor.end & OFFSET_MASK)
        if rest > self._reported_rest:
            self.losses.append(self._damage(self.cursor.damaged_bytes + rest, rest - self._reported_rest))
            self._reported_rest = rest
            zeros = _zero_run(self.stream.read(self.cursor.end, min(rest, BLOCK_BYTES)), 0, min(rest, BLOCK_BYTES))
            if zeros and not self._finished:
                self._remember((self.cursor.end + zeros[0], self.cursor.end + zeros[1]))
        if version.size > MAX_SLICE_BYTES:
            self.losses.append(Loss("limit", name, f"A slice is read up to {MAX_SLICE_BYTES >> 30} GiB.", name))

    def _damage(self, size: int, new_size: int) -> Loss:
        name = self.stream.file_at(self.cursor.end)
        return Loss("damaged", name, "Bytes that are not sound records were passed over.", name, size, new_size)


def _zero_run(data: bytes, start: int, end: int) -> tuple[int, int] | None:
    """Where a gap ends in zeros, which on a network file system may be bytes that have yet to arrive."""
    if not data.endswith(_ZEROS, start, end):
        return None
    return start + len(data[start:end].rstrip(b"\0")), end
