"""Changes in the time of a step, and in the parts of it that are no kernels: transfers, idleness and waiting."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from math import log
from statistics import mean, median_low

from cannstream.events.text import counted
from cannstream.report.compare.noise import (
    CHANCE,
    SMALLEST_CHANGE,
    Difference,
    Reading,
    Readings,
    difference,
    merged,
    quiet,
    typical,
)
from cannstream.report.compare.ranks import Change, Pair, Rank, Second, Side, named, pooled, seconds_of
from cannstream.report.figures import PAUSE_FACTOR

SMALLEST_LINK_CHANGE = 0.1
_STEP_SCATTER = 0.01
_FEWEST_STEPS = 3
_IDLE = "the device has nothing to run, as when its host is late"


def step_readings(run: Side, other: Side) -> list[Reading]:
    """The run's steps, without its pauses. Ranks wait for each other, so each is the median over the ranks."""
    compute_ns = _step_compute_ns(run)
    # A capture with no device logs is paced like the rest, or else its host's bursts would pass for its steps.
    usual_ns = min((compute_ns or _step_compute_ns(other)).values(), default=0)
    series = [list(_paced(durations, compute_ns.get(capture, usual_ns))) for capture, durations in run.steps.items()]
    if not any(series):
        series = [list(_paced(durations, compute_ns.get(capture, 0))) for capture, durations in run.steps.items()]
    if not any(series):
        series = [[_mean_step(second) for second in rank.whole if second.steps_ns > 0] for rank in run.ranks.values()]
    steps = [median_low(filter(None, ranks)) for ranks in zip_longest(*series)]
    longest_ns = PAUSE_FACTOR * median_low(steps)[0] if steps else 0
    return [Reading(at, ns * count, count, 1) for at, (ns, count) in enumerate(steps) if ns <= longest_ns]


def step_difference(readings: Readings) -> Difference | None:
    return difference(readings, _STEP_SCATTER)


def typical_step(readings: list[Reading]) -> float:
    return typical(readings, _STEP_SCATTER)


def _step_compute_ns(run: Side) -> dict[str, float]:
    return {capture: rank.compute_ns() for rank in run.ranks.values() if rank.whole for capture in rank.captures}


def _mean_step(second: Second) -> tuple[float, int]:
    """Without the longest step, which may hold a pause, unless the device worked in it for the other steps too."""
    rest_ns, others = second.steps_ns - second.longest_step_ns, second.steps - 1
    if others and second.longest_step_ns and rest_ns / others >= second.compute_ns / second.steps:
        return rest_ns / others, others
    return second.steps_ns / second.steps, second.steps


def _paced(durations: Sequence[int], compute_ns: float) -> Iterator[tuple[float, int]]:
    """A host may launch several steps at once and then wait for them all. Gives their mean, and their number."""
    total_ns = count = 0
    for duration_ns in durations:
        total_ns, count = total_ns + duration_ns, count + 1
        if total_ns >= count * compute_ns / 2:
            yield total_ns / count, count
            total_ns = count = 0


def link_changes(pairs: Sequence[Pair], *, by_step: bool) -> Iterator[Change]:
    """One entry for each kind of link, with the figures of the ranks that changed most."""
    everyone = [rank for pair in pairs for rank in (*pair.before, *pair.after)]
    for link in sorted({link for second in seconds_of(everyone) for link in second.links}):
        parts = [Readings(*(_transfers(link, ranks, by_step) for ranks in pair[1:])) for pair in pairs]
        each = {at: found for at, part in enumerate(parts) if (found := difference(part, chance=CHANCE / len(parts)))}
        growths = {at: log(found.ratio) for at, found in each.items() if found.exceeds(SMALLEST_LINK_CHANGE)}
        # A slow link also slows some of the transfers of the ranks at its other ends.
        largest = max(growths.values(), key=abs, default=0)
        at = [at for at, growth in growths.items() if abs(growth - largest) < SMALLEST_LINK_CHANGE] or list(each)
        if not ((found := difference(merged(parts[one] for one in at))) and found.exceeds(SMALLEST_LINK_CHANGE)):
            continue
        some = [pairs[one] for one in at]
        _, before, after = pooled(some)
        before_ns = found.before if by_step else _total(link, before)[0] / len(before)
        speeds = [size / max(time_ns, 1) for time_ns, size in (_total(link, before), _total(link, after))]
        detail = f"{speeds[1]:.1f} GB/s in place of {speeds[0]:.1f}"
        if by_step and speeds[0] and abs((volume := found.ratio * speeds[1] / speeds[0]) - 1) > SMALLEST_LINK_CHANGE:
            detail += f", for {volume:.2g} times the bytes"
        if (others := len(growths) - len(at)) > 0:
            detail += f"; {counted(others, 'other rank')} changed less"
        yield Change("link", f"{link} transfers", before_ns, before_ns * found.ratio, detail, named(some, pairs))


def _transfers(link: str, ranks: Sequence[Rank], by_step: bool) -> list[Reading]:
    """The time of the transfers for one step, or else for one byte."""
    return [
        Reading(second.number, usage.total_ns, second.steps if by_step else second.link_bytes.get(link, 0), usage.calls)
        for second in seconds_of(ranks)
        if (usage := second.links.get(link))
    ]


def _total(link: str, ranks: Sequence[Rank]) -> tuple[int, int]:
    seconds = [second for second in seconds_of(ranks) if link in second.links]
    return sum(s.links[link].total_ns for s in seconds), sum(s.link_bytes.get(link, 0) for s in seconds)


def idle_changes(pairs: Sequence[Pair], step: Difference, changes: Sequence[Change]) -> Iterator[Change]:
    """Idle time that doubled or halved in every step, even if the rank had the time to spare."""
    for sign in (1, -1):
        # A device that waits for its host is idle for as long as its work became shorter.
        least_ns = SMALLEST_CHANGE * step.before + sum(max(-sign * change.growth_ns, 0) for change in changes)
        found = []
        for pair in pairs:
            idle = _parts(pair.before, step.before)[0], _parts(pair.after, step.after)[0]
            less_ns, more = (idle[0], pair.after) if sign > 0 else (idle[1], pair.before)
            if mean(map(_idle_in_every_step, more)) > max(2 * less_ns, less_ns + least_ns):
                found.append((pair, *idle))
        if found:
            some, before, after = zip(*found, strict=True)
            yield Change("idle", "Idle time", mean(before), mean(after), _IDLE, named(some, pairs))


def _idle_in_every_step(rank: Rank) -> float:
    """The idle time that every second has, and that pauses cannot explain, since they make a step longer."""
    if sum(second.steps for second in rank.whole) < _FEWEST_STEPS:
        return 0
    shortest_ns = min(second.shortest_step_ns for second in rank.whole)
    unpaused_ns = max((second.idle_ns - second.steps_ns) / second.steps + shortest_ns for second in rank.whole)
    return min(unpaused_ns, *(second.idle_ns / second.steps for second in rank.whole))


def unexplained_changes(pairs: Sequence[Pair], step: Difference, changes: Sequence[Change]) -> Iterator[Change]:
    """Idle time, or else waiting, where the step changed by more than the other changes can account for."""
    growth_ns, least_ns = step.after - step.before, SMALLEST_CHANGE * step.before
    sign = 1 if growth_ns > 0 else -1
    # Ranks wait for each other's kernels, so kernels that take a tenth longer can add a tenth to the whole step.
    leverage = max(step.before / max(min(rank.compute_ns() for pair in pairs for rank in pair.before), 1), 1)
    explained_ns = sum(
        max(sign * c.growth_ns, 0) * (leverage if c.kind in ("operator", "device") else 2) for c in changes
    )
    if not step.exceeds() or (left_ns := abs(growth_ns) - explained_ns) < least_ns:
        return
    parts = [(_parts(pair.before, step.before), _parts(pair.after, step.after)) for pair in pairs]
    for column, kind, label, detail in (
        (0, "idle", "Idle time", _IDLE),
        (1, "waiting", "Waiting", "time in collectives that no kernel overlaps"),
    ):
        growths = [sign * (after[column] - before[column]) for before, after in parts]
        if max(growths) >= max(least_ns, left_ns / 2) and all(change.kind != kind for change in changes):
            at = [each for each, growth in enumerate(growths) if growth >= max(growths) / 2]
            before_ns, after_ns = (mean(parts[each][side][column] for each in at) for side in (0, 1))
            yield Change(kind, label, before_ns, after_ns, detail, named([pairs[each] for each in at], pairs))
            return


def _parts(ranks: Sequence[Rank], step_ns: float) -> tuple[float, float]:
    """The idle time and the waiting in a typical step."""
    idle, waiting = [], []
    for rank in (rank for rank in ranks if rank.whole):
        rest_ns = max(step_ns - rank.compute_ns(), 0)
        idle.append(min(quiet(second.idle_ns / second.steps for second in rank.whole), rest_ns))
        waiting.append((rest_ns - idle[-1]) * any(second.collectives for second in rank.whole))
    return (mean(idle), mean(waiting)) if idle else (0, 0)
