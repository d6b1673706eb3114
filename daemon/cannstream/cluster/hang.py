"""Who never joined a collective that others wait in.

Only a rank's own daemon can vouch for its silence, so no two clocks are compared, and a daemon that is behind or down
accuses nobody.
"""

import math
from collections.abc import Iterator

from cannstream.cluster.alignment import Series
from cannstream.cluster.ranks import NameCodes, RankCapture
from cannstream.cluster.verdict import Verdict, described
from cannstream.events.table import Fields, present

# A host launches ahead of its device, but not without end. Peers that went further than this were not held up.
MOST_RUN_AHEAD = 256
_MOST_AT_FIRST_COLLECTIVE = 8
_BEGAN_TOGETHER_NS = 60 * 10**9


def hangs(aligned: list[Series], idle: list[RankCapture], timeout: float, names: NameCodes) -> Iterator[Verdict]:
    """`idle` are the job's captures that have launched no collective at all."""
    ends = {each: _end(each, aligned[0]) for each in aligned}
    front = max(ends.values())
    leaders = [each for each in aligned if ends[each] == front]
    if any((ended := each.history.capture.ended) and ended.clean for each in leaders):
        return
    waiting = [each for each in leaders if each.history.capture.silence(each.history) >= timeout / 2]
    if not waiting:
        return
    witness = max(waiting, key=len)

    def hung(capture: RankCapture, rank: int | None, row: int, time_ns: int, silence: float) -> Verdict:
        what, seq = described(witness.rows[row], names), int(witness.seqs[row])
        ranks = sorted(each.history.rank for each in waiting if each.history.rank is not None)
        evidence: Fields = present(
            **what,
            seq=seq,
            seq_counted_by_rank=witness.history.rank,
            waiting=len(waiting),
            waiting_ranks=ranks[:64],
            collectives_behind=len(witness) - row,
            silent_seconds=None if math.isinf(silence) else round(silence, 1),
            capture_ended_uncleanly=math.isinf(silence),
        )
        text = f"never joined {what.get('operator', 'collective')} {seq}, which {len(waiting)} of its peers launched"
        peers = frozenset(each.history.capture for each in waiting)
        return Verdict(
            "hang", capture, witness.history.group, rank, len(aligned), time_ns, text, evidence, waiting=peers
        )

    for each in aligned:
        capture, behind = each.history.capture, front - ends[each]
        row = len(witness) - behind
        if not 0 < behind <= MOST_RUN_AHEAD or row < 1 or capture.awaits_a_pair:
            continue
        usual_gap = (witness.times[row] - witness.times[row - 1]) / 1e9
        if (silence := capture.silence(each.history)) >= usual_gap + timeout:
            yield hung(capture, each.history.rank, row, int(each.times[-1]), silence)

    # A rank that hangs before its first collective has no rank yet: it is known only as the one that is left over.
    taken = {each.history.local_rank for each in aligned}
    is_first = witness.seqs[0] == 0 and len(witness) <= _MOST_AT_FIRST_COLLECTIVE
    if is_first and witness.history.size == len(aligned) + 1 and (began := witness.history.capture.latest("began")):
        near = [
            (capture, its.time_ns)
            for capture in idle
            if (its := capture.latest("began")) and abs(its.time_ns - began.time_ns) < _BEGAN_TOGETHER_NS
        ]
        if len(near) == 1 and near[0][0].whole_after_ns < 0 and (silence := near[0][0].silence(None)) >= timeout:
            rank = min(set(range(len(aligned) + 1)) - taken)
            yield hung(near[0][0], rank, 0, near[0][1], silence)


def _end(series: Series, reference: Series) -> int:
    """Where it stopped, relative to the reference. In doubt, as near to it as the pattern allows, and never ahead."""
    level = len(reference) - len(series)
    if series.is_sure:
        return series.shift - level
    return min(min((shift - level for shift in series.fits), key=lambda end: (abs(end), -end)), 0)


def causes(verdicts: list[Verdict]) -> Iterator[Verdict]:
    """Leave out ranks that are absent only because they wait for another, unless they wait in a circle."""
    awaited: dict[RankCapture, set[RankCapture]] = {}
    for verdict in verdicts:
        for capture in verdict.waiting:
            awaited.setdefault(capture, set()).add(verdict.capture)
    excused = {verdict.capture for verdict in verdicts} - awaited.keys()
    roots = set(excused)
    while more := {capture for capture, others in awaited.items() if capture not in excused and others & excused}:
        excused |= more
    return (verdict for verdict in verdicts if verdict.capture in roots or verdict.capture not in excused)
