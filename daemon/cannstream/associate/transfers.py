"""What an hccl task moves, and between whom."""

from typing import Any

import numpy as np

from cannstream.associate import digest
from cannstream.associate.naming import Namer, Span, enum_name, known
from cannstream.associate.operator_cache import OperatorLookup
from cannstream.associate.paths import NONE, padded
from cannstream.associate.placement import Attached, Placement
from cannstream.capture.enums import HCCL_DATA_TYPE, HCCL_LINK, HCCL_RDMA_TYPE, HCCL_TRANSPORT
from cannstream.capture.records import HCCL, NO_ID, Ints
from cannstream.events.table import Choice, Fields, SharedValue, present

MAX_CONTEXTS = 32768

# Addresses differ every time and are in no event, so they are left out of the digest.
_DESCRIBING_BYTES = ((24, 32), (40, 60), (64, 68), (72, 80), (88, 96), (112, 120), (124, 140))


class Transfers:
    """The `hccl_info` records of a placement: the latest for each span and context."""

    def __init__(self, placement: Placement) -> None:
        self._placement, self._details = placement, placement.transfers
        keys = _keys(self._details.holders, self._details.records["context"])
        order = np.argsort(keys, kind="stable")
        last = np.append(keys[order][1:] != keys[order][:-1], True)[: len(order)]
        self._rows, self._keys = order[last], keys[order][last]

    def context_sets(self) -> digest.Digests:
        """For each span, a digest of the contexts that its records name."""
        details = self._details
        named = Attached(details.records, details.holders[self._rows], len(details.latest) - 1)
        return named.summed(digest.combine(details.records["context"][self._rows]))

    def contexts(self, span: int) -> list[int]:
        start, end = np.searchsorted(self._keys, [span << 32, span + 1 << 32])
        contexts: list[int] = (self._keys[start:end] & NO_ID).tolist()
        return contexts

    def describe(self, spans: Ints, contexts: Ints, operators: OperatorLookup) -> Choice[SharedValue]:
        keys = _keys(spans, contexts)
        at = np.searchsorted(self._keys, keys)
        rows = np.where(padded(self._keys, -1)[at] == keys, padded(self._rows)[at], NONE)
        records, span_types = self._details.records, self._placement.paths.column("type")[spans]
        words = records.rows.view(np.uint32).reshape(-1, 64)
        contents = digest.of_words(np.concatenate([words[:, a // 4 : b // 4] for a, b in _DESCRIBING_BYTES], axis=1))

        def make(task: int, namer: Namer) -> SharedValue:
            master = namer.span_type(Span(HCCL, int(span_types[task]), 0)) == "master"
            return SharedValue(
                {"master": master} | ({} if rows[task] == NONE else _fields(records.rows[rows[task]], namer))
            )

        return operators.choose(operators.transfers, digest.combine(padded(contents)[rows], span_types), make)


def range_contexts(details: Attached, span: int) -> tuple[list[int], bool]:
    """The ids in a span's context ranges, and whether that is all of them."""
    contexts: list[int] = []
    for first, last in sorted(details.records["ids"][details.rows_of(span), :2].tolist()):
        ids = range(max(first, contexts[-1] + 1) if contexts else first, min(last + 1, NO_ID))
        contexts += ids[: MAX_CONTEXTS + 1 - len(contexts)]
    return contexts[:MAX_CONTEXTS], len(contexts) <= MAX_CONTEXTS


def _keys(spans: Ints, contexts: Any) -> Ints:
    keys: Ints = spans << 32 | contexts
    return keys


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
        transport=enum_name(HCCL_TRANSPORT, info["transport"]),
        link=enum_name(HCCL_LINK, info["link"]),
        data_type=enum_name(HCCL_DATA_TYPE, info["data_type"]),
        rdma_type=enum_name(HCCL_RDMA_TYPE, info["rdma_type"]),
        bytes=info["bytes"] if info["bytes"] < 2**63 else None,
        notify_id=str(info["notify"]),
        estimated_ns=round(estimated_ns) if abs(estimated_ns) < 2**62 else None,
    )
