"""Whose operator, count or data type differs from the other ranks'."""

from collections.abc import Iterator

import numpy as np

from cannstream.cluster.alignment import Series, agrees, is_whole, overlap, side_by_side
from cannstream.cluster.ranks import UNKNOWN, NameCodes
from cannstream.cluster.verdict import Verdict, described
from cannstream.events.table import Ints

# The fault is over after this many collectives that agree.
CALM = 32


def mismatches(aligned: list[Series], names: NameCodes) -> Iterator[Verdict]:
    reference = aligned[0]
    if all(agrees(each, reference, each.shift) for each in aligned[1:]):
        return
    signs, first = side_by_side(aligned, [each.signs for each in aligned], UNKNOWN)
    usual = _usual(signs)
    for row, each in zip(signs, aligned, strict=True):
        compared = (row != UNKNOWN) & (usual != UNKNOWN)
        odd = np.flatnonzero(compared & (row != usual))
        if not len(odd):
            continue
        peer = aligned[int(np.argmax(signs[:, odd[0]] == usual[odd[0]]))]
        rows = odd + first - each.shift
        never_agreed = len(odd) == compared.sum()
        # It may be another job's.
        if never_agreed and not (each.history.capture.job or is_whole(aligned)):
            continue
        if not _stands(each, peer, rows):
            continue
        ours, theirs = described(each.rows[rows[0]], names), described(peer.rows[odd[0] + first - peer.shift], names)
        differing = [name for name in ("operator", "data_type", "count") if ours.get(name) != theirs.get(name)]
        own, others = (", ".join(f"{name} {what.get(name)}" for name in differing) for what in (ours, theirs))
        evidence = {
            **ours,
            **{f"expected_{name}": value for name, value in theirs.items()},
            "differs_in": differing,
            "seq": int(each.seqs[rows[0]]),
            "mismatched_collectives": len(odd),
        }
        end_ns = int(each.times[rows[-1]]) if compared[odd[-1] + 1 :].sum() >= CALM else None
        history, description = each.history, f"launched a collective with {own}, where its peers have {others}"
        about = (history.capture, history.group, history.rank, len(aligned))
        yield Verdict("mismatch", *about, int(each.times[rows[0]]), description, evidence, end_ns)


def _usual(signs: Ints) -> Ints:
    """What most ranks launched. Between two ranks, what both have launched at some other time."""
    if len(signs) == 2:
        familiar = np.isin(signs, np.intersect1d(signs[0], signs[1])) & (signs != UNKNOWN).all(axis=0)
        decided = (familiar[0] != familiar[1]) | (signs[0] == signs[1])
        return np.where(decided, np.where(familiar[0], signs[0], signs[1]), UNKNOWN)
    present = (signs != UNKNOWN).sum(axis=0)
    # A majority, if there is one, holds the middle place. UNKNOWN sorts first.
    middle = np.sort(signs, axis=0)[len(signs) - 1 - present // 2, np.arange(signs.shape[1])]
    votes = (signs == middle).sum(axis=0)
    return np.where((2 * votes > present) & (votes > 1), middle, UNKNOWN)


def _stands(series: Series, peer: Series, odd_rows: Ints) -> bool:
    """Whether no other way of lining the two up clears the rank."""
    by_clock = series.by_clock - peer.by_clock
    if agrees(series, peer, by_clock):
        return False
    for shift in (np.flatnonzero(peer.signs == series.signs[odd_rows[0]]) - odd_rows[0])[-256:].tolist():
        start, stop = overlap(series, peer, shift)
        if 2 * (stop - start) >= min(len(series), len(peer)) and agrees(series, peer, shift):
            return False
    shift = series.shift - peer.shift
    if (series.is_sure and peer.is_sure) or shift == by_clock:
        return True
    return shift == series.by_seq - peer.by_seq and not np.isin(series.signs[odd_rows], peer.signs).any()
