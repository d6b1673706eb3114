"""Who keeps coming late.

Only the intervals between a rank's own launches are compared with its peers', so a clock's offset cancels, and its
drift is far below the threshold. A slow rank loses time in many intervals, and regains it in the few where its peers
wait. A fast rank does the reverse, and a clock that is set loses or gains once.
"""

from collections.abc import Container

import numpy as np

from cannstream.cluster.lineup import Series
from cannstream.cluster.ranks import Lane, Member
from cannstream.cluster.verdict import Verdict

WINDOW = 32
_STRIDE = 8
_LEAST_LOSSES = 5
_LOSSES_FOR_A_GAIN = 2.5
# Of an interval. Above any clock's drift, and the slewing that corrects it.
_LEAST_SHARE = 0.02
_TIMES_THE_PEERS = 4


def stragglers(
    lined: list[Series], least_seconds: float, accused: Container[Member]
) -> tuple[list[Verdict], dict[Lane, float]]:
    """The verdicts, and each rank's lateness in seconds. Those already `accused` are let go only well below the bar."""
    # The stages of a pipeline each have a rhythm of their own.
    lined = [each for each in lined if not each.has_pairs and len(each) > 1]
    if len(lined) < 2:
        return [], {}
    first = min(each.shift for each in lined)
    gaps = np.full((len(lined), max(each.shift + len(each) for each in lined) - first - 1), np.nan)
    for row, each in zip(gaps, lined, strict=True):
        row[each.shift - first :][: len(each) - 1] = np.diff(each.times) / 1e9
    seen = (~np.isnan(gaps)).sum(axis=0)
    # Two ranks that are ahead of the rest in being read do not speak for the group.
    gaps[:, seen < min(len(lined), 3)] = np.nan
    ordered, columns = np.sort(gaps, axis=0), np.arange(gaps.shape[1])
    usual = (ordered[(seen - 1) // 2, columns] + ordered[seen // 2, columns]) / 2
    excess = (gaps - usual) * (2 if len(lined) == 2 else 1)
    bar = np.maximum(least_seconds, _LEAST_SHARE * usual)
    losses, gains = excess > bar, excess < -bar
    # How much a rank strays from the others, whichever way.
    unrest = np.nan_to_num(np.abs(excess))
    all_unrest = unrest.sum(axis=0)

    verdicts, lateness = [], {}
    for at, each in enumerate(lined):
        known = np.flatnonzero(~np.isnan(excess[at]))
        lateness[each.lane] = 0.0
        if losses[at].sum() < 2:
            continue
        latest = None
        for stop in range(len(known), 0, -_STRIDE):
            window = known[max(stop - WINDOW, 0) : stop]
            lost, gained = int(losses[at, window].sum()), int(gains[at, window].sum())
            if lost < 2 or lost <= gained:
                continue
            window = window[np.argmax(losses[at, window]) :]
            behind = np.cumsum(excess[at, window])
            behind -= np.minimum.accumulate(np.minimum(behind, 0))
            is_now = stop == len(known)
            if is_now:
                lateness[each.lane] = float(behind.mean())
            own_unrest = unrest[at, window].sum()
            peers_unrest = (all_unrest[window].sum() - own_unrest) / (len(lined) - 1)
            is_proven = (
                lost >= _LEAST_LOSSES * (3 if len(lined) == 2 else 1)
                and lost >= _LOSSES_FOR_A_GAIN * gained
                and (len(lined) == 2 or own_unrest >= _TIMES_THE_PEERS * peers_unrest)
            )
            if is_proven or (is_now and each.lane.member in accused):
                latest = (window, behind, lost, is_now)
                break
        if latest:
            window, behind, lost, is_now = latest
            times = each.times[window[losses[at, window]] + first - each.shift + 1]
            mean, most = float(behind.mean()), float(behind.max())
            evidence = {
                "lateness_seconds": round(mean, 6),
                "most_lateness_seconds": round(most, 6),
                "intervals": len(window),
                "slow_intervals": lost,
            }
            charge = f"keeps launching its collectives late, by {mean * 1e3:.1f} ms on average"
            lane, end_ns = each.lane, None if is_now else int(times[-1])
            about = (lane.member, lane.group, lane.rank, len(lined))
            verdicts.append(Verdict("straggler", *about, int(times[0]), charge, evidence, end_ns))
    return verdicts, lateness
