"""Kafka's record batch (format 2), made in one join.

aiokafka's own builder takes a call for each message, which costs more than all the rest of an event's way from disk.
Here the messages of a part share their key, time and headers, so only three small numbers differ.
"""

import struct
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import NamedTuple

import cramjam
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.util import calc_crc32c

_ZSTD, _FORMAT = 4, 2
# Events are so alike that higher levels gain little.
_ZSTD_LEVEL = 1
_KEPT_NUMBERS = 1 << 14
# Base offset, length from the next field on, leader epoch, format, checksum.
_FRAME = struct.Struct(">qiibI")
# Attributes, last offset delta, first and last time, producer id and epoch, base sequence, count.
_HEAD = struct.Struct(">hiqqqhii")
# How many bytes an offset delta takes, below each limit.
_DELTA_WIDTHS = ((1, 64), (2, 8192), (3, 1 << 20), (4, 1 << 27))


class Messages(NamedTuple):
    key: bytes
    headers: list[tuple[str, bytes]]
    values: list[bytes]


class _Varints(dict[int, bytes]):
    """Kafka's zigzag encoding of numbers from 0 up."""

    def __missing__(self, number: int) -> bytes:
        rest, encoded = number << 1, bytearray()
        while rest >= 0x80:
            encoded.append(rest & 0x7F | 0x80)
            rest >>= 7
        encoded.append(rest)
        if number < _KEPT_NUMBERS:
            self[number] = bytes(encoded)
        return bytes(encoded)


_varint = _Varints().__getitem__


class RecordBatch(BatchBuilder):  # type: ignore[misc]
    """A finished batch, in the shape that `send_batch` takes."""

    def __init__(self, parts: Iterable[Messages], time_ms: int) -> None:
        pieces: list[bytes] = []
        self._count = 0
        for key, headers, values in parts:
            pieces += _records(_sized(key), _headers(headers), values, self._count)
            self._count += len(values)
        head = _HEAD.pack(_ZSTD, self._count - 1, time_ms, time_ms, -1, -1, -1, self._count)
        checked = head + bytes(cramjam.zstd.compress(b"".join(pieces), level=_ZSTD_LEVEL))
        self._bytes = _FRAME.pack(0, _FRAME.size - 12 + len(checked), -1, _FORMAT, calc_crc32c(checked)) + checked

    def _build(self) -> bytes:
        return self._bytes

    def size(self) -> int:
        return len(self._bytes)

    def record_count(self) -> int:
        return self._count

    def close(self) -> None:
        pass

    def closed(self) -> bool:
        return True


def _records(key: bytes, headers: bytes, values: list[bytes], first: int) -> Iterator[bytes]:
    """Each is its length, attributes and time delta (both 0), offset delta, key, value and headers."""
    runs, start = [], first
    for width, limit in _DELTA_WIDTHS:
        if start < (end := min(first + len(values), limit)):
            own = values[start - first : end - first]
            sizes = list(map(len, own))
            befores = {size: key + _varint(size) for size in set(sizes)}
            fixed = 2 + width + len(headers)
            lengths = {size: _varint(fixed + len(before) + size) + b"\0\0" for size, before in befores.items()}
            columns = (map(lengths.get, sizes), map(_varint, range(start, end)), map(befores.get, sizes), own)
            runs.append(chain.from_iterable(zip(*columns, repeat(headers))))
            start = end
    return chain.from_iterable(runs)  # type: ignore[arg-type]


def _sized(data: bytes) -> bytes:
    return _varint(len(data)) + data


def _headers(headers: list[tuple[str, bytes]]) -> bytes:
    return _varint(len(headers)) + b"".join(_sized(name.encode()) + _sized(value) for name, value in headers)
