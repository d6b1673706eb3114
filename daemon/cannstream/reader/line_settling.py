"""Settles JSON lines for little more than the cost of decoding them once.

Most ids come only once. So the lines wait in a temporary file, compressed, and only the rivals are settled one by one:
the lines whose id may also be on another line. The others are decoded as they are given out.
"""

import os
import pickle
import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from itertools import repeat
from operator import itemgetter
from typing import IO, NamedTuple, cast

import msgspec
import numpy as np
from numpy.typing import NDArray
from zstandard import ZstdCompressor, ZstdDecompressor

from cannstream.events.types import CLASSES, Event
from cannstream.reader.checking import READABLE_VERSION, Skips, read_errors, typed
from cannstream.reader.files import CHUNK_BYTES
from cannstream.reader.framing import BAD_DATA, Lines, Located, Unreadable
from cannstream.reader.settling import numbered_winners

# Of each of two filters, and a power of two. The fuller they are, the more lines are taken for rivals.
FILTER_WORDS = 1 << 21
# Five parts of a hash each choose a bit in its word.
_BIT_SHIFTS = np.arange(28, 58, 6)[:, np.newaxis]
_QUICK_LEVEL = -5
_MOST_UNWRITTEN = 4
_DISK_FOLDER = "/var/tmp"

_DECODERS = [msgspec.json.Decoder(known).decode for known in CLASSES.values()]
_TYPES = list(CLASSES)
_DECODER_NUMBERS = {name.encode(): number for number, name in enumerate(CLASSES)}
# In place of a decoder's number, for a line that is not one event of a known type. Such a line is always a rival.
_IRREGULAR = 255
_match_opening = re.compile(rb'\{"v":1,"type":"([^"]*)","id":"([^"]*)"').match
_ID_KEY = int.from_bytes(b'"id"', "little")

Hashes = NDArray[np.int64]


def settle_lines(name: str, values: Iterable[Located]) -> Iterator[Event]:
    """As `settle`, for values that are `Lines` or `Unreadable`. Warnings come as their lines are reached."""
    skips = Skips(name)
    # Once a block this large has been freed, glibc reuses the batches' memory rather than mapping it anew for each.
    np.empty(8 * CHUNK_BYTES, np.uint8)
    with read_errors(name), _temporary_file() as file:
        spool = _Spool(file)
        spool.fill(map(_as_lines, values))
        winners = numbered_winners(spool.rival_events())
        winner = next(winners, None)
        for batch, rivals in spool.batches():
            lines = spool.lines(batch)
            if lines.problem and not lines.texts:
                skips.add("line", lines.first, lines.problem)
            for index, decoder in enumerate(batch.decoders):
                try:
                    event = _DECODERS[decoder](lines.texts[index])
                    # The decoder may have been chosen by the line's opening alone.
                    regular = event.v == READABLE_VERSION and event.type == _TYPES[decoder] and not event.retracted
                except (IndexError, *BAD_DATA):
                    regular = False
                if regular:
                    skips.any_read = True
                    if index not in rivals:
                        yield event
                        continue
                else:
                    standing = [other for other in _events(lines, index, skips) if not other.retracted]
                    yield from () if index in rivals else standing
                while winner and winner[0] == batch.first + index:
                    yield winner[1]
                    winner = next(winners, None)
    skips.finish()


def _as_lines(located: Located) -> Lines:
    _, number, value = located
    return value if isinstance(value, Lines) else Lines(number, [], cast(Unreadable, value))


def _temporary_file() -> IO[bytes]:
    # Where SQLite puts its own. Python's choice, /tmp, is often in memory.
    on_disk = not os.environ.get("TMPDIR") and os.access(_DISK_FOLDER, os.W_OK)
    return tempfile.TemporaryFile(dir=_DISK_FOLDER if on_disk else None)


def _events(lines: Lines, index: int, skips: Skips | None = None) -> list[Event]:
    """All that can be read in a line of any kind."""
    events = []
    for unit, number, value in lines.values(index):
        if not isinstance(event := typed(value), Unreadable):
            events.append(event)
        elif skips:
            skips.add(unit, number, event)
    if skips and events:
        skips.any_read = True
    return events


class _Head(msgspec.Struct, gc=False):
    """The fields that say which class a line's event has, and which id."""

    v: int
    type: str
    id: str
    retracted: bool = False


_decode_head = msgspec.json.Decoder(_Head).decode
_NO_HEAD = _Head(0, "", "")


def _head(text: bytes) -> _Head:
    try:
        return _decode_head(text.decode())
    except BAD_DATA:
        return _NO_HEAD


def _heads(texts: list[bytes], is_ascii: bool) -> list[_Head]:
    # A typed decoder does not check that the fields which it passes over are UTF-8.
    with suppress(*BAD_DATA):
        return list(map(_decode_head, texts if is_ascii else map(bytes.decode, texts)))
    return list(map(_head, texts))


def _types_and_ids(texts: list[bytes], text: bytes) -> tuple[list[bytes], list[bytes]]:
    """For each line. Where the type is a known one, the line has at most one event, which has that id."""
    is_ascii = text.isascii()
    # Without escapes, a key has one spelling. If each line has it only in its opening, the rest need not be parsed.
    if is_ascii and b"\\" not in text and len(text) > 3 and _count_id_keys(text) == len(texts):
        openings = list(filter(None, map(_match_opening, texts)))
        if len(openings) == len(texts):
            return list(map(itemgetter(1), openings)), list(map(itemgetter(2), openings))
    heads = _heads(texts, is_ascii)
    types = [head.type.encode() if head.v == READABLE_VERSION and not head.retracted else b"" for head in heads]
    return types, [head.id.encode() for head in heads]


def _count_id_keys(text: bytes) -> int:
    # Twice as fast as `bytes.count`.
    words = (np.frombuffer(text, "<u4", (len(text) - offset) // 4, offset) for offset in range(4))
    return sum(int(np.count_nonzero(each == _ID_KEY)) for each in words)


def _hashes(ids: list[bytes]) -> Hashes:
    return np.fromiter(map(hash, ids), np.int64, len(ids))


class _Filter:
    """A Bloom filter of hashes. It has a fixed size, never misses a hash that it holds, and may claim others."""

    def __init__(self) -> None:
        # Unlike `zeros`, this takes all its memory at once, rather than as the stream goes on.
        self._words = np.full(FILTER_WORDS, 0, np.int64)

    def add(self, hashes: Hashes) -> Hashes:
        """Returns those that it held before."""
        words, bits = self._places(hashes)
        held: Hashes = hashes[self._words[words] & bits == bits]
        np.bitwise_or.at(self._words, words, bits)
        return held

    def holds(self, hashes: Hashes) -> NDArray[np.bool_]:
        words, bits = self._places(hashes)
        return cast(NDArray[np.bool_], self._words[words] & bits == bits)

    def _places(self, hashes: Hashes) -> tuple[Hashes, Hashes]:
        bits = np.bitwise_or.reduce(1 << (hashes >> _BIT_SHIFTS & 63))
        return hashes & len(self._words) - 1, bits


class _Batch(NamedTuple):
    """Some `Lines` as they wait, with each line's decoder and the hash of its id."""

    first: int
    problem: Unreadable | None
    decoders: bytes
    hashes: bytes
    text: bytes


class _Spool:
    """Keeps lines on disk, and knows the rivals among them. Taking a line for a rival costs time, and nothing else."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0
        self._seen, self._repeated = _Filter(), _Filter()
        self._compressor, self._decompressor = ZstdCompressor(_QUICK_LEVEL), ZstdDecompressor()

    def fill(self, parts: Iterable[Lines]) -> None:
        """A second thread compresses and writes the batches, a few behind."""
        with ThreadPoolExecutor(1) as writer:
            writes: deque[Future[None]] = deque()
            for lines in parts:
                writes.append(writer.submit(self._write, self._noted(lines)))
                if len(writes) > _MOST_UNWRITTEN:
                    writes.popleft().result()
            for write in writes:
                write.result()

    def _noted(self, lines: Lines) -> _Batch:
        text = b"".join(lines.texts)
        types, ids = _types_and_ids(lines.texts, text)
        decoders = bytes(map(_DECODER_NUMBERS.get, types, repeat(_IRREGULAR)))
        hashes = _hashes(ids)
        ordered = np.sort(hashes)
        repeated = [self._seen.add(hashes), ordered[1:][ordered[1:] == ordered[:-1]]]
        if _IRREGULAR in decoders:
            irregular = (index for index, decoder in enumerate(decoders) if decoder == _IRREGULAR)
            repeated.append(_hashes([event.id.encode() for index in irregular for event in _events(lines, index)]))
        if any(map(len, repeated)):
            self._repeated.add(np.concatenate(repeated))
        return _Batch(lines.first, lines.problem, decoders, hashes.tobytes(), text)

    def _write(self, batch: _Batch) -> None:
        pickle.dump(batch._replace(text=self._compressor.compress(batch.text)), self._file)
        self._count += 1

    def batches(self) -> Iterator[tuple[_Batch, set[int]]]:
        """Each batch, with the indexes of its rivals."""
        self._file.seek(0)
        for _ in range(self._count):
            batch: _Batch = pickle.load(self._file)
            is_irregular = np.frombuffer(batch.decoders, np.uint8) == _IRREGULAR
            is_rival = is_irregular | self._repeated.holds(np.frombuffer(batch.hashes, np.int64))
            yield batch, set(np.flatnonzero(is_rival).tolist())

    def lines(self, batch: _Batch) -> Lines:
        return Lines(batch.first, BytesIO(self._decompressor.decompress(batch.text)).readlines(), batch.problem)

    def rival_events(self) -> Iterator[tuple[int, Event]]:
        """The rivals' events, each after its line's number."""
        for batch, rivals in self.batches():
            if rivals:
                lines = self.lines(batch)
                for index in sorted(rivals):
                    yield from ((batch.first + index, event) for event in _events(lines, index))
