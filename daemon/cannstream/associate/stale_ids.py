"""Ids that a window's records do not give, but may have given while fewer of them had arrived.

After a crash it is not known what was sent since the checkpoint, so these ids are retracted to be safe. Bounds are
taken from every span, redundant or not, since each may have been on a path once. Ordinary records give none.
"""

import numpy as np

from cannstream.associate.details import MAX_CONTEXTS
from cannstream.associate.paths import NONE, Level, spread_ranges
from cannstream.associate.placement import Placement
from cannstream.associate.view import event_keys
from cannstream.capture.records import HCCL, Flags, Ints, Records, Rows

_MAX_IDS = 1 << 18

# The keys of the events, and their stamps.
StaleIds = tuple[Rows, Ints]


def of_tasks(placement: Placement, counts: Ints, may_be_kernel: Flags, is_ffts: Flags) -> StaleIds:
    """`counts` is how many tasks each of the window's track records gives now."""
    nodes, hccls = placement.paths.node, placement.paths.with_redundant(HCCL)
    contexts, ranges = placement.node_contexts.records, placement.hccl_contexts.records
    transfers = placement.transfers.records
    as_kernel = _within(placement, nodes, contexts, np.maximum(contexts["count"], 1).astype(np.int64)) * may_be_kernel
    in_ranges = _within(placement, hccls, ranges, ranges["ids"][:, 1].astype(np.int64) - ranges["ids"][:, 0] + 1)
    described = _within(placement, hccls, transfers, np.ones(len(transfers), np.int64))
    is_both = may_be_kernel & ~is_ffts & (in_ranges > 0)
    most = 1 + np.minimum(as_kernel, 55) + is_both + np.minimum(np.maximum(in_ranges, described - 1), MAX_CONTEXTS)
    extra = np.maximum(most - counts, 0)
    extra[np.cumsum(extra) > _MAX_IDS] = 0
    record, numbers = spread_ranges(counts, extra)
    tracks = placement.tasks.records
    return event_keys(tracks.places[record], tracks["stamp"][record], numbers), tracks["stamp"][record]


def of_collectives(placement: Placement, collectives: Ints) -> StaleIds:
    """Node spans that hold communication and are not among `collectives`."""
    paths, keys = placement.paths, placement.all_tasks.keys
    communication = keys[paths.with_redundant(HCCL).outermost(keys) != NONE]
    nodes = paths.spans.take(np.setdiff1d(paths.holding_any(paths.node, communication), collectives))
    nodes = nodes.where(placement.window.owns(nodes.first))
    return event_keys(nodes.places, nodes.first), nodes.first


def of_fusions(placement: Placement) -> StaleIds:
    fusions = placement.fusions
    orphans = fusions.records.where((fusions.holders == NONE) & placement.window.owns(fusions.records["stamp"]))
    return event_keys(orphans.places, orphans["stamp"]), orphans["stamp"]


def _within(placement: Placement, level: Level, details: Records, weights: Ints) -> Ints:
    """For each task, the summed weight of the details that share a span of this level with it."""
    keys = placement.paths.keys(details)
    order = np.argsort(keys)
    running = np.append(0, np.cumsum(weights[order]))
    first, end = np.searchsorted(keys[order], level.extent(placement.tasks.keys), "right")
    sums: Ints = running[end] - running[first]
    return sums
