"""What varies between launches of one operator: what a task copies, what it transfers, and its tensors."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cannstream.associate.operator_cache import Digests, OperatorLookup, digest, digest_bytes, digest_words, distinct
from cannstream.associate.paths import NONE, padded, spread_ranges
from cannstream.associate.placement import Attached, Placement
from cannstream.associate.rules import Namer, SpanKey, enum_name, known, known_wide
from cannstream.capture import enums
from cannstream.capture.records import HCCL, NO_ID, TENSOR_WORDS, Flags, Ints, Records
from cannstream.events.table import Choice, Fields, SharedValue, present

NOTHING = SharedValue(None)
MAX_CONTEXTS = 32768

# Addresses differ every time and are in no event, so they are left out of the digest.
_DESCRIBING_BYTES = ((24, 32), (40, 60), (64, 68), (72, 80), (88, 96), (112, 120), (124, 140))
Words = NDArray[np.uint32]
Sides = tuple[SharedValue, SharedValue]

_INPUT, _OUTPUT = 0, 1
_SLOTS = 5
MAX_TENSOR_RECORDS = 2048


def copy_column(tracks: Records, is_copy: Flags, task_order: Ints, infos: Records) -> Choice[SharedValue]:
    """For each track record, what a task copies. Index 0 is `NOTHING`."""
    index = np.zeros(len(tracks), np.int64)
    copies = np.flatnonzero(is_copy)
    if not len(copies) or not len(infos):
        return Choice([NOTHING], index)
    threads, stamps = tracks["thread"][copies], tracks["stamp"][copies]
    copies = copies[np.lexsort((task_order[copies], threads, stamps))]
    calls = digest(tracks["thread"][copies], tracks["stamp"][copies])
    positions = np.arange(len(calls))
    ordinals = positions - np.maximum.accumulate(np.where(np.append(True, calls[1:] != calls[:-1]), positions, 0))

    info_calls = digest(infos["thread"], infos["stamp"])
    order = np.argsort(info_calls, kind="stable")
    rows = order[np.searchsorted(info_calls[order], calls, "right") - 1]
    matched = info_calls[rows] == calls
    copies, rows, ordinals = copies[matched], rows[matched], ordinals[matched]

    _, examples, which = distinct(digest(digest_bytes(infos.rows, 24, 40)[rows], infos["direction"][rows], ordinals))
    values = [NOTHING]
    chosen = infos.take(rows[examples])
    facts = (chosen["bytes"].tolist(), chosen["most_per_task"].tolist(), chosen["direction"].tolist())
    for total, most, direction, ordinal in zip(*facts, ordinals[examples].tolist(), strict=True):
        remaining = total - ordinal * most
        # As msprof has it, a task with nothing left to copy, or no known direction, is not a copy.
        is_real = remaining > 0 and known_wide(total) is not None and direction in enums.MEMCPY_DIRECTION
        value = {"bytes": min(remaining, most), "direction": enums.MEMCPY_DIRECTION.get(direction)}
        values.append(SharedValue(value) if is_real else NOTHING)
    index[copies] = np.where(np.array([value is not NOTHING for value in values])[which + 1], which + 1, 0)
    return Choice(values, index)


class Transfers:
    """The `hccl_info` records of a placement: the latest for each span and context."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self._details = placement, placement.transfers
        keys = self._details.holders << 32 | self._details.records["context"]
        order = np.argsort(keys, kind="stable")
        last = np.append(keys[order][1:] != keys[order][:-1], True)[: len(order)]
        self._rows, self._keys = order[last], keys[order][last]

    def context_sets(self) -> Digests:
        """For each span, a digest of the contexts that its records name."""
        details = self._details
        named = Attached(details.records, details.holders[self._rows], len(details.latest) - 1)
        return named.summed(digest(details.records["context"][self._rows]))

    def contexts(self, span: int) -> list[int]:
        start, end = np.searchsorted(self._keys, [span << 32, span + 1 << 32])
        contexts: list[int] = (self._keys[start:end] & NO_ID).tolist()
        return contexts

    def describe(self, spans: Ints, contexts: Ints, operators: OperatorLookup) -> Choice[SharedValue]:
        keys = spans << 32 | contexts
        at = np.searchsorted(self._keys, keys)
        rows = np.where(padded(self._keys, -1)[at] == keys, padded(self._rows)[at], NONE)
        records, span_types = self._details.records, self._placement.paths.column("type")[spans]
        words = records.rows.view(np.uint32).reshape(-1, 64)
        contents = digest_words(np.concatenate([words[:, a // 4 : b // 4] for a, b in _DESCRIBING_BYTES], axis=1))

        def make(task: int, namer: Namer) -> SharedValue:
            master = namer.span_type(SpanKey(HCCL, int(span_types[task]), 0)) == "master"
            described = {} if rows[task] == NONE else _fields(records.rows[rows[task]], namer)
            return SharedValue({"master": master} | described)

        return operators.choose(operators.cache.transfers, digest(padded(contents)[rows], span_types), make)


def range_contexts(details: Attached, span: int) -> tuple[list[int], bool]:
    """The ids in a span's context ranges, and whether that is all of them."""
    contexts: list[int] = []
    for first, last in sorted(details.records["ids"][details.rows_of(span), :2].tolist()):
        ids = range(max(first, contexts[-1] + 1) if contexts else first, min(last + 1, NO_ID))
        contexts += ids[: MAX_CONTEXTS + 1 - len(contexts)]
    return contexts[:MAX_CONTEXTS], len(contexts) <= MAX_CONTEXTS


def _fields(record: Any, namer: Namer) -> Fields:
    info = dict(zip(record.dtype.names, record.item(), strict=True))
    estimated_ns = info["estimated_us"] * 1000
    return present(
        name=namer.text(info["name"]),
        group=namer.text(info["group"]),
        plane_id=known(info["plane"]),
        local_rank=known(info["local_rank"]),
        remote_rank=known(info["remote_rank"]),
        rank_size=known(info["rank_size"]),
        transport=enum_name(enums.HCCL_TRANSPORT, info["transport"]),
        link=enum_name(enums.HCCL_LINK, info["link"]),
        data_type=enum_name(enums.HCCL_DATA_TYPE, info["data_type"]),
        rdma_type=enum_name(enums.HCCL_RDMA_TYPE, info["rdma_type"]),
        bytes=known_wide(info["bytes"]),
        notify_id=str(info["notify"]),
        estimated_ns=round(estimated_ns) if 0 <= estimated_ns < 2**62 and info["estimated_us"] != NO_ID else None,
    )


def tensor_columns(placement: Placement, operators: OperatorLookup) -> tuple[Choice[SharedValue], Choice[SharedValue]]:
    """The inputs and the outputs of the node span of each of the window's track records."""
    details, nodes, limits = placement.tensors, placement.tasks.node, placement.window.limits
    records, holders = details.records, details.holders
    # A node's list is its latest record, and those with the same name and stamp, which that one continues.
    latest = details.latest[holders]
    in_list = (records["stamp"] == records["stamp"][latest]) & (records["name"] == records["name"][latest])
    rows = np.flatnonzero(in_list & (holders != NONE))
    rows = rows[np.argsort(holders[rows], kind="stable")]
    bounds = np.searchsorted(holders[rows], np.arange(len(details.latest) + 1))
    # Slots past the count hold whatever was in memory. That can hide a repeat, but cannot fake one.
    contents = digest_bytes(records.rows, 32, 256)[rows]
    running = np.append(np.uint64(0), np.cumsum(digest(contents, np.arange(len(rows)) - bounds[holders[rows]])))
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

    sides, index = operators.cache.tensors.lookup(lists[nodes], decode)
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
        return enums.TENSOR_FORMAT[NO_ID]
    name, variant = enums.TENSOR_FORMAT.get(number & 0xFF, str(number & 0xFF)), number >> 8 & 0xFFFF
    return f"{name}:{variant}" if variant else name


@lru_cache(1024)
def _dtype_name(number: int) -> str:
    return enums.TENSOR_DTYPE.get(number, str(number))
