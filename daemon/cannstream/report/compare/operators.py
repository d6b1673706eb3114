"""Changes in operators and collectives: in their speed, their shapes, their number of calls, and their presence."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import exp, log
from statistics import mean, quantiles

from cannstream.events.types import OTHER
from cannstream.report.compare.noise import (
    CALL_SCATTER,
    CHANCE,
    SMALLEST_CHANGE,
    Difference,
    Reading,
    Readings,
    difference,
    merged,
    quiet,
    shows_scatter,
    typical,
)
from cannstream.report.compare.ranks import Change, Pair, Rank, Second, Usage, named, pooled, seconds_of
from cannstream.report.compare.speed import Speeds, shape_times

# A change in only some ranks has many more chances to be noise.
SMALLEST_IN_ONE_RANK = 0.1
_FEWEST_FOR_A_DEVICE = 4
# With this many seconds and steps, the same number of calls in each is no accident.
_STEADY_SECONDS, _STEADY_STEPS = 3, 6

Table = Callable[[Second], Mapping[str, Usage]]


def operator_changes(pairs: Sequence[Pair], *, by_step: bool) -> Iterator[Change]:
    """Without steps, times are those of the earlier run's calls, and the numbers of calls are not compared."""
    operators = _Calls(lambda second: second.operators, pairs, by_step)
    speeds = Speeds(operators.names, pairs)
    factors = _device_factors(speeds, len(pairs))
    for is_slower in (True, False):
        if at := [at for at, factor in enumerate(factors) if _is_change(factor) and (factor > 1) == is_slower]:
            before_ns, factor = mean(pairs[one].before[0].compute_ns() for one in at), mean(factors[one] for one in at)
            detail = f"its operators alike take {_more_or_less(factor)} time, unlike those of other ranks"
            yield Change(
                "device", "Computing", before_ns, before_ns * factor, detail, named([pairs[n] for n in at], pairs)
            )
    for op_type in operators.names:
        for ranks, before_ns, after_ns, detail in operators.arrivals(op_type):
            yield Change("operator", op_type, before_ns, after_ns, detail, ranks, op_type)
        if change := _changed(op_type, operators, speeds, factors):
            yield change


def collective_changes(pairs: Sequence[Pair], *, by_step: bool) -> Iterator[Change]:
    """A collective's time is mostly waiting, so only its calls are compared here."""
    collectives = _Collectives(lambda second: second.collectives, pairs, by_step)
    for name in collectives.names:
        for ranks, before_ns, after_ns, detail in collectives.arrivals(name):
            yield Change("communication", name, before_ns, after_ns, detail, ranks)
        parts, scatter = collectives.counts(name)
        at = _standing_out(parts, scatter) or collectives.sharing(name)
        if (calls := difference(merged(parts[each] for each in at), scatter)) and calls.exceeds():
            some = [pairs[each] for each in at]
            before_ns, after_ns = (collectives.time_ns(name, ranks) for ranks in pooled(some)[1:])
            yield Change("communication", name, before_ns, after_ns, _calls(calls), named(some, pairs))


def _standing_out(parts: Sequence[Readings], scatter: float = CALL_SCATTER) -> list[int]:
    """The pairs with the largest change and those that changed the same way, unless the others did so too."""
    if len(parts) < 2:
        return []
    found = {at: difference(part, scatter, CHANCE / len(parts)) for at, part in enumerate(parts)}
    changes = {at: log(each.ratio) for at, each in found.items() if each and each.exceeds(SMALLEST_IN_ONE_RANK)}
    if not changes:
        return []
    largest = max(changes.values(), key=abs)
    some = [at for at, change in changes.items() if change * largest > 0]
    rest = difference(merged(part for at, part in enumerate(parts) if changes.get(at, 0) * largest <= 0), scatter)
    return [] if rest and log(rest.ratio) / largest > 0.5 else some


class _Calls:
    """Says of the rows of one table which ranks have them, how often, and for how long."""

    def __init__(self, table: Table, pairs: Sequence[Pair], by_step: bool) -> None:
        self.table, self.pairs, self.by_step = table, pairs, by_step
        ranks = [rank for pair in pairs for rank in (*pair.before, *pair.after)]
        self.names = sorted({name for second in seconds_of(ranks, whole=by_step) for name in table(second)} - {OTHER})

    def having(self, name: str, ranks: Sequence[Rank]) -> list[Rank]:
        return [rank for rank in ranks if any(name in self.table(second) for second in rank.seconds)]

    def sharing(self, name: str) -> list[int]:
        return [at for at, pair in enumerate(self.pairs) if all(self.having(name, side) for side in pair[1:])]

    def time_ns(self, name: str, ranks: Sequence[Rank]) -> float:
        """For one of the ranks that have it."""
        if not (ranks := self.having(name, ranks)):
            return 0
        if not self.by_step:
            return sum(self.table(s)[name].total_ns for s in seconds_of(ranks) if name in self.table(s)) / len(ranks)
        return typical(Reading(s.number, usage.total_ns, s.steps, s.steps) for s, usage in self._known(name, ranks))

    def counts(self, name: str) -> tuple[list[Readings], float]:
        """Calls a step for each pair, and their scatter: that of random arrivals, unless they are seen to be steady."""
        parts, is_steady, share = [Readings() for _ in self.pairs], True, 0
        for at in self.sharing(name) if self.by_step else ():
            share += 1
            for ranks, side in zip(self.pairs[at][1:], (parts[at].before, parts[at].after), strict=True):
                ranks = self.having(name, ranks)
                for rank in ranks:
                    known = list(self._known(name, [rank]))
                    is_long = len(known) >= _STEADY_SECONDS and sum(s.steps for s, _ in known) >= _STEADY_STEPS
                    is_steady &= (is_long or rank.is_regular) and len({u.calls / s.steps for s, u in known}) == 1
                    side += [Reading(s.number, u.calls, s.steps, max(u.calls, 1) / len(ranks)) for s, u in known]
        # Ranks that make the same calls are one sample of them, however many they are.
        return parts, 0 if is_steady else share**0.5

    def arrivals(self, name: str) -> Iterator[tuple[str, float, float, str]]:
        """The ranks, times and description of a row that only one of the runs has."""
        for is_new in (True, False):
            times = {}
            for at, pair in enumerate(self.pairs):
                with_it, without = (pair.after, pair.before) if is_new else (pair.before, pair.after)
                if not self.having(name, without) and self._is_usual(name, with_it):
                    times[at] = self.time_ns(name, with_it)
                    if times[at] <= 2 * self._hidden_ns(without):
                        del times[at]
            if times:
                ranks, time_ns = named([self.pairs[at] for at in times], self.pairs), mean(times.values())
                yield (
                    (ranks, 0, time_ns, "only in the later run")
                    if is_new
                    else (ranks, time_ns, 0, "only in the earlier run")
                )

    def _is_usual(self, name: str, ranks: Sequence[Rank]) -> bool:
        """What runs only now and then, as in an evaluation, may have fallen outside the other run's capture."""
        seconds = list(seconds_of(self.having(name, ranks), whole=self.by_step))
        having = sum(second.steps or 1 for second in seconds if name in self.table(second))
        return having > self.by_step * sum(second.steps for second in seconds) / 2

    def _hidden_ns(self, ranks: Sequence[Rank]) -> float:
        """The most time that one name can have in the rows of all others."""
        seconds = list(seconds_of(ranks, whole=self.by_step))
        tables = [table for second in seconds if OTHER in (table := self.table(second))]
        divisor = sum(second.steps for second in seconds) if self.by_step else len(ranks)
        return sum(min(usage.total_ns for usage in table.values()) for table in tables) / max(divisor, 1)

    def _known(self, name: str, ranks: Sequence[Rank]) -> Iterator[tuple[Second, Usage]]:
        """Leaves out the seconds in which it may be in the row of all others."""
        for second in seconds_of(ranks, whole=True):
            if name in (table := self.table(second)) or OTHER not in table:
                yield second, table.get(name, Usage(0, 0))


class _Collectives(_Calls):
    """Leaves out of a collective's time what it spent waiting for a rank that paused."""

    def time_ns(self, name: str, ranks: Sequence[Rank]) -> float:
        if not (self.by_step and (ranks := self.having(name, ranks))):
            return super().time_ns(name, ranks)
        return mean(quiet(usage.total_ns / s.steps for s, usage in self._known(name, [rank])) for rank in ranks)


def _device_factors(speeds: Speeds, count: int) -> list[float]:
    """By how much each device as a whole became slower, which is then not held against its operators."""
    factors, changed = [], []
    for at in range(count):
        parts = [each[at] for each in speeds.readings.values()]
        logs = [log(found.ratio) for part in parts if (found := difference(part))]
        factor = 1.0
        if len(logs) >= _FEWEST_FOR_A_DEVICE and (whole := difference(merged(map(_relative, parts)))):
            low, middle, high = quantiles(logs, method="inclusive")
            if not _is_change(exp(middle)):
                factor = exp(middle)
            elif low * high > 0 and min(abs(low), abs(high)) > abs(middle) / 2 and whole.margin < abs(middle):
                factor = exp(middle)
                changed.append(at)
        factors.append(factor)
    # What happened on every rank happened to the operators.
    is_everywhere = len(changed) == count and len({factor > 1 for factor in factors}) == 1
    return [1.0] * count if is_everywhere else factors


def _relative(part: Readings) -> Readings:
    """Each call with the same weight, and as a multiple of the earlier run's, so that operators can be added up."""
    unit = typical(part.before) or 1
    return Readings(
        *(
            [Reading(s.second, s.cases * s.value / unit, s.cases, s.cases) for s in side]
            for side in (part.before, part.after)
        )
    )


def _changed(op_type: str, operators: _Calls, speeds: Speeds, factors: Sequence[float]) -> Change | None:
    """Its time is its calls, times the work in a call, times its speed. Each is tested by itself."""
    factors = [_own_share(factor, part) for factor, part in zip(factors, speeds.readings[op_type], strict=True)]
    like, plain = (
        [part.discounted(factor) for part, factor in zip(parts, factors, strict=True)]
        for parts in (speeds.readings[op_type], speeds.per_call[op_type])
    )
    counts, scatter = operators.counts(op_type)
    at = _standing_out(like) or _standing_out(counts, scatter) or operators.sharing(op_type)
    pairs = [operators.pairs[each] for each in at]
    _, before, after = pooled(pairs)
    if not (speed := difference(merged(like[each] for each in at))):
        return None
    details = []
    shapes = shape_times(op_type, before).keys(), shape_times(op_type, after).keys()
    if is_speed_changed := speed.exceeds() and op_type not in speeds.unknown:
        detail = f"{_more_or_less(speed.ratio)} time"
        if op_type not in speeds.unmatched:
            details.append(f"{detail} for the same work")
        else:
            details.append(f"{detail} a call" + ", with other shapes" * (all(shapes) and shapes[0] != shapes[1]))
    if op_type not in speeds.unmatched:
        readings = merged(plain[each] for each in at).discounted(speed.ratio)
        if shows_scatter(readings) and (mix := difference(readings)) and mix.exceeds():
            details.append(f"a mix of shapes that takes {_more_or_less(mix.ratio)} time")
    if (calls := difference(merged(counts[each] for each in at), scatter)) and calls.exceeds():
        details.append(_calls(calls))
    if not details or not (before_ns := operators.time_ns(op_type, before)):
        return None
    # If only its speed changed, the later run's time would add the noise of its load.
    after_ns = before_ns * speed.ratio if len(details) == is_speed_changed else operators.time_ns(op_type, after)
    ranks = named(pairs, operators.pairs)
    return Change("operator", op_type, before_ns, after_ns, " and ".join(details), ranks, op_type)


def _own_share(factor: float, readings: Readings) -> float:
    """An operator that a slow device spares has not become faster."""
    if _is_change(factor) and (found := difference(readings)):
        return sorted((1.0, found.ratio, factor))[1]
    return factor


def _is_change(factor: float) -> bool:
    return abs(log(factor)) > log(1 + SMALLEST_CHANGE)


def _more_or_less(ratio: float) -> str:
    return f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'less'}"


def _calls(calls: Difference) -> str:
    after = round(calls.after, 2)
    return f"{after:,g} {'call' if after == 1 else 'calls'} a step in place of {round(calls.before, 2):,g}"
