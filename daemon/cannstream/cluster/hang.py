"""Who never joined a collective that others wait in.

Only a rank's own daemon can vouch for its silence, so no two clocks are compared, and a daemon that is behind or down
accuses nobody.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cannstream.cluster.describe import described
from cannstream.cluster.lineup import Series
from cannstream.cluster.ranks import Member, Words
from cannstream.cluster.verdict import Verdict
from cannstream.events.table import Fields, present

# A host launches ahead of its device, but not without end. Peers that went further than this were not held up.
MOST_RUN_AHEAD = 256
_MOST_AT_FIRST_COLLECTIVE = 8
_BEGAN_TOGETHER_NS = 60 * 10**9


@dataclass(frozen=True, slots=True)
class Stall:
    verdict: Verdict
    waiting: frozenset[Member]


def stalls(lined: list[Series], idle: list[Member], timeout: float, words: Words) -> Iterator[Stall]:
    """`idle` are the job's captures that have launched no collective at all."""
    ends = {each: _end(each, lined[0]) for each in lined}
    front = max(ends.values())
    leaders = [each for each in lined if ends[each] == front]
    if any((ended := each.lane.member.ended) and ended.clean for each in leaders):
        return
    waiting = [each for each in leaders if each.lane.member.silence(each.lane) >= timeout / 2]
    if not waiting:
        return
    witness = max(waiting, key=len)

    def stall(member: Member, rank: int | None, row: int, time_ns: int, silence: float) -> Stall:
        what, seq = described(witness.rows[row], words), int(witness.seqs[row])
        ranks = sorted(each.lane.rank for each in waiting if each.lane.rank is not None)
        evidence: Fields = present(
            **what,
            seq=seq,
            seq_counted_by_rank=witness.lane.rank,
            waiting=len(waiting),
            waiting_ranks=ranks[:64],
            collectives_behind=len(witness) - row,
            silent_seconds=None if math.isinf(silence) else round(silence, 1),
            capture_ended_uncleanly=math.isinf(silence),
        )
        charge = f"never joined {what.get('operator', 'collective')} {seq}, which {len(waiting)} of its peers launched"
        verdict = Verdict("hang", member, witness.lane.group, rank, len(lined), time_ns, charge, evidence)
        return Stall(verdict, frozenset(each.lane.member for each in waiting))

    for each in lined:
        member, behind = each.lane.member, front - ends[each]
        row = len(witness) - behind
        if not 0 < behind <= MOST_RUN_AHEAD or row < 1 or member.awaits_a_pair:
            continue
        usual_gap = (witness.times[row] - witness.times[row - 1]) / 1e9
        if (silence := member.silence(each.lane)) >= usual_gap + timeout:
            yield stall(member, each.lane.rank, row, int(each.times[-1]), silence)

    # A rank that hangs before its first collective has no rank yet: it is known only as the one that is left over.
    seated = {each.lane.local_rank for each in lined}
    is_first = witness.seqs[0] == 0 and len(witness) <= _MOST_AT_FIRST_COLLECTIVE
    if is_first and witness.lane.size == len(lined) + 1 and (began := witness.lane.member.said("began")):
        near = [
            (member, its.time_ns)
            for member in idle
            if (its := member.said("began")) and abs(its.time_ns - began.time_ns) < _BEGAN_TOGETHER_NS
        ]
        if len(near) == 1 and near[0][0].whole_after_ns < 0 and (silence := near[0][0].silence(None)) >= timeout:
            rank = min(set(range(len(lined) + 1)) - seated)
            yield stall(near[0][0], rank, 0, near[0][1], silence)


def _end(series: Series, reference: Series) -> int:
    """Where it stopped, relative to the reference. In doubt, as near to it as the pattern allows, and never ahead."""
    level = len(reference) - len(series)
    if series.is_sure:
        return series.shift - level
    return min(min((shift - level for shift in series.fits), key=lambda end: (abs(end), -end)), 0)


def causes(found: list[Stall]) -> Iterator[Verdict]:
    """Leave out ranks that are absent only because they wait for another, unless they wait in a circle."""
    awaited: dict[Member, set[Member]] = {}
    for stall in found:
        for member in stall.waiting:
            awaited.setdefault(member, set()).add(stall.verdict.member)
    excused = {stall.verdict.member for stall in found} - awaited.keys()
    roots = set(excused)
    while more := {member for member, others in awaited.items() if member not in excused and others & excused}:
        excused |= more
    return (stall.verdict for stall in found if stall.verdict.member in roots or stall.verdict.member not in excused)
