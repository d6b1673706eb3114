"""The layouts of host records, and a batch of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Rows = NDArray[np.void]

ACL, MODEL, NODE, HCCL, RUNTIME = 20000, 15000, 10000, 5500, 5000
LEVEL_NAMES = {ACL: "acl", MODEL: "model", NODE: "node", HCCL: "hccl", RUNTIME: "runtime"}
NO_ID = 0xFFFFFFFF
# A span record with this end is one edge of a span.
EDGE = -1

# A record's place in its stream is `unaging << 62 | slice << 32 | offset`. Event ids are made of it.
UNAGING = 1 << 62
SLICE_SHIFT = 32
LAST_PLACE = 2**63 - 1
LAST_STAMP = 2**63 - 1
OFFSET_MASK = (1 << SLICE_SHIFT) - 1

_HEAD = [("magic", "<u2"), ("level", "<u2"), ("type", "<u4"), ("thread", "<u4")]
_DETAIL_HEAD = [*_HEAD, ("length", "<u4"), ("stamp", "<i8")]
DETAIL_HEAD_BYTES = 24


def _layout(size: int, *body: Any) -> np.dtype[np.void]:
    fields = [*_DETAIL_HEAD, *body]
    return np.dtype([*fields, ("unused", f"V{size - np.dtype(fields).itemsize}")])


def _each(kind: str, names: str) -> list[tuple[str, str]]:
    return [(name, kind) for name in names.split()]


# A tensor is eleven words: role, format, data type, and eight dimensions.
TENSOR_WORDS = 11
TENSOR_BYTES = 4 * TENSOR_WORDS

SPAN = np.dtype([*_HEAD, ("request", "<u4"), ("begin", "<i8"), ("end", "<i8"), ("item", "<u8")])
TRACK = np.dtype(
    [
        *_DETAIL_HEAD,
        *[("device", "<u2"), ("stream", "<u2"), ("task", "<u4"), ("task_type", "<u8"), ("kernel", "<u8")],
        ("launch", "<u2", 8),
    ]
)
# The `length` of a track record whose `launch` words are filled in.
TRACK_WITH_LAUNCH = 40
BASIC = _layout(64, ("name", "<u8"), ("core_type", "<u4"), ("op_type", "<u8"), *_each("<u4", "blocks hf32"))
ATTRIBUTES = _layout(64, ("name", "<u8"), ("attr_type", "<u4"), ("attr_hash", "<u8"))
COLLECTIVE = _layout(64, *_each("u1", "flags data_type"), *_each("<u8", "algorithm count group"))
COPY = _layout(64, *_each("<u8", "bytes most_per_task"), ("direction", "<u2"))
GRAPH_STREAM = _layout(64, *_each("<u2", "status stream original_stream model device"))
TENSORS = np.dtype([*_DETAIL_HEAD, ("name", "<u8"), ("count", "<u4"), ("tensors", "<u4", (5, TENSOR_WORDS))])
CONTEXTS = np.dtype([*_DETAIL_HEAD, ("name", "<u8"), ("count", "<u4"), ("ids", "<u4", 55)])
TRANSFER = _layout(
    256,
    *_each("<u8", "name tag group"),
    *_each("<u4", "local_rank remote_rank rank_size workflow plane context"),
    ("notify", "<u8"),
    *_each("<u4", "stage role"),
    ("estimated_us", "<f8"),
    *_each("<u8", "source destination bytes"),
    *_each("<u4", "reduce_op data_type link transport rdma_type"),
)
FUSION_SIZES = ("input_bytes", "output_bytes", "weight_bytes", "workspace_bytes", "total_bytes")
FUSION = _layout(256, ("name", "<u8"), ("count", "<u4"), *_each("<u8", " ".join(FUSION_SIZES)), ("members", "<u8", 8))
# Its tensors follow, to the end of the record.
GRAPH_OP = np.dtype(
    [
        *_DETAIL_HEAD,
        *_each("<u4", "model device stream task core_type blocks"),
        *_each("<u8", "name op_type attr_hash reserved"),
        *_each("<u4", "hf32 count"),
    ]
)


@dataclass(frozen=True, slots=True)
class Kind:
    """What the files with one class and tag hold."""

    tag: str
    layout: np.dtype[np.void]
    # None where each record gives its own length.
    size: int | None
    # Picks the records whose counts fit their arrays.
    fits: Callable[[Rows], Flags] | None = None


def _at_most(limit: int) -> Callable[[Rows], Flags]:
    return lambda rows: rows["count"] <= limit


def _contexts_fit(rows: Rows) -> Flags:
    is_range = (rows["count"] == 2) & (rows["ids"][:, 0] <= rows["ids"][:, 1])
    return np.where(rows["level"] == HCCL, is_range, rows["count"] <= 55)


def _tensors_fit(rows: Rows) -> Flags:
    needed = GRAPH_OP.itemsize + TENSOR_BYTES * rows["count"].astype(np.int64)
    fits: Flags = needed <= DETAIL_HEAD_BYTES + rows["length"].astype(np.int64)
    return fits


KINDS = {
    "api_event.data": Kind("api_event", SPAN, 40),
    "compact.task_track": Kind("task_track", TRACK, 64),
    "compact.node_basic_info": Kind("node_basic_info", BASIC, 64),
    "compact.node_attr_info": Kind("node_attr_info", ATTRIBUTES, 64),
    "compact.hccl_op_info": Kind("hccl_op_info", COLLECTIVE, 64),
    "compact.memcpy_info": Kind("memcpy_info", COPY, 64),
    "compact.capture_stream_info": Kind("capture_stream_info", GRAPH_STREAM, 64),
    "compact.expand_stream_spec": Kind("expand_stream_spec", _layout(64, ("expanded", "u1")), 64),
    "additional.tensor_info": Kind("tensor_info", TENSORS, 256, _at_most(5)),
    "additional.context_id_info": Kind("context_id_info", CONTEXTS, 256, _contexts_fit),
    "additional.hccl_info": Kind("hccl_info", TRANSFER, 256),
    "additional.fusion_op_info": Kind("fusion_op_info", FUSION, 256, _at_most(8)),
    "additional.graph_id_map": Kind("graph_id_map", _layout(256), 256),
    "additional.capture_op_info": Kind("capture_op_info", GRAPH_OP, 256, _at_most(3)),
    "variable.capture_op_info": Kind("capture_op_info", GRAPH_OP, None, _tensors_fit),
}
LAYOUTS = {kind.tag: kind.layout for kind in KINDS.values()}
# Side by side, these are read many times faster than from their records.
_OFTEN_READ = frozenset(("stamp", "begin", "end", "level", "thread", "task_type"))


def least(numbers: Ints) -> int:
    """As `min`, which takes several times as long on the short arrays of one poll."""
    return numbers.item(numbers.argmin())


def greatest(numbers: Ints) -> int:
    return numbers.item(numbers.argmax())


class Records:
    """Records of one tag, each with its place. They are not changed once a column has been read."""

    __slots__ = ("_bounds", "_columns", "places", "rows", "tails")

    def __init__(self, rows: Rows, places: Ints, tails: NDArray[np.object_] | None = None) -> None:
        """`tails` is for `capture_op_info` alone: each record's tensors, as bytes."""
        self.rows, self.places, self.tails = rows, places, tails
        self._columns: dict[str, NDArray[Any]] = {}
        self._bounds: tuple[int, int] | None = None

    @staticmethod
    def none(tag: str) -> "Records":
        return Records(np.zeros(0, LAYOUTS[tag]), np.zeros(0, np.int64))

    @staticmethod
    def join(tag: str, parts: Sequence["Records"]) -> "Records":
        parts = [part for part in parts if part.places.size]
        if len(parts) <= 1:
            return parts[0] if parts else Records.none(tag)
        # As plain bytes, rows are copied whole and not field by field.
        rows = np.concatenate([part.rows.view(np.uint8) for part in parts]).view(LAYOUTS[tag])
        joined = Records(rows, np.concatenate([part.places for part in parts]))
        for name in parts[0]._columns:
            joined._columns[name] = np.concatenate([part[name] for part in parts])
        return joined

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name in self._columns:
            return self._columns[name]
        if name not in _OFTEN_READ:
            return self.rows[name]
        column = self._columns[name] = self.rows[name].copy()
        return column

    def take(self, index: NDArray[np.integer[Any]]) -> "Records":
        return Records(self.rows.take(index), self.places[index], None if self.tails is None else self.tails[index])

    def part(self, rows: slice) -> "Records":
        """Not a copy."""
        part = Records(self.rows[rows], self.places[rows], None if self.tails is None else self.tails[rows])
        for name, column in self._columns.items():
            part._columns[name] = column[rows]
        return part

    def where(self, wanted: Flags) -> "Records":
        (index,) = wanted.nonzero()
        if (count := index.size) == wanted.size:
            return self
        # A copy of a few lets the rest be freed. Many, side by side, are not worth copying.
        if wanted.size < 4 * count and index.item(-1) - (start := index.item(0)) < count:
            return self.part(slice(start, start + count))
        return self.take(index)

    @property
    def first(self) -> Ints:
        """The stamp at which each record begins."""
        name = "begin" if self.rows.dtype is SPAN else "stamp"
        return self._columns[name] if name in self._columns else self[name]

    @property
    def last(self) -> Ints:
        name = "end" if self.rows.dtype is SPAN else "stamp"
        return self._columns[name] if name in self._columns else self[name]

    def bounds(self) -> tuple[int, int]:
        """The first stamp at which any begins, and the last at which any ends. There must be a record."""
        if self._bounds is None:
            self._bounds = least(self.first), greatest(self.last)
        return self._bounds

    def overlapping(self, first: int, last: int) -> "Records":
        """Of whole records, not of edges."""
        earliest, latest = self.bounds() if self.places.size else (first, last)
        if earliest >= first:
            return self if latest <= last else self.where(self.first <= last)
        return self.where(self.last >= first if latest <= last else (self.last >= first) & (self.first <= last))
