"""A kernel's inputs and outputs."""

from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from cannstream.associate import digest
from cannstream.associate.paths import NONE
from cannstream.associate.placement import Attached
from cannstream.associate.ranges import spread_ranges
from cannstream.capture.enums import TENSOR_DTYPE, TENSOR_FORMAT
from cannstream.capture.records import NO_ID, TENSOR_WORDS, Ints
from cannstream.events.table import Choice, Fields, SharedValue

Words = NDArray[np.uint32]
Sides = tuple[SharedValue, SharedValue]

_INPUT, _OUTPUT = 0, 1
_SLOTS = 5
MAX_TENSOR_RECORDS = 2048


def weigh(sides: Sides) -> int:
    return 1 + len(sides[0].value) + len(sides[1].value)


def tensor_columns(
    details: Attached, nodes: Ints, cache: digest.Cache[Sides], limits: dict[str, str]
) -> tuple[Choice[SharedValue], Choice[SharedValue]]:
    """The inputs and the outputs of each of these node spans."""
    records, holders = details.records, details.holders
    # A node's list is its latest record, and those with the same name and stamp, which that one continues.
    latest = details.latest[holders]
    in_list = (records["stamp"] == records["stamp"][latest]) & (records["name"] == records["name"][latest])
    rows = np.flatnonzero(in_list & (holders != NONE))
    rows = rows[np.argsort(holders[rows], kind="stable")]
    bounds = np.searchsorted(holders[rows], np.arange(len(details.latest) + 1))
    # Slots past the count hold whatever was in memory. That can hide a repeat, but cannot fake one.
    contents = digest.of_bytes(records.rows, 32, 256)[rows]
    running = np.append(np.uint64(0), np.cumsum(digest.combine(contents, np.arange(len(rows)) - bounds[holders[rows]])))
    lists = running[bounds[1:]] - running[bounds[:-1]]

    lengths = np.minimum(np.diff(bounds), MAX_TENSOR_RECORDS)
    if (np.diff(bounds)[nodes] > MAX_TENSOR_RECORDS).any():
        limits["tensors"] = f"Tensor records past the first {MAX_TENSOR_RECORDS:,} of one kernel were passed over."

    def decode(wanted: Ints) -> list[Sides]:
        spans = nodes[wanted] % len(lists)
        owners, members = spread_ranges(bounds[spans], lengths[spans])
        chosen = records.rows.take(rows[members])
        filled = np.arange(_SLOTS) < chosen["count"][:, None]
        return decode_lists(chosen["tensors"][filled], np.repeat(owners, chosen["count"]), len(spans))

    sides, index = cache.lookup(lists[nodes], decode)
    return Choice([inputs for inputs, _ in sides], index), Choice([outputs for _, outputs in sides], index)


def tensors_in(data: bytes) -> Fields:
    words = np.frombuffer(data, np.uint32).reshape(-1, TENSOR_WORDS)
    inputs, outputs = decode_lists(words, np.zeros(len(words), np.int64), 1)[0]
    return {"inputs": inputs.value, "outputs": outputs.value}


def decode_lists(words: Words, owners: Ints, count: int) -> list[Sides]:
    """The inputs and outputs of `count` kernels, from their tensors in order."""
    sides = []
    for role in (_INPUT, _OUTPUT):
        mine = words[:, 0] == role
        tensors = _decode(words[mine])
        bounds = np.searchsorted(owners[mine], np.arange(count + 1)).tolist()
        sides.append([SharedValue(tensors[start:end]) for start, end in pairwise(bounds)])
    return list(zip(*sides, strict=True))


def _decode(words: Words) -> list[Fields]:
    dimensions = words[:, 3:].astype(np.int32)
    in_shape = np.logical_and.accumulate(dimensions != 0, axis=1)
    flat, bounds = dimensions[in_shape].tolist(), np.append(0, np.cumsum(in_shape.sum(axis=1))).tolist()
    formats, dtypes = map(_format_name, words[:, 1].tolist()), map(_dtype_name, words[:, 2].tolist())
    return [
        {"format": layout, "dtype": dtype, "shape": flat[start:end]}
        for layout, dtype, (start, end) in zip(formats, dtypes, pairwise(bounds), strict=True)
    ]


@lru_cache(1024)
def _format_name(number: int) -> str:
    if number == NO_ID:
        return TENSOR_FORMAT[NO_ID]
    name, variant = TENSOR_FORMAT.get(number & 0xFF, str(number & 0xFF)), number >> 8 & 0xFFFF
    return f"{name}:{variant}" if variant else name


@lru_cache(1024)
def _dtype_name(number: int) -> str:
    return TENSOR_DTYPE.get(number, str(number))
