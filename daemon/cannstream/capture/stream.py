"""One stream's slices as a log that can be read again by time."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from cannstream.capture.counters import CLOCK_RATES, COUNTERS, decode_clock_rates, decode_counters
from cannstream.capture.decode import MAX_RECORD_BYTES, Decoded, OpenEdges, decode, pair
from cannstream.capture.device_log import DEVICE_LOG, decode_edges, pair_runs
from cannstream.capture.folder import Folder, Version
from cannstream.capture.index import Block, Extents, Index
from cannstream.capture.losses import Rewritten, SliceGone
from cannstream.capture.records import KINDS, LAST_PLACE, LAST_STAMP, OFFSET_MASK, SLICE_SHIFT, SPAN, UNAGING, Records

BLOCK_BYTES = 8 * MAX_RECORD_BYTES
MAX_SLICE_BYTES = 1 << 30
_RUN_BYTES = 4 << 20
# A stream keeps this many blocks, which hold a second of a busy job or two slices of a device's log.
_FRESH_BLOCKS, _FRESH_LOG_BLOCKS = 24, 14
# Between a capture's turns its streams keep this many bytes at most, and of them this many once they are sent.
_RESTING_BYTES, _SENT_BYTES = 1 << 20, 384 << 10
_DEVICE_KINDS = {kind.tag: kind for kind in (DEVICE_LOG, COUNTERS, CLOCK_RATES)}
_DEVICE_DECODERS = {DEVICE_LOG.tag: decode_edges, COUNTERS.tag: decode_counters, CLOCK_RATES.tag: decode_clock_rates}


class Freed(NamedTuple):
    """The slices from number `first` up to `end`, which are emptied on purpose. To lack them is no loss."""

    first: int
    end: int
    # As they stood after those slices.
    open_edges: OpenEdges


def freed_at(freed: list[Freed], number: int) -> Freed | None:
    at = bisect_right(freed, number, key=lambda each: each.first)
    return freed[at - 1] if at and number < freed[at - 1].end else None


class Stream:
    """Reads any indexed range of stamps again, and raises `SliceGone` or `Rewritten` if its bytes are gone."""

    def __init__(self, name: str, data: Folder, max_stamp: int) -> None:
        self.name = name
        prefix, kind = name.split(".", 1)
        self.kind = _DEVICE_KINDS.get(prefix) or KINDS[kind]
        self.aging = prefix != "unaging"
        self.index = Index()
        # The numbers of the slices on disk, as last listed.
        self.slices: list[int] = []
        # Blocks whose slices were deleted, with the slice's name, until their owner has judged what that cost.
        self.deleted: list[tuple[str, Block]] = []
        # The records of the blocks that were indexed last, and their ends, by start. A live capture needs no others.
        self.fresh: dict[int, tuple[Records, int]] = {}
        # In order. The list is replaced, never changed.
        self.freed: list[Freed] = []
        # The closed slices as this process read them, by number. No other file is emptied in their place.
        self.read_as: dict[int, Version] = {}
        self._data, self._max_stamp = data, max_stamp

    def place(self, number: int, offset: int = 0) -> int:
        return (0 if self.aging else UNAGING) | number << SLICE_SHIFT | offset

    @staticmethod
    def slice_of(place: int) -> int:
        return (place & ~UNAGING) >> SLICE_SHIFT

    def file_at(self, place: int) -> str:
        return f"{self.name}.slice_{(place & ~UNAGING) >> SLICE_SHIFT}"

    def read(self, place: int, size: int) -> bytes:
        return self._data.read(self.file_at(place), size, place & OFFSET_MASK)

    def decode(self, data: bytes, place: int) -> Decoded:
        if decoder := _DEVICE_DECODERS.get(self.kind.tag):
            return Decoded(*decoder(data, place, self._max_stamp))
        return decode(self.kind, data, place, self._max_stamp)

    def whole(self, records: Records, open_edges: OpenEdges) -> tuple[Records, OpenEdges, OpenEdges]:
        """As `decode.pair`, for records of any kind."""
        if self.kind is DEVICE_LOG:
            return pair_runs(records, open_edges)
        if self.kind.tag in _DEVICE_KINDS:
            return records.where(records["level"] != 0), {}, {}
        return pair(records, open_edges) if self.kind.layout is SPAN else (records, {}, {})

    def fetch(self, first_stamp: int, last_stamp: int, end: int, start: int = 0) -> Iterable[Records]:
        """The records of the blocks that overlap a range of stamps, as the stream stood when it ended at `end`."""
        blocks, found = self.index.overlapping(first_stamp, last_stamp, start, end), list[Records]()
        while blocks:
            block, (records, kept_end) = blocks[-1], self.fresh.get(blocks[-1].start, (None, 0))
            if records is None or block.coarse or not kept_end == block.end <= end:
                return chain(self._read_again(first_stamp, last_stamp, min(end, block.end), start), reversed(found))
            found.append(records)
            blocks.pop()
        return reversed(found)

    def _read_again(self, first_stamp: int, last_stamp: int, end: int, start: int) -> Iterator[Records]:
        blocks = self.index.overlapping(first_stamp, last_stamp, start, end)
        while coarse := [block for block in blocks if block.coarse]:
            for block in coarse:
                self._index_again(block)
            blocks = self.index.overlapping(first_stamp, last_stamp, start, end)
        run: list[Block] = []
        for block in blocks:
            if run and (block.start != run[-1].end or block.end - run[0].start > _RUN_BYTES):
                yield self._read_run(run, end)
                run = []
            run.append(block)
        if run:
            yield self._read_run(run, end)

    def next_blocks(self, start: int) -> list[Block]:
        """A few megabytes of blocks, from the one that holds this place on."""
        while True:
            blocks = self.index.overlapping(0, LAST_STAMP, start, LAST_PLACE)[: _RUN_BYTES // BLOCK_BYTES]
            # With a slice at a time, runs would fall further and further behind their tasks after a restart.
            if not (coarse := next((block for block in blocks if block.coarse), None)):
                return blocks
            self._index_again(coarse)

    def keep(self, block: Block, records: Records, *, is_live: bool) -> None:
        self.fresh.pop(block.start, None)
        while len(self.fresh) >= (_FRESH_LOG_BLOCKS if self.kind is DEVICE_LOG else _FRESH_BLOCKS):
            del self.fresh[next(iter(self.fresh))]
        # In a backlog, reading full blocks again costs little beside the rest.
        if is_live or block.size < BLOCK_BYTES * 3 // 4:
            self.fresh[block.start] = (records, block.end)

    def drop_fresh(self, end: int) -> None:
        """The records before this place are not likely to be asked for again."""
        self.fresh = {start: kept for start, kept in self.fresh.items() if kept[1] > end}

    def trim_fresh(self, sent_until: int) -> None:
        """Keep only the newest records, and few of those up to this stamp."""
        size, starts = 0, list(self.fresh)
        while starts:
            records, end = self.fresh[starts[-1]]
            size += end - starts[-1]
            if size > (_RESTING_BYTES if records.bounds()[1] >= sent_until else _SENT_BYTES):
                break
            starts.pop()
        for start in starts:
            del self.fresh[start]

    def forget(self, start: int, end: int) -> None:
        """Take deleted slices out of the index."""
        blocks = self.index.replace(start, end)
        self.deleted += [(self.file_at(block.start), block) for block in blocks]
        for block in blocks:
            self.read_as.pop(self.slice_of(block.start), None)

    def is_one_slice(self, block: Block) -> bool:
        return self.slice_of(block.start) == self.slice_of(block.end - 1)

    def refine(self, stamp: int) -> bool:
        """Index again the first extent of several slices that begins by this stamp. Returns whether there was one."""
        for block in self.index.overlapping(0, stamp, 0, LAST_PLACE):
            if not self.is_one_slice(block):
                self._index_again(block)
                return True
        return False

    def free(self, tail: int, open_edges: OpenEdges, is_needed: Callable[[Block], bool]) -> None:
        """Do without the slices before that of `tail` which are not needed. `open_edges` are as they stood there."""
        extents, last = self.index.summary(tail, 0), self.slice_of(tail)
        kept, top, freed, first = [], self.freed[-1].end if self.freed else 0, [], 0
        for block, _ in extents:
            if (end := self.slice_of(block.end - 1) + 1) > last or is_needed(block):
                kept.append((self.slice_of(block.start), end))
            else:
                top = max(top, end)
        for kept_from, kept_end in (*kept, (top, top)):
            if first < (end := min(kept_from, top)):
                later = [carried for block, carried in extents if block.start >= self.place(end)]
                edges = (each for some in (*later, open_edges) for each in some.items())
                freed.append(Freed(first, end, {key: edge for key, edge in edges if edge[1] < self.place(end)}))
            first = max(first, kept_end)
        for each in freed:
            if each not in self.freed:
                self.index.replace(self.place(each.first), self.place(each.end))
        self.freed = freed

    def _read_run(self, run: list[Block], end: int) -> Records:
        start = run[0].start
        size = min(run[-1].end, end) - start
        try:
            data = self.read(start, size)
        except FileNotFoundError:
            number = self.slice_of(start)
            self.forget(self.place(number), self.place(number + 1))
            raise SliceGone from None
        if len(data) < size:
            raise Rewritten(f"{self.file_at(start)} shrank")
        return self.whole(self.decode(data, start).records, self.index.carried(run))[0]

    def _index_again(self, extent: Block) -> None:
        numbers = [n for n in self.slices if self.slice_of(extent.start) <= n <= self.slice_of(extent.end)]
        open_edges = self.index.carried([extent]) if self.slice_of(extent.start) in numbers else {}
        blocks: Extents = []
        for number in numbers:
            if freed_at(self.freed, number):
                continue
            if self.place(number) > extent.start and (before := freed_at(self.freed, number - 1)):
                open_edges = before.open_edges
            start, end = max(extent.start, self.place(number)), min(extent.end, self.place(number, MAX_SLICE_BYTES))
            while start < end:
                try:
                    data = self.read(start, min(BLOCK_BYTES, end - start))
                except FileNotFoundError:
                    break
                records, size = cut_block(self.decode(data, start), len(data))
                spans, open_edges, carried = self.whole(records, open_edges)
                if len(spans):
                    blocks.append((block_of(spans, start, size), carried))
                start = start + size if len(data) == BLOCK_BYTES else end
        self.index.replace(extent.start, extent.end, blocks)
        kept_from = min((block.first_stamp for block, _ in blocks), default=extent.last_stamp + 1)
        if self.slice_of(extent.start) not in numbers and kept_from > extent.first_stamp:
            self.deleted.append((self.file_at(extent.start), extent._replace(last_stamp=kept_from - 1, size=0)))


def all_freed(streams: dict[str, Stream]) -> dict[str, list[Freed]]:
    return {name: stream.freed for name, stream in streams.items() if stream.freed}


def set_freed(streams: dict[str, Stream], freed: dict[str, list[Freed]]) -> None:
    for name, stream in streams.items():
        stream.freed = freed.get(name, [])


def cut_block(decoded: Decoded, size: int) -> tuple[Records, int]:
    """The records and size of a block, from a read of `size` bytes that began at its start.

    A full read stops anywhere. Its last record goes to the next block, where what follows it can vouch for it.
    """
    if size < BLOCK_BYTES:
        return decoded.records, decoded.consumed
    inside = int(decoded.ends.searchsorted(size - 64, "right"))
    end = int(decoded.ends[inside - 1]) if inside else size - MAX_RECORD_BYTES - 64
    return decoded.records.part(slice(inside)), end


def block_of(records: Records, start: int, size: int) -> Block:
    return Block(start, start + size, *records.bounds(), size)
