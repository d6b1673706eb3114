"""Writes tables as JSON or MessagePack.

Each form is encoded once, into a template with a `%b` for each of its table's columns. An event is then one formatting
call. Users' text reaches a template only as the library encoded it, with its `%` doubled.
"""

from abc import ABC, abstractmethod
from binascii import hexlify
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import msgpack
import numpy as np
import orjson
from numpy.typing import NDArray

from cannstream.events.table import KEY, VERSION, Choice, Fields, Form, Ints, Piece, Slot, Table

_ID_LETTERS = {"task": "t", "hccl_op": "h", "fusion_op": "f", "api": "a"}
_KEY_DIGITS = 2 * KEY.itemsize
_SLAB_ROWS = 8192
_SLAB_BYTES = 8 << 20
# Longer templates and pieces are made again each time, so that names cannot fill the memory through the caches.
_MAX_KEPT_BYTES = 16 << 10


class Encoding(ABC):
    name: str

    @abstractmethod
    def dump(self, value: Any) -> bytes: ...

    @abstractmethod
    def numbers(self, column: Ints) -> list[bytes]: ...

    @abstractmethod
    def text_around(self, prefix: str, more: int) -> tuple[bytes, bytes]:
        """What goes before and after the last `more` letters of a string that starts with `prefix`."""

    @abstractmethod
    def open_map(self, size: int) -> bytes: ...

    colon: bytes
    comma: bytes
    close_map: bytes


class Json(Encoding):
    name, colon, comma, close_map = "json", b":", b",", b"}"

    def dump(self, value: Any) -> bytes:
        return orjson.dumps(value)

    def numbers(self, column: Ints) -> list[bytes]:
        return orjson.dumps(np.ascontiguousarray(column), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")

    def text_around(self, prefix: str, more: int) -> tuple[bytes, bytes]:
        return self.dump(prefix)[:-1], b'"'

    def open_map(self, size: int) -> bytes:
        return b"{"


class MessagePack(Encoding):
    name, colon, comma, close_map = "msgpack", b"", b"", b""
    _INT64 = 0xD3

    def __init__(self) -> None:
        self._packer = msgpack.Packer()

    def dump(self, value: Any) -> bytes:
        packed: bytes = self._packer.pack(value)
        return packed

    def numbers(self, column: Ints) -> list[bytes]:
        if column.min() >= 0 and column.max() < 1 << 16:
            return list(map(self._packer.pack, column.tolist()))
        cells = np.empty(len(column), [("marker", "u1"), ("value", ">i8")])
        cells["marker"], cells["value"] = self._INT64, column
        packed: list[bytes] = cells.view("V9").tolist()
        return packed

    def text_around(self, prefix: str, more: int) -> tuple[bytes, bytes]:
        return self.dump(prefix + "0" * more)[:-more], b""

    def open_map(self, size: int) -> bytes:
        header: bytes = self._packer.pack_map_header(size)
        return header


ENCODINGS = {"json": Json, "msgpack": MessagePack}


class Encoder:
    """For the events of one capture."""

    def __init__(self, encoding: str, capture_id: str, node: str, capture: str, labels: dict[str, str]) -> None:
        self._encoding: Encoding = ENCODINGS[encoding]()
        self._capture_id = capture_id
        self._origin = {"node": node, "capture": capture} | ({"labels": labels} if labels else {})

    def single(self, event_type: str, suffix: str, rev: int, fields: Fields) -> bytes:
        common = {"v": VERSION, "type": event_type, "id": f"{self._capture_id}-{suffix}", "rev": rev}
        return self._encoding.dump(common | self._origin | fields)

    def table(self, table: Table, rev: int) -> Iterator[list[bytes]]:
        """The events in order, a few megabytes at a time."""
        head, head_size = self._head(table.type, rev)
        template = partial(self._template, head, head_size, tuple(table.columns))
        for start in range(0, len(table), _SLAB_ROWS):
            slab = table[start : start + _SLAB_ROWS]
            templates, longest = _cells(slab.forms, template)
            columns = [_key_digits(slab.keys)]
            for column in slab.columns.values():
                if isinstance(column, Choice):
                    cells, longest_cell = _cells(column, self._piece)
                    longest += longest_cell
                else:
                    cells = self._numbers(column)
                columns.append(cells)
            events = map(bytes.__mod__, templates, zip(*columns, strict=True))
            step = max(1, _SLAB_BYTES // longest)
            for _ in range(0, len(slab), step):
                yield list(islice(events, step))

    def retractions(self, event_type: str, keys: NDArray[np.void], times: Ints, rev: int) -> Iterator[list[bytes]]:
        form = Form({"time_ns": Slot("time_ns"), "retracted": True})
        return self.table(
            Table(event_type, keys, Choice([form], np.zeros(len(keys), np.int64)), {"time_ns": times}), rev
        )

    def _numbers(self, column: Ints) -> list[bytes]:
        if (column == column[0]).all():
            return self._encoding.numbers(column[:1]) * len(column)
        return self._encoding.numbers(column)

    def _piece(self, piece: Piece) -> bytes:
        if piece.encoded is not None and piece.encoding == self._encoding.name:
            return piece.encoded
        encoded = self._encoding.dump(piece.value)
        piece.encoded, piece.encoding = encoded, self._encoding.name
        return encoded

    def _head(self, event_type: str, rev: int) -> tuple[bytes, int]:
        """The template of the common fields, and how many they are."""
        encoding = self._encoding
        before, after = encoding.text_around(f"{self._capture_id}-{_ID_LETTERS[event_type]}", _KEY_DIGITS)
        fields = {"v": VERSION, "type": event_type, "id": None, "rev": rev} | self._origin
        values = {name: _literal(encoding.dump(value)) for name, value in fields.items()}
        values["id"] = _literal(before) + b"%b" + after
        entries = (
            _literal(encoding.dump(name)) + encoding.colon + value + encoding.comma for name, value in values.items()
        )
        return b"".join(entries), len(fields)

    def _template(self, head: bytes, head_size: int, columns: tuple[str, ...], form: Form) -> bytes:
        encoding = self._encoding
        body = form.encoded.get(encoding.name)
        if body is None:
            unused = list(columns)
            body = self._entries(form.fields, unused) + encoding.close_map + b"%.0b" * len(unused)
            if len(body) <= _MAX_KEPT_BYTES:
                form.encoded[encoding.name] = body
        return _literal(encoding.open_map(head_size + len(form.fields))) + head + body

    def _entries(self, fields: Fields, unused: list[str]) -> bytes:
        """Takes the columns that it passes out of `unused`."""
        encoding, entries = self._encoding, []
        for name, value in fields.items():
            if isinstance(value, Slot):
                skipped = unused.index(value.column)
                del unused[: skipped + 1]
                encoded = b"%.0b" * skipped + b"%b"
            elif isinstance(value, dict):
                encoded = _literal(encoding.open_map(len(value))) + self._entries(value, unused) + encoding.close_map
            else:
                encoded = _literal(encoding.dump(value))
            entries.append(_literal(encoding.dump(name)) + encoding.colon + encoded)
        return encoding.comma.join(entries)


def _literal(encoded: bytes) -> bytes:
    return encoded.replace(b"%", b"%%")


def _cells(column: Choice[Any], encode: Callable[[Any], bytes]) -> tuple[list[bytes], int]:
    """Each row's bytes, and the length of the longest."""
    longest = 0

    def measured(value: Any) -> bytes:
        nonlocal longest
        encoded = encode(value)
        longest = max(longest, len(encoded))
        return encoded

    return column.spread(measured), longest


def _key_digits(keys: NDArray[np.void]) -> list[bytes]:
    return hexlify(keys.tobytes(), b" ", KEY.itemsize).split()
