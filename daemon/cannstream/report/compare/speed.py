"""How long an operator takes for the same work in both runs, however much work each run gave it."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from math import inf, log
from statistics import median, pstdev

from cannstream.report.compare.noise import Reading, Readings, difference, merged, shows_scatter
from cannstream.report.compare.ranks import Pair, Rank, seconds_of

_LENGTH = re.compile(r"(?<![0-9])[0-9]{1,19}(?![0-9])")
_SHAPE = re.compile(r"[0-9,;-]+")
# An operator's load may vary if the time of its calls scatters by more than this share.
_VARYING = 0.0125
# It follows another's load if allowing for that leaves no more than this share of its scatter.
_SCATTER_LEFT = 1 / 3
_FEWEST_TO_FOLLOW = 4


def per_call(op_type: str, pair: Pair) -> Readings:
    """The time of a call of any shape, as a multiple of the earlier run's."""
    before, after = (
        [(second.number, usage) for second in seconds_of(ranks) if (usage := second.operators.get(op_type))]
        for ranks in (pair.before, pair.after)
    )
    if not (before and after):
        return Readings()
    call_ns = median(usage.total_ns / usage.calls for _, usage in before)
    return Readings(
        *([Reading(at, total_ns, calls * call_ns, calls) for at, (calls, total_ns) in side] for side in (before, after))
    )


def per_shape(op_type: str, pair: Pair) -> Readings:
    """The time of a call, as a multiple of what the earlier run took for the same shape, or would have taken."""
    readings = Readings()
    before, after = shape_times(op_type, pair.before), shape_times(op_type, pair.after)
    would_before, would_after = _interpolated(before, after), _interpolated(after, before)
    for ranks, side in ((pair.before, readings.before), (pair.after, readings.after)):
        for second in seconds_of(ranks):
            for shape, (calls, total_ns) in second.shapes.get(op_type, {}).items():
                if shape in before and shape in after:
                    side.append(Reading(second.number, total_ns, calls * before[shape], calls))
                elif shape in would_before or shape in would_after:
                    then = calls * would_before[shape] if shape in would_before else total_ns
                    now = calls * would_after[shape] if shape in would_after else total_ns
                    # More calls do not make an interpolation any better, so it counts as one.
                    readings.before.append(Reading(second.number, then, then, 1))
                    readings.after.append(Reading(second.number, now, then, 1))
    return readings


def shape_times(op_type: str, ranks: Sequence[Rank]) -> dict[str, float]:
    """The median time of a call of each shape."""
    times: dict[str, list[float]] = {}
    for second in seconds_of(ranks):
        for shape, (calls, total_ns) in second.shapes.get(op_type, {}).items():
            times.setdefault(shape, []).append(total_ns / calls)
    return {shape: median(each) for shape, each in times.items()}


def _interpolated(known: Mapping[str, float], wanted: Mapping[str, float]) -> dict[str, float]:
    """Times for the shapes that lie between two known ones, and differ from both in the same one length."""
    if not (missing := [shape for shape in wanted if shape not in known]):
        return {}
    curves: dict[tuple[str, ...], list[tuple[int, float]]] = {}
    for shape, call_ns in known.items():
        for rest, length in _lengths(shape):
            curves.setdefault(rest, []).append((length, call_ns))
    curves = {rest: sorted(points) for rest, points in curves.items()}
    times = {}
    for shape in missing:
        for rest, length in _lengths(shape):
            points = curves.get(rest, [])
            if 0 < (at := bisect_left(points, (length, 0))) < len(points):
                (low, low_ns), (high, high_ns) = points[at - 1 : at + 1]
                times[shape] = low_ns + (high_ns - low_ns) * (length - low) / (high - low)
    return times


def _lengths(shape: str) -> Iterator[tuple[tuple[str, ...], int]]:
    """Each length in a shape, with the text around the places where it occurs. A shape that was cut short has none."""
    for length in dict.fromkeys(_LENGTH.findall(shape)) if _SHAPE.fullmatch(shape) else ():
        yield tuple(re.split(rf"(?<![0-9]){length}(?![0-9])", shape)), int(length)


class Speeds:
    """Holds, for each operator and pair of ranks, the readings that show best how its speed changed."""

    def __init__(self, op_types: Sequence[str], pairs: Sequence[Pair]) -> None:
        self._pairs = pairs
        self.per_call = {op_type: [per_call(op_type, pair) for pair in pairs] for op_type in op_types}
        by_shape = {op_type: [per_shape(op_type, pair) for pair in pairs] for op_type in op_types}
        self.readings = {
            op_type: parts for op_type, parts in by_shape.items() if self._covers_most(op_type, merged(parts))
        }
        # The operators whose load varies, and whose shapes tell by how much.
        guides = {
            op_type: [(difference(part) or whole).ratio for part in parts]
            for op_type, parts in self.readings.items()
            if self._varies(op_type) and (whole := difference(merged(parts)))
        }
        # The operators for which a change of load cannot be told from a change of speed.
        self.unmatched = set[str]()
        for op_type in (op_type for op_type in op_types if op_type not in self.readings):
            plain = self.per_call[op_type]
            choices = [by_shape[op_type], *self._guided(op_type, guides)] if self._varies(op_type) else []
            self.readings[op_type] = min([plain, *choices], key=_margin)
            if self.readings[op_type] is plain:
                self.unmatched.add(op_type)
        # Those of them that nothing can be said of: loads differ between the runs, and none of their scatter is seen.
        self.unknown = {op_type for op_type in self.unmatched if not shows_scatter(merged(self.per_call[op_type]))}
        if self.unknown and not any(map(self._has_other_load, self.readings.keys() - self.unmatched)):
            self.unknown = set()

    def _has_other_load(self, op_type: str) -> bool:
        speed = difference(merged(self.readings[op_type]))
        load = speed and difference(merged(self.per_call[op_type]).discounted(speed.ratio))
        return bool(load and load.exceeds())

    def _covers_most(self, op_type: str, matched: Readings) -> bool:
        """A summary has room for only its largest shapes, so half of the operator's time is enough."""
        all_ns = sum(reading.amount for part in self.per_call[op_type] for reading in part.before)
        return bool(matched.after) and sum(reading.amount for reading in matched.before) >= all_ns / 2

    def _varies(self, op_type: str) -> bool:
        readings = merged(self.per_call[op_type])
        sides = [[reading.value for reading in side] for side in (readings.before, readings.after) if side]
        return any(pstdev(side) > _VARYING * median(side) for side in sides)

    def _guided(self, op_type: str, guides: Mapping[str, Sequence[float]]) -> Iterator[list[Readings]]:
        """Its time as a multiple of another operator's, whose time rises and falls with it, as in an expert."""
        for guide, ratios in guides.items():
            parts = [
                Readings(_against(op_type, guide, pair.before, 1), _against(op_type, guide, pair.after, ratio))
                for pair, ratio in zip(self._pairs, ratios, strict=True)
            ]
            sides = [side for part in parts for side in (part.before, part.after)]
            own = [each for side in sides for each in _distances([reading.amount / reading.cases for reading in side])]
            left = [each for side in sides for each in _distances([reading.value for reading in side])]
            if len(own) >= _FEWEST_TO_FOLLOW and sum(left) < _SCATTER_LEFT * sum(own):
                yield parts


def _against(op_type: str, guide: str, ranks: Sequence[Rank], guide_slowdown: float) -> list[Reading]:
    return [
        Reading(second.number, own.total_ns, own.calls * other.total_ns / other.calls / guide_slowdown, own.calls)
        for second in seconds_of(ranks)
        if (own := second.operators.get(op_type)) and (other := second.operators.get(guide))
    ]


def _distances(values: list[float]) -> list[float]:
    return [abs(log(value / middle)) for middle in [median(values)] for value in values] if len(values) > 1 else []


def _margin(parts: list[Readings]) -> float:
    return found.margin if (found := difference(merged(parts))) else inf
