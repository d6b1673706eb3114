"""Each thread's level path (acl > model > node > hccl), for many stamps at once.

Spans come in any order. They are put on one axis, thread after thread, so that one binary search serves all threads.
A span is known by its position in `Paths.spans`. NONE, which is -1, picks the blank entry at the end of each column.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cannstream.capture.records import ACL, HCCL, MODEL, NODE, Flags, Ints, Records

NONE = -1
_FEW_THREADS = 2


def on_path(spans: Records) -> Flags:
    takes_part: Flags = (spans["level"] == ACL) | (spans["level"] == MODEL) | has_details(spans)
    return takes_part & (spans.first < spans.last)


def has_details(spans: Records) -> Flags:
    return np.asarray((spans["level"] == NODE) | (spans["level"] == HCCL))


def padded(column: NDArray[Any], blank: int = 0) -> NDArray[Any]:
    """The column with one more entry, for NONE to pick."""
    longer = np.empty(len(column) + 1, column.dtype)
    longer[:-1], longer[-1] = column, blank
    return longer


class Axis:
    """Gives each thread and stamp one number that keeps their order relative to the spans' ends."""

    def __init__(self, spans: Records) -> None:
        self._threads = np.unique(spans["thread"])
        self._origin = int(spans.first.min(initial=2**63 - 1)) - 1
        self._width = max(int(spans.last.max(initial=0)) - self._origin, 0) + 2
        self._ends: Ints | None = None
        if self._width * len(self._threads) >= 2**63:
            self._ends = np.unique(np.concatenate([spans.first, spans.last]))
            self._width = 2 * len(self._ends) + 1

    def keys(self, threads: NDArray[Any], stamps: Ints) -> Ints:
        """A thread with no spans gets 0, which no span holds."""
        if not len(self._threads):
            return np.zeros(len(stamps), np.int64)
        if self._ends is None:
            offsets = np.minimum(np.maximum(stamps - self._origin, 0), self._width - 1)
        else:
            offsets = np.searchsorted(self._ends, stamps, "left") + np.searchsorted(self._ends, stamps, "right")
        if len(self._threads) <= _FEW_THREADS:
            keys = np.zeros(len(stamps), np.int64)
            threads = np.ascontiguousarray(threads)
            for number, thread in enumerate(self._threads.tolist()):
                np.add(offsets, number * self._width, out=keys, where=threads == thread)
            return keys
        rank = np.minimum(np.searchsorted(self._threads, threads), len(self._threads) - 1)
        return np.where(self._threads[rank] == threads, rank * self._width + offsets, 0)


class Level:
    """Spans in order of their begin, which may nest."""

    def __init__(self, members: Ints, begins: Ints, ends: Ints) -> None:
        self.members, self._members = members, padded(members, NONE)
        self._begins, self._ends = begins[members], padded(ends[members], -1)
        self._furthest = padded(np.maximum.accumulate(self._ends[:-1]), -1)

    def innermost(self, keys: Ints) -> Ints:
        """The last span with `begin < key <= end`."""
        if not len(self._begins):
            return np.full(len(keys), NONE)
        return self._members[self.last_reaching(np.searchsorted(self._begins, keys) - 1, keys)]

    def outermost(self, keys: Ints) -> Ints:
        first = np.searchsorted(self._furthest[:-1], keys)
        return self._members[np.where(padded(self._begins)[first] < keys, first, NONE)]

    def extent(self, keys: Ints) -> tuple[Ints, Ints]:
        """The first begin and the last end of the spans that hold each key, or twice the key."""
        first, begun = np.searchsorted(self._furthest[:-1], keys), np.searchsorted(self._begins, keys)
        held = first < begun
        return np.where(held, padded(self._begins)[first], keys), np.where(held, self._furthest[begun - 1], keys)

    def last_reaching(self, latest: Ints, keys: Ints) -> Ints:
        """For each key, the last position up to `latest` whose span ends at the key or later."""
        found = np.where(self._furthest[latest] >= keys, latest, NONE)
        hidden = np.flatnonzero((found != NONE) & (self._ends[found] < keys))
        if len(hidden):
            # Step back over runs that all end too early, longest runs first, so depth costs only its logarithm.
            at, wanted = found[hidden], keys[hidden]
            for power, furthest in reversed(list(enumerate(self._furthest_in_runs))):
                at -= np.where(furthest[at] < wanted, 1 << power, 0)
            found[hidden] = at
        return found

    @cached_property
    def _furthest_in_runs(self) -> list[Ints]:
        """Entry `p` holds, for each span, the furthest end among it and the 2**p - 1 before it."""
        runs = [self._ends[:-1]]
        while (length := 1 << (len(runs) - 1)) * 2 < len(self._ends):
            shorter = runs[-1]
            runs.append(np.concatenate([shorter[:length], np.maximum(shorter[length:], shorter[:-length])]))
        return runs


class Paths:
    """Finds the spans of each level that hold a record, whatever order the spans came in."""

    def __init__(self, spans: Records) -> None:
        spans = spans.where(on_path(spans))
        self.axis = Axis(spans)
        begins, ends = self.axis.keys(spans["thread"], spans.first), self.axis.keys(spans["thread"], spans.last)
        order = _order(spans, begins)
        self.spans, self._begins, self._ends = spans.take(order), begins[order], ends[order]
        self._columns: dict[str, NDArray[Any]] = {}
        self.acl, self.model, self.node, self.hccl = map(self._level, (ACL, MODEL, NODE, HCCL))

    def keys(self, records: Records) -> Ints:
        return self.axis.keys(records["thread"], records["stamp"])

    def column(self, field: str) -> NDArray[Any]:
        if field not in self._columns:
            self._columns[field] = padded(self.spans[field])
        return self._columns[field]

    def with_redundant(self, level: int) -> Level:
        return Level(np.flatnonzero(self.spans["level"] == level), self._begins, self._ends)

    def holding_any(self, level: Level, keys: Ints) -> Ints:
        keys, members = np.sort(keys), level.members
        begins, ends = self._begins[members], self._ends[members]
        return members[np.searchsorted(keys, ends, "right") > np.searchsorted(keys, begins, "right")]

    def last_node_directly_in(self) -> Ints:
        """For each span, the last node span that it holds with no span between them."""
        last = np.full(len(self.spans) + 1, NONE)
        nodes = self.node.members
        if (self._begins[nodes[1:]] < self._ends[nodes[:-1]]).any():
            levels = (self.acl, self.model, self.node, self.hccl)
            accepted = np.sort(np.concatenate([level.members for level in levels]))
            before = np.searchsorted(accepted, nodes) - 1
            parents = Level(accepted, self._begins, self._ends).last_reaching(before, self._ends[nodes])
            np.maximum.at(last, accepted[parents[parents != NONE]], nodes[parents != NONE])
        return last

    def _level(self, level: int) -> Level:
        members = np.flatnonzero(self.spans["level"] == level)
        if level != NODE and len(members):
            members = members[_not_redundant(self._begins[members], self._ends[members])]
        return Level(members, self._begins, self._ends)


def _order(spans: Records, begins: Ints) -> Ints:
    """By begin; on a tie the outer level first, then the longer, then the one written first."""
    order = np.argsort(begins, kind="stable")
    same = np.diff(begins[order]) == 0
    if same.any():
        slots = np.flatnonzero(np.append(same, False) | np.append(False, same))
        tied = order[slots]
        outer_first = -spans["level"][tied].astype(np.int64)
        order[slots] = tied[np.lexsort((spans.places[tied], -spans.last[tied], outer_first, begins[tied]))]
    return order


def _not_redundant(begins: Ints, ends: Ints) -> Flags:
    """Drops each span that overlaps or touches the last one kept."""
    kept = np.ones(len(begins), bool)
    kept[1:] = begins[1:] > np.maximum.accumulate(ends)[:-1]
    if kept.all():
        return kept
    # Those are clear of every earlier span. A span that is clear of the last of them may follow one that was dropped.
    undecided = np.flatnonzero(begins > np.maximum.accumulate(np.where(kept, ends, -1)))
    kept_until = -1
    for at, begin, end in zip(undecided.tolist(), begins[undecided].tolist(), ends[undecided].tolist(), strict=True):
        if begin > kept_until:
            kept[at], kept_until = True, end
    return kept


def spread_ranges(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """For each number in each range: which range it is in, and the number."""
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + (starts - (np.cumsum(lengths) - lengths))[owners]
