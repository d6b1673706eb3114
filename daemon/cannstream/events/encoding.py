"""Writes tables as JSON or MessagePack.

Each template is encoded once, by the library, into the runs of bytes that lie between its slots. Each column is
encoded in one call. An event is then a single join of bytes that already exist.
"""

from binascii import hexlify
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, compress, groupby, islice, repeat
from math import prod
from operator import add
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from cannstream.events.arrays import Flags, distinct, extremes, filled
from cannstream.events.choice import Choice
from cannstream.events.formats import ENCODINGS, Cells, Encoding, PackedValue
from cannstream.events.lines import Lines
from cannstream.events.table import KEY, VERSION, EventTemplate, Fields, Ints, SharedValue, Slot, Table

# A part of every event: the same bytes, one of a few, or its own.
Part = bytes | Choice[bytes] | Cells
# The bytes that lead up to a slot in each template, and what fills it.
_EncodedSlot = tuple[list[bytes], Part]

ID_LETTERS = {"task": "t", "hccl_op": "h", "fusion_op": "f", "api": "a", "run": "r"}
# `v`, `type`, `id` and `rev`.
_COMMON_FIELDS = 4
_KEY_DIGITS = 2 * KEY.itemsize
_KEY_TEXT = np.dtype(f"V{_KEY_DIGITS}")
_FEW = 32
# In a table this long, parts that vary together are worth joining once for each combination.
_MERGED_ROWS = 512
_MAX_FUSED_BYTES = 256
_CELLS_AT_ONCE = 1024
_VALUES_AT_ONCE = 64
_PACKED_AT_ONCE = 2048
_CHUNK_BYTES = 2 << 20
# Long names must not fill the memory: with one table's encoded templates, or with those that caches keep.
_MAX_TEMPLATE_BYTES = 32 << 20
_MAX_KEPT_BYTES = 16 << 10


class _EncodedTemplate(NamedTuple):
    """Holds the bytes around a template's slots, and about the size of an event made of it."""

    opening: bytes
    runs: tuple[bytes, ...]
    size: int


class _TooLarge(Exception):
    """A table's encoded values would fill too much memory, so it must be encoded in halves."""


class Encoder:
    """For the events of one capture."""

    def __init__(self, encoding: str, capture_id: str, node: str, capture: str, labels: dict[str, str]) -> None:
        self._encoding = ENCODINGS[encoding]
        self._capture_id = capture_id
        self._encoded: WeakKeyDictionary[EventTemplate, _EncodedTemplate] = WeakKeyDictionary()
        self._origin = {"node": node, "capture": capture} | ({"labels": labels} if labels else {})
        self._encoded_origin = self._pairs(self._origin)
        self._heads: dict[str, tuple[bytes, bytes]] = {}

    def single(self, event_type: str, suffix: str, rev: int, fields: Fields) -> bytes:
        common = {"v": VERSION, "type": event_type, "id": f"{self._capture_id}-{suffix}", "rev": rev}
        return self._encoding.dump(common | self._origin | fields)

    def table(self, table: Table, rev: int) -> Iterator[list[bytes]]:
        """The events in order, a few megabytes at a time."""
        for parts, _, rows_a_chunk in self._parts(table, rev, b""):
            columns = [repeat(part) if isinstance(part, bytes) else _per_row(part) for part in parts]
            events = map(b"".join, zip(*columns, strict=False))
            while chunk := list(islice(events, rows_a_chunk)):
                yield chunk

    def lines(self, table: Table, rev: int) -> Iterator[Lines]:
        """As `table`, for JSON. Each chunk is a single join, so that no event is copied twice."""
        for parts, rows, rows_a_chunk in self._parts(table, rev, b"\n"):
            columns = [_as_cells(part, rows) for part in parts]
            for start in range(0, rows, rows_a_chunk):
                count = min(rows_a_chunk, rows - start)
                pieces = np.empty((count, len(columns)), object)
                for at, column in enumerate(columns):
                    pieces[:, at] = column[start : start + count]
                yield Lines(b"".join(pieces.ravel().tolist()), count)

    def retractions(self, event_type: str, keys: NDArray[np.void], times: Ints, rev: int) -> Iterator[list[bytes]]:
        template = EventTemplate({"time_ns": Slot("time_ns"), "retracted": True})
        templates = Choice([template], np.zeros(len(keys), np.int64))
        return self.table(Table(event_type, keys, templates, {"time_ns": times}), rev)

    def _parts(self, table: Table, rev: int, ending: bytes) -> Iterator[tuple[list[Part], int, int]]:
        """For each piece of the table that fits in memory: its parts, its rows, and how many rows fill a chunk."""
        try:
            cells, size = self._cells(table, rev)
        except _TooLarge:
            yield from self._parts(table[: len(table) // 2], rev, ending)
            yield from self._parts(table[len(table) // 2 :], rev, ending)
            return
        rows = len(table)
        parts = _merged([*cells, ending] if ending else cells, rows)
        yield parts if rows < _FEW else list(_fused(parts, rows)), rows, max(1, _CHUNK_BYTES // size)

    def _cells(self, table: Table, rev: int) -> tuple[list[Part], int]:
        """What each event is joined from, and about the size of the largest."""
        templates = table.templates.compact()
        openings, runs, sizes = zip(*self._templates(templates.values, tuple(table.columns)), strict=True)
        before_id, before_rev = self._head(table.type)
        after_id = before_rev + self._encoding.dump(rev) + self._encoding.comma + self._encoded_origin
        ids = np.frombuffer(hexlify(table.keys.tobytes()), _KEY_TEXT)
        cells: list[Part] = [_spread(list(openings), templates.index), before_id, ids, after_id]
        size = max(sizes)
        *leads, tails = zip(*runs, strict=True)
        slots: list[_EncodedSlot] = []
        for lead, column in zip(leads, table.columns.values(), strict=True):
            if not any(lead):
                continue
            # None if every row has the slot.
            has_slot = None if all(lead) else np.frombuffer(bytes(map(bool, lead)), bool)[templates.index]
            if isinstance(column, Choice):
                shared = column.compact()
                encoded = self._shared_values(shared.values)
                size += max(map(len, encoded))
                _add_slot(slots, list(lead), Choice(encoded, shared.index), has_slot)
            elif column.dtype.kind == "V":
                slots.append((list(lead), self._task_ids(column, has_slot)))
            else:
                slots.append((list(lead), self._numbers(cast(Ints, column), has_slot)))
        for slot_leads, own in slots:
            cells += [_spread(slot_leads, templates.index), own]
        return [*cells, _spread(list(tails), templates.index)], size

    def _numbers(self, column: Ints, has_slot: Flags | None) -> Part:
        filled_in = column if has_slot is None else column[has_slot]
        lowest, highest = extremes(filled_in)
        if highest - lowest < _FEW:
            return _in_slots(_encoded_range(self._encoding, lowest, highest), column - lowest, has_slot)
        own = self._encoding.numbers(filled_in, lowest, highest)
        if has_slot is None:
            return own
        cells = np.fromiter(repeat(b""), object, len(column))
        cells[has_slot] = np.fromiter(own.tolist(), object, len(own))
        return cells

    def _task_ids(self, keys: NDArray[Any], has_slot: Flags | None) -> Cells:
        opening, closing = self._encoding.text_around(f"{self._capture_id}-{ID_LETTERS['task']}", _KEY_DIGITS)
        ids = np.empty(len(keys), [("opening", f"S{len(opening)}"), ("key", f"S{_KEY_DIGITS}"), ("closing", "S1")])
        ids["opening"], ids["closing"] = opening, closing
        ids["key"] = np.frombuffer(hexlify(keys.tobytes()), f"S{_KEY_DIGITS}")
        # As text, a cell drops the zeros at its end: all of it where there is no slot.
        texts = ids.view(f"S{ids.itemsize}")
        if has_slot is not None:
            texts[~has_slot] = b""
        return texts

    def _shared_values(self, shared: list[SharedValue]) -> list[bytes]:
        name = self._encoding.name
        known = [each.encoded for each in shared if each.encoding == name and each.encoded]
        if len(known) == len(shared):
            return known
        # These come to no more than a few times the size of their records.
        new = [each for each in shared if each.encoding != name and isinstance(each, PackedValue)]
        for start in range(0, len(new), _PACKED_AT_ONCE):
            some = new[start : start + _PACKED_AT_ONCE]
            encoded = some[0].encode_each([each.packed for each in some], self._encoding)
            for each, own in zip(some, encoded, strict=True):
                each.encoded, each.encoding = own, name
        if len(known) + len(new) < len(shared):
            return self._encode_shared(shared)
        return [each.encoded or b"" for each in shared]

    def _encode_shared(self, shared: list[SharedValue]) -> list[bytes]:
        name, size = self._encoding.name, 0
        for start in range(0, len(shared), _VALUES_AT_ONCE):
            some = shared[start : start + _VALUES_AT_ONCE]
            new = [each for each in some if each.encoding != name]
            for each, encoded in zip(new, self._encoding.dump_each([each.value for each in new]), strict=True):
                each.encoded, each.encoding = encoded, name
            size += sum([len(each.encoded or b"") for each in some])
            if size > _MAX_TEMPLATE_BYTES and len(shared) > 1:
                raise _TooLarge
        return [each.encoded or b"" for each in shared]

    def _head(self, event_type: str) -> tuple[bytes, bytes]:
        """The common fields up to the digits of the key, and from there up to the value of `rev`."""
        if event_type not in self._heads:
            opening, closing = self._encoding.text_around(f"{self._capture_id}-{ID_LETTERS[event_type]}", _KEY_DIGITS)
            before_id = self._pairs({"v": VERSION, "type": event_type}) + self._name("id") + opening
            self._heads[event_type] = before_id, closing + self._encoding.comma + self._name("rev")
        return self._heads[event_type]

    def _templates(self, templates: list[EventTemplate], columns: tuple[str, ...]) -> list[_EncodedTemplate]:
        found, total = [], 0
        for template in templates:
            if total > _MAX_TEMPLATE_BYTES:
                raise _TooLarge
            encoded = self._encoded.get(template) or self._encode_template(template, columns)
            found.append(encoded)
            total += encoded.size
        return found

    def _encode_template(self, template: EventTemplate, columns: tuple[str, ...]) -> _EncodedTemplate:
        opening = self._encoding.open_map(_COMMON_FIELDS + len(self._origin) + len(template.fields))
        runs = self._encoding.runs(template.fields, columns)
        encoded = _EncodedTemplate(opening, tuple(runs), sum(map(len, runs)) + 400)
        if encoded.size <= _MAX_KEPT_BYTES:
            self._encoded[template] = encoded
        return encoded

    def _pairs(self, fields: Fields) -> bytes:
        encoding = self._encoding
        return b"".join(self._name(name) + encoding.dump(value) + encoding.comma for name, value in fields.items())

    def _name(self, name: str) -> bytes:
        return self._encoding.dump(name) + self._encoding.colon


def _add_slot(slots: list[_EncodedSlot], leads: list[bytes], own: Choice[bytes], has_slot: Flags | None) -> None:
    """If no template has both this slot and the last, one serves for the two, and each event is joined from less."""
    last_leads, last = slots[-1] if slots else ([], b"")
    if has_slot is None or not isinstance(last, Choice) or any(compress(leads, last_leads)):
        slots.append((leads, _in_slots(own.values, own.index, has_slot)))
    else:
        index = np.where(has_slot, own.index + len(last.values), last.index)
        slots[-1] = list(map(add, last_leads, leads)), Choice(last.values + own.values, index)


@lru_cache(64)
def _encoded_range(encoding: Encoding, lowest: int, highest: int) -> list[bytes]:
    return encoding.dump_each(list(range(lowest, highest + 1)))


def _in_slots(values: list[bytes], index: Ints, has_slot: Flags | None) -> Part:
    """Each row's value, or nothing where it has no slot."""
    return (
        _spread(values, index) if has_slot is None else Choice([*values, b""], np.where(has_slot, index, len(values)))
    )


def _spread(values: list[bytes], index: Ints) -> Part:
    return values[0] if values.count(values[0]) == len(values) else Choice(values, index)


def _as_cells(part: Part, rows: int) -> Cells:
    return np.broadcast_to(np.array(part, object), rows) if isinstance(part, bytes) else _own_cells(part)


def _own_cells(part: Cells | Choice[bytes]) -> Cells:
    return np.fromiter(part.values, object, len(part.values))[part.index] if isinstance(part, Choice) else part


def _per_row(part: Cells | Choice[bytes]) -> Iterable[bytes]:
    cells = _own_cells(part)
    if len(cells) < 2 * _CELLS_AT_ONCE:
        every: list[bytes] = cells.tolist()
        return every
    return chain.from_iterable(cells[at : at + _CELLS_AT_ONCE].tolist() for at in range(0, len(cells), _CELLS_AT_ONCE))


def _merged(parts: list[Part], rows: int) -> list[Part]:
    """The same bytes in fewer parts, since joining an event costs by the part."""
    merged: list[Part] = []
    # The parts since the last that each row has of its own.
    run: list[bytes | Choice[bytes]] = []
    for part in parts:
        if isinstance(part, np.ndarray):
            merged += [*_combined(run, rows), part]
            run = []
        elif isinstance(part, bytes) and run and isinstance(run[-1], bytes):
            run[-1] += part
        else:
            run.append(part)
    return [*merged, *_combined(run, rows)]


def _fused(parts: list[Part], rows: int) -> Iterator[Part]:
    """Neighbours that have one width in every row become one cell."""
    for is_even, grouped in groupby(parts, lambda part: 0 < _width(part) <= _MAX_FUSED_BYTES):
        run: list[Any] = list(grouped)
        if not is_even or len(run) == 1:
            yield from run
            continue
        # Every row starts as a copy of the parts that they all have.
        pieces = [part if isinstance(part, bytes) else bytes(part.itemsize) for part in run]
        row = b"".join(pieces)
        cells = np.frombuffer(bytearray(row) * rows, (np.void, len(row)))
        for part, start in zip(run, accumulate(map(len, pieces), initial=0), strict=False):
            if not isinstance(part, bytes):
                np.ndarray(rows, part.dtype, cells, start, cells.strides)[:] = part
        yield cells


def _width(part: Part) -> int:
    """0 if it varies."""
    if isinstance(part, np.ndarray):
        return part.itemsize if part.dtype.kind == "V" else 0
    return len(part) if isinstance(part, bytes) else 0


def _combined(run: list[bytes | Choice[bytes]], rows: int) -> list[bytes | Choice[bytes]]:
    """One part for them all, if they come in few enough combinations."""
    if len(run) < 2 or rows < _MERGED_ROWS:
        return run
    first, *others = choices = {id(part.index): part for part in run if isinstance(part, Choice)}.values()
    counts = [len(choice.values) for choice in choices]
    room = prod(counts)
    if sum(counts) > rows // 4 or room >= 2**63:
        return run
    keys = first.index
    for choice in others:
        keys = keys * len(choice.values) + choice.index
    if room <= 4 * rows:
        examples = filled(room, -1)
        examples[keys] = np.arange(rows)
        (used,) = (examples >= 0).nonzero()
        positions = np.empty(room, np.int64)
        positions[used] = np.arange(len(used))
        examples, index = examples[used], positions[keys]
    else:
        _, examples, index = distinct(keys)
    longest = sum([len(part) if isinstance(part, bytes) else max(map(len, part.values)) for part in run])
    if len(examples) > rows // 4 or len(examples) * longest > _MAX_TEMPLATE_BYTES:
        return run
    cells = [
        repeat(part) if isinstance(part, bytes) else map(part.values.__getitem__, part.index[examples].tolist())
        for part in run
    ]
    return [Choice(list(map(b"".join, zip(*cells, strict=False))), index)]
