"""Who keeps its peers waiting on the device.

A collective ends on all ranks at about one moment, so the rank on which it was shortest came last, and the others
waited by the difference. Only durations are compared, so the clocks do not matter.
"""

import math
from collections.abc import Container

import numpy as np

from cannstream.cluster.hang import Stall
from cannstream.cluster.lineup import Series
from cannstream.cluster.ranks import DURATION, KIND, Lane, Member, Words
from cannstream.cluster.verdict import Verdict

WINDOW = 512
# In these no rank can finish before all have come. A broadcast's root, for one, need not wait.
_BINDING = ("allreduce", "allgather", "reducescatter")
_LEAST_LATE = 5
_LATE_FOR_AN_EARLY = 2.5
_TIMES_THE_PEERS = 4
# Of the collective's usual duration, and of the time that has passed.
_LEAST_SHARE = 0.1
_LEAST_COST = 0.01
# That any rank would be late so often, if all were equally prone to it.
_CHANCE = 1e-6
# It is over after this many punctual collectives, and this many times its longest punctual stretch.
_CALM = 32
_CALM_STRETCHES = 3


def latecomers(
    lined: list[Series], least_seconds: float, accused: Container[Member], words: Words
) -> tuple[list[Stall], dict[Lane, float]]:
    """The verdicts with those who waited, and each rank's lateness in seconds."""
    lined = [each for each in lined if (each.rows[:, DURATION] > 0).any()]
    if len(lined) < 2:
        return [], {}
    first, binding = min(each.shift for each in lined), [words.number(name) for name in _BINDING]
    took = np.full((len(lined), max(each.shift + len(each) for each in lined) - first), np.nan)
    for row, each in zip(took, lined, strict=True):
        counts = (each.rows[:, DURATION] > 0) & np.isin(each.rows[:, KIND], binding)
        row[each.shift - first :][: len(each)] = np.where(counts, each.rows[:, DURATION] / 1e9, np.nan)
    seen = (~np.isnan(took)).sum(axis=0)
    # Logs come in bursts, and the few ranks whose logs are in do not speak for the group.
    took[:, seen < max(min(len(lined), 3), len(lined) // 2 + 1)] = np.nan
    ordered, columns = np.sort(took, axis=0), np.arange(took.shape[1])
    usual = (ordered[(seen - 1) // 2, columns] + ordered[seen // 2, columns]) / 2
    waited = (usual - took) * (2 if len(lined) == 2 else 1)
    bar = np.maximum(least_seconds, _LEAST_SHARE * usual)
    late, early = waited > bar, waited < -bar
    caused = np.where(late, waited, 0)
    all_late, all_caused = late.sum(axis=0), caused.sum(axis=0)

    verdicts, lateness = [], {}
    for at, each in enumerate(lined):
        lane, member = each.lane, each.lane.member
        lateness[lane] = 0.0
        lates = np.flatnonzero(late[at])
        # It may only have waited for a send, whose sender is not to be seen here.
        if len(lates) < 2 or member.has_pairs:
            continue
        known = np.flatnonzero(~np.isnan(waited[at]))
        window = known[known <= lates[-1]][-WINDOW:]
        lates = lates[lates >= window[0]]
        calm = max(_CALM, _CALM_STRETCHES * int(np.diff(lates).max(initial=0)))
        if is_now := bool((known > lates[-1]).sum() < calm):
            window = known[known >= window[0]]
        times, total = each.times[lates + first - each.shift], float(caused[at, window].sum())
        # A rank that is lined up wrongly is as often early as late.
        if len(lates) < _LATE_FOR_AN_EARLY * early[at, window].sum():
            continue
        is_proven = (
            len(lates) >= _LEAST_LATE
            and total >= _LEAST_COST * (times[-1] - times[0]) / 1e9
            and total >= _TIMES_THE_PEERS * (all_caused[window].sum() - total) / (len(lined) - 1)
            and _chance(len(lates), int(all_late[window].sum()), len(lined)) < _CHANCE
        )
        if not (is_proven or (is_now and member in accused and len(lates) >= _LEAST_LATE)):
            continue
        mean = total / len(lates)
        lateness[lane] = mean if is_now else 0.0
        evidence = {
            "lateness_seconds": round(mean, 6),
            "most_lateness_seconds": round(float(caused[at, window].max()), 6),
            "collectives": len(window),
            "late_collectives": len(lates),
        }
        charge = f"keeps its peers' devices waiting, by {mean * 1e3:.1f} ms on average when it is late"
        about, end_ns = (member, lane.group, lane.rank, len(lined)), None if is_now else int(times[-1])
        verdicts.append(Verdict("straggler", *about, int(times[0]), charge, evidence, end_ns, "device"))
    waiting = frozenset(each.lane.member for each in lined) - {verdict.member for verdict in verdicts}
    return [Stall(verdict, waiting) for verdict in verdicts], lateness


def _chance(own: int, total: int, ranks: int) -> float:
    """Chernoff's bound on some rank getting `own` of `total` marks that fall at random."""
    share, fair = own / total, 1 / ranks
    if share <= fair:
        return 1.0
    rest = (1 - share) * math.log((1 - share) / (1 - fair)) if own < total else 0.0
    return ranks * math.exp(-total * (share * math.log(share / fair) + rest))
