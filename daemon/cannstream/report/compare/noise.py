"""Tells a change from noise.

A figure is added up over the ranks second by second, since ranks may share their load and so are no independent
samples. Seconds far from the median are dropped, and the rest are averaged. Two averages differ if the scatter between
seconds would put them that far apart less than once in a thousand times.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import hypot, log, sqrt
from statistics import median
from typing import NamedTuple

CHANCE = 1e-3
# Healthy devices differ by up to about this much, so a smaller change says nothing about the job.
SMALLEST_CHANGE = 0.03
# The standard deviation that one call's duration is taken to have at least, as a share of it.
CALL_SCATTER = 0.05
_OUTLIER_DEVIATIONS = 5
_FEWEST_FOR_OUTLIERS = 5


class Reading(NamedTuple):
    """An amount in one second, what it is divided by, and the number of calls or steps that it rests on."""

    second: int
    amount: float
    divisor: float
    cases: float

    @property
    def value(self) -> float:
        return self.amount / self.divisor


@dataclass
class Readings:
    """One figure in both runs."""

    before: list[Reading] = field(default_factory=list)
    after: list[Reading] = field(default_factory=list)

    def discounted(self, factor: float) -> "Readings":
        """The same, less a change by this factor that is already accounted for."""
        return Readings(self.before, [Reading(at, amount / factor, *rest) for at, amount, *rest in self.after])


def shows_scatter(readings: Readings) -> bool:
    """One second of each run does not show how much a figure varies by itself."""
    return any(len({reading.second for reading in side}) > 1 for side in (readings.before, readings.after))


def merged(parts: Iterable[Readings]) -> Readings:
    whole = Readings()
    for part in parts:
        whole.before += part.before
        whole.after += part.after
    return whole


class Difference(NamedTuple):
    """A figure's typical value in both runs, and how far apart noise can put their logarithms."""

    before: float
    after: float
    margin: float

    @property
    def ratio(self) -> float:
        return self.after / self.before

    def exceeds(self, least: float = SMALLEST_CHANGE) -> bool:
        return abs(log(self.ratio)) > max(self.margin, log(1 + least))


def difference(readings: Readings, scatter: float = CALL_SCATTER, chance: float = CHANCE) -> Difference | None:
    """None unless both runs have the figure. `scatter` is assumed of each call or step, even if none is seen."""
    sides = [_usual(_by_second(side), scatter) for side in (readings.before, readings.after)]
    if not all(any(reading.amount > 0 for reading in side) for side in sides):
        return None
    means = [_mean(side) for side in sides]
    freedom = sum(len(side) - 1 for side in sides)
    squares = sum(s.cases * (s.value / mean - 1) ** 2 for side, mean in zip(sides, means, strict=True) for s in side)
    margin = scatter * sqrt(-2 * log(chance))
    if freedom and squares / freedom > scatter**2:
        # A bound on Student's t, which is large where few seconds show how large the scatter is.
        deviations = sqrt(freedom * (chance ** (-2 / freedom) - 1))
        margin = hypot(margin, deviations * sqrt(squares / freedom - scatter**2))
    return Difference(means[0], means[1], margin * sqrt(sum(1 / sum(s.cases for s in side) for side in sides)))


def typical(readings: Iterable[Reading], scatter: float = CALL_SCATTER) -> float:
    return _mean(usual) if (usual := _usual(_by_second(readings), scatter)) else 0


def quiet(values: Iterable[float]) -> float:
    """For times that a pause can only add to: the value that two thirds of the seconds reach."""
    ordered = sorted(values)
    return ordered[len(ordered) // 3] if ordered else 0


def _mean(readings: list[Reading]) -> float:
    return sum(reading.amount for reading in readings) / sum(reading.divisor for reading in readings)


def _by_second(readings: Iterable[Reading]) -> list[Reading]:
    sums: dict[int, tuple[float, float, float]] = {}
    for second, amount, divisor, cases in readings:
        if divisor > 0 and cases > 0 and amount >= 0:
            so_far = sums.get(second, (0, 0, 0))
            sums[second] = (so_far[0] + amount, so_far[1] + divisor, so_far[2] + cases)
    return [Reading(second, *figures) for second, figures in sums.items()]


def _usual(readings: list[Reading], scatter: float) -> list[Reading]:
    if len(readings) < _FEWEST_FOR_OUTLIERS:
        return readings
    middle = median(reading.value for reading in readings)
    # For normal noise, this multiple of the median distance is the standard deviation.
    deviation = 1.48 * median(abs(reading.value - middle) for reading in readings)
    return [
        reading
        for reading in readings
        if abs(reading.value - middle) <= _OUTLIER_DEVIATIONS * max(deviation, middle * scatter / sqrt(reading.cases))
    ]
