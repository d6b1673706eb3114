"""Writes Perfetto's protobuf format. Its JSON format counts in microseconds, and a double would round our times.

The field numbers are those of `perfetto_trace.proto`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any, BinaryIO

import orjson

MOST_LANES = 64

_BEGIN, _END, _INSTANT = 1, 2, 3
# Most of what a trace holds is the same few names and numbers.
_CACHED = 4096


@dataclass(slots=True)
class Slice:
    """A named stretch of time on a track."""

    begin_ns: int
    # None for a mark, which has no length.
    end_ns: int | None
    name: str
    category: str
    # From `arguments`, `arrow_from` and `arrow_to`. Encoded fields take far less memory than objects.
    extras: bytearray
    # Of two slices with the same times, the lower goes outside.
    depth: int = 0


def arguments(values: Mapping[str, Any]) -> bytearray:
    """What Perfetto shows for a selected slice."""
    encoded = bytearray()
    for name, value in values.items():
        if value is not None:
            encoded += _argument(name, value if isinstance(value, int | str) else orjson.dumps(value).decode())
    return encoded


@lru_cache(_CACHED, typed=True)
def _argument(name: str, value: int | str) -> bytes:
    if isinstance(value, bool):
        field = _number(2, value)
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        field = _number(4, value % 2**64)
    else:
        field = _text(6, str(value))
    return _nested(4, _text(10, name) + field)


def arrow_from(arrow: int) -> bytes:
    return _varint(47 << 3 | 1) + arrow.to_bytes(8, "little")


def arrow_to(arrow: int) -> bytes:
    return _varint(48 << 3 | 1) + arrow.to_bytes(8, "little")


class TraceWriter:
    """Writes processes and their tracks to a file as they are given, in packets that Perfetto opens."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._uuids = count(1)
        # Made up, since jobs in different containers have the same ones.
        self._pids = count(1)

    def process(self, name: str) -> int:
        return self._describe(_nested(3, _number(1, next(self._pids)) + _text(6, name)))

    def track(self, process: int, name: str, slices: Iterable[Slice]) -> None:
        """A track can hold only slices that nest, so one that crosses another goes to a further lane."""
        # Each lane's uuid, and the ends of its open slices.
        lanes: list[tuple[int, list[int]]] = []
        for each in sorted(slices, key=lambda each: (each.begin_ns, -(each.end_ns or each.begin_ns), each.depth)):
            end_ns = each.end_ns
            for uuid, ends in lanes:
                while ends and ends[-1] <= each.begin_ns:
                    self._event(ends.pop(), uuid, _END)
                if not ends or end_ns is None or end_ns <= ends[-1]:
                    break
            else:
                if len(lanes) < MOST_LANES:
                    lanes.append((self._describe(_text(2, name) + _number(5, process)), []))
                else:
                    each.extras += arguments({"end_ns": end_ns})
                    end_ns = None
                uuid, ends = lanes[-1]
            fields = _text(22, each.category) + _text(23, each.name) + each.extras
            self._event(each.begin_ns, uuid, _INSTANT if end_ns is None else _BEGIN, fields)
            if end_ns is not None:
                ends.append(end_ns)
        for uuid, ends in lanes:
            while ends:
                self._event(ends.pop(), uuid, _END)

    def _describe(self, fields: bytes) -> int:
        uuid = next(self._uuids)
        self._packet(_nested(60, _number(1, uuid) + fields))
        return uuid

    def _event(self, time_ns: int, track: int, kind: int, fields: bytes = b"") -> None:
        self._packet(_number(8, time_ns) + _nested(11, _number(9, kind) + _number(11, track) + fields))

    def _packet(self, fields: bytes) -> None:
        self._file.write(_nested(1, fields + _number(10, 1)))


@lru_cache(_CACHED)
def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


@lru_cache(_CACHED)
def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _nested(field: int, body: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(body)) + body


@lru_cache(_CACHED)
def _text(field: int, text: str) -> bytes:
    return _nested(field, text.encode(errors="replace"))
