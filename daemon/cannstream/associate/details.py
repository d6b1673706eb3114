"""What varies between launches of one operator: what a task copies, what it transfers, and its tensors."""

# Or the annotations of inner functions would be worked out for each window.
from __future__ import annotations

from typing import Any

import numpy as np

from cannstream.associate.digests import Digests, FieldDigest, digest, scrambled
from cannstream.associate.operator_cache import OperatorLookup, Weighed
from cannstream.associate.paths import NONE, padded, spread_ranges
from cannstream.associate.placement import Attached, Placement
from cannstream.associate.rules import Namer, SpanKey, enum_name, known, known_wide
from cannstream.associate.tensor_lists import tensor_lists
from cannstream.capture import enums
from cannstream.capture.records import HCCL, NO_ID, TENSOR_WORDS, TENSORS, TRANSFER, Flags, Ints, Records
from cannstream.events.arrays import any_of, differs_from_previous
from cannstream.events.choice import Choice
from cannstream.events.table import Fields, SharedValue, present

NOTHING = SharedValue(None)
MAX_CONTEXTS = 32768

# Addresses differ every time and are in no event, so they are left out of the digest.
_digest_transfer = FieldDigest(
    TRANSFER,
    *("name", "group", "local_rank", "remote_rank", "rank_size", "plane", "notify", "estimated_us", "bytes"),
    *("data_type", "link", "transport", "rdma_type"),
)
# Slots past the count hold whatever was in memory. That can hide a repeat, but cannot fake one.
_digest_tensors = FieldDigest(TENSORS, "count", "tensors")
Sides = tuple[SharedValue, SharedValue]

_SLOTS = 5
MAX_TENSOR_RECORDS = 2048


def copy_column(tracks: Records, is_copy: Flags, task_order: Ints, infos: Records) -> Choice[SharedValue]:
    """For each track record, what a task copies. Index 0 is `NOTHING`."""
    index = np.zeros(len(tracks), np.int64)
    (copies,) = is_copy.nonzero()
    if not len(copies) or not len(infos):
        return Choice([NOTHING], index)
    copies = copies[task_order[copies].argsort(kind="stable")]
    facts = zip(*[infos[field].tolist() for field in ("bytes", "most_per_task", "direction")], strict=True)
    described = dict(zip(zip(infos["thread"].tolist(), infos["stamp"].tolist(), strict=True), facts, strict=True))
    # What the earlier tasks of each call have copied.
    done: dict[tuple[int, int], int] = {}
    positions: dict[tuple[int, int], int] = {}
    chosen = []
    for call in zip(tracks["thread"][copies].tolist(), tracks["stamp"][copies].tolist(), strict=True):
        total, most, direction = described.get(call, (0, 0, 0))
        remaining = total - done.get(call, 0)
        # As msprof has it, a task with nothing left to copy, or no known direction, is not a copy.
        if remaining > 0 and known_wide(total) is not None and direction in enums.MEMCPY_DIRECTION:
            done[call] = total - remaining + most
            chosen.append(positions.setdefault((min(remaining, most), direction), len(positions) + 1))
        else:
            chosen.append(0)
    index[copies] = chosen
    values = [SharedValue({"bytes": size, "direction": enums.MEMCPY_DIRECTION[way]}) for size, way in positions]
    return Choice([NOTHING, *values], index)


class Transfers:
    """The `hccl_info` records of a placement: the latest for each span and context."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self._details = placement, placement.transfers
        keys = self._details.holders << 32 | self._details.records["context"]
        order = keys.argsort(kind="stable")
        is_last = differs_from_previous(keys[order][::-1])[::-1]
        self._rows = order[is_last]
        self._keys = keys[self._rows]

    def context_sets(self, spans: Ints) -> Digests:
        """For each of these spans, a digest of the contexts that its records name."""
        sums = np.zeros(len(self._placement.paths.spans) + 1, np.uint64)
        np.add.at(sums, self._keys >> 32, scrambled(self._keys & NO_ID))
        sums[NONE] = 0
        return sums[spans]

    def contexts(self, span: int) -> list[int]:
        start, end = np.searchsorted(self._keys, [span << 32, span + 1 << 32])
        contexts: list[int] = (self._keys[start:end] & NO_ID).tolist()
        return contexts

    def describe(self, spans: Ints, contexts: Ints, operators: OperatorLookup) -> Choice[SharedValue]:
        keys = spans << 32 | contexts
        at = self._keys.searchsorted(keys)
        rows = np.where(padded(self._keys, -1)[at] == keys, padded(self._rows)[at], NONE)
        records, span_types = self._details.records, self._placement.paths.column("type")[spans]
        digests = digest(padded(_digest_transfer(records.rows))[rows], rows == NONE, span_types)

        def make(task: int, namer: Namer) -> SharedValue:
            master = namer.span_type(SpanKey(HCCL, int(span_types[task]), 0)) == "master"
            described = {} if rows[task] == NONE else _fields(records.rows[rows[task]], namer)
            return SharedValue({"master": master} | described)

        return operators.choose(operators.cache.transfers, digests, make)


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
    stamps, names = records["stamp"], records["name"]
    in_list = (stamps == stamps[latest]) & (names == names[latest])
    (rows,) = (in_list & (holders != NONE)).nonzero()
    rows = rows[holders[rows].argsort(kind="stable")]
    holders = holders[rows]
    # The rows of span `n` begin at entry `n + 1`, so NONE has none.
    counts = np.bincount(holders + 1, minlength=len(details.latest))
    firsts = counts.cumsum() - counts
    ordinals = np.arange(len(rows)) - firsts[1:][holders]
    running = np.zeros(len(rows) + 1, np.uint64)
    scrambled(_digest_tensors(records.rows)[rows] + ordinals.view(np.uint64)).cumsum(out=running[1:])
    starts, lengths = firsts[nodes + 1], counts[nodes + 1]
    if len(rows) > MAX_TENSOR_RECORDS and any_of(lengths > MAX_TENSOR_RECORDS):
        limits["tensors"] = f"Tensor records past the first {MAX_TENSOR_RECORDS:,} of one kernel were passed over."

    def decode(wanted: Ints) -> Weighed[Sides]:
        owners, members = spread_ranges(starts[wanted], np.minimum(lengths[wanted], MAX_TENSOR_RECORDS))
        chosen = records.rows.take(rows[members])
        filled = np.arange(_SLOTS) < chosen["count"][:, None]
        owners = owners.repeat(chosen["count"])
        words = chosen["tensors"].reshape(-1, TENSOR_WORDS).compress(filled.ravel(), axis=0)
        made = zip(*tensor_lists(words, owners, len(wanted)), strict=True)
        return list(made), (1 + np.bincount(owners, minlength=len(wanted))).tolist()

    sides = operators.cache.tensors.lookup(running[starts + lengths] - running[starts], decode)
    return sides.each(_inputs), sides.each(_outputs)


def _inputs(sides: Sides) -> SharedValue:
    return sides[0]


def _outputs(sides: Sides) -> SharedValue:
    return sides[1]
