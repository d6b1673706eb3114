"""How a device's time divides into computing, communication and idleness, as in msprof's overlap analysis.

Communication is the time from a collective's first task on its main stream to the end of its last one there.
"""

from itertools import pairwise
from statistics import median_low

import numpy as np
from msgspec import Struct, field

from cannstream.events.arrays import differs_from_previous, stable_order
from cannstream.events.roles import Role, is_on_main_stream, is_work
from cannstream.events.table import Ints, Table

# A run is followed back over this many others of its kind. What it covers before those counts as it did without it.
MAX_OVERLAPPED = 2048
_MAX_STREAMS = 1024


class Union(Struct):
    """The length of the union of intervals that come about in order of their ends, however they are cut into calls."""

    length: int = 0
    # The latest intervals, as differences, since those compress well.
    recent: bytes = b""
    # Some times, each with the length that lies before it.
    marks: list[tuple[int, int]] = []

    def mark(self, time_ns: int) -> None:
        """No interval so far may end after it."""
        self.marks.append((time_ns, self.length))

    def add(self, begins: Ints, ends: Ints) -> None:
        if not len(ends):
            return
        known = np.frombuffer(self.recent, "<i8").reshape(2, -1)
        count = known.shape[1]
        both = np.empty((2, count + len(ends)), np.int64)
        known.cumsum(axis=1, out=both[:, :count])
        both[0, count:], both[1, count:] = begins, ends
        reached = np.maximum.accumulate(both[1])
        np.maximum(both[0, MAX_OVERLAPPED:], reached[:-MAX_OVERLAPPED], out=both[0, MAX_OVERLAPPED:])
        # Those that were over before any new one began have no bearing on what is gained.
        first = reached[:count].searchsorted(both[0, count:].min(), "right")
        marks = np.array(self.marks, np.int64).reshape(-1, 2)
        gained = _covered(both[:, first:], marks[:, 0])
        if first < count:
            gained -= _covered(both[:, first:count], marks[:, 0])
        self.length += int(gained[-1])
        self.marks = list(zip(marks[:, 0].tolist(), (marks[:, 1] + gained[:-1]).tolist(), strict=True))
        recent = both[:, -MAX_OVERLAPPED:].copy()
        recent[:, 1:] -= both[:, -MAX_OVERLAPPED:-1]
        self.recent = recent.tobytes()


def _covered(intervals: Ints, times: Ints) -> Ints:
    """The length of the union before each time, and then all of it."""
    order = intervals[0].argsort(kind="stable")
    begins, reached = intervals[0].take(order), np.maximum.accumulate(intervals[1].take(order))
    np.maximum(begins[1:], reached[:-1], out=begins[1:])
    lengths = np.maximum(reached - begins, 0)
    if not len(times):
        return np.array([lengths.sum()])
    so_far, last = lengths.cumsum(), np.maximum(begins.searchsorted(times) - 1, 0)
    return np.append(so_far[last] - (reached[last] - times).clip(0, lengths[last]), so_far[-1])


class MainStreams(Struct):
    """Tells which runs make up one execution of a collective."""

    # By stream, of its last such run: its launch's begin (0 if the execution is over), its task id and its end.
    last: dict[int, tuple[int, int, int]] = {}

    def follow(self, runs: Table) -> tuple[Ints, Ints]:
        """The rows on collectives' main streams, and for each the end of the run before it, or 0 if it is the first."""
        in_graph = runs.measures["of_graph"] != 0
        is_main = runs.details["hccl"].mapped(is_on_main_stream)
        # A graph's collective is launched once, so its executions are told apart by where its tasks start over.
        rows = np.flatnonzero(is_main | (in_graph & (runs.measures["role"] == int(Role.PLACEHOLDER))))
        rows = rows[stable_order(runs.numbers("stream_id")[rows])]
        streams, launches = runs.numbers("stream_id")[rows], (runs.measures["call_begin_ns"] * is_main)[rows]
        ends = runs.numbers("time_ns")[rows] + runs.numbers("duration_ns")[rows]
        own = np.array([launches, runs.numbers("task_id")[rows], ends])
        before = np.empty_like(own)
        before[:, 1:] = own[:, :-1]
        for first, end in pairwise([*differs_from_previous(streams).nonzero()[0].tolist(), len(streams)]):
            before[:, first] = self.last.pop(int(streams[first]), (0, 0, 0))
            self.last[int(streams[first])] = tuple(own[:, end - 1].tolist())
        while len(self.last) > _MAX_STREAMS:
            del self.last[min(self.last, key=lambda stream: self.last[stream][2])]
        has_contexts = runs.templates[rows].mapped(lambda template: "context_id" in template.fields)
        starts_over = in_graph[rows] & ~has_contexts & (own[1] <= before[1])
        previous_ends = np.zeros(len(runs), np.int64)
        previous_ends[rows] = before[2] * ((launches == before[0]) & ~starts_over)
        return np.flatnonzero(is_main), previous_ends[is_main]


class DeviceTime(Struct):
    """Adds up a device's runs. Its figures for consecutive ranges of time add up to those of the whole."""

    compute: Union = field(default_factory=Union)
    communication: Union = field(default_factory=Union)
    either: Union = field(default_factory=Union)
    work: Union = field(default_factory=Union)
    # The time that was taken so far, and its figures.
    observed_ns: int = 0
    taken: dict[str, int] = {}

    def add(self, runs: Table, main_rows: Ints, previous_ends: Ints) -> None:
        begins, roles = runs.numbers("time_ns"), runs.measures["role"]
        ends, is_either = begins + runs.numbers("duration_ns"), roles == int(Role.KERNEL)
        (works,), (computes,) = is_work(roles).nonzero(), is_either.nonzero()
        self.work.add(begins[works], ends[works])
        self.compute.add(begins[computes], ends[computes])
        # The gaps between a collective's tasks are part of it.
        begins = begins.copy()
        begins[main_rows] = np.where(previous_ends > 0, np.minimum(previous_ends, begins[main_rows]), begins[main_rows])
        is_either[main_rows] = True
        self.communication.add(begins[main_rows], ends[main_rows])
        self.either.add(begins.compress(is_either), ends.compress(is_either))

    def begin_step(self, time_ns: int) -> None:
        """Another step of the same range begins. No run so far may end after this time."""
        self.either.mark(time_ns)

    def take(self, begin_ns: int, end_ns: int, steps: int) -> dict[str, int]:
        """The figures of the range since the last call, which is made of so many whole steps."""
        self.observed_ns += end_ns - begin_ns
        totals = {
            "compute_ns": self.compute.length,
            "communication_ns": self.communication.length,
            "exposed_communication_ns": self.either.length - self.compute.length,
            "idle_ns": self.observed_ns - self.either.length,
            "busy_ns": self.work.length,
        }
        # A run that ends later can cover time that was counted as idle or exposed. The next ranges make up for it.
        growth = {name: max(total - self.taken.get(name, 0), 0) for name, total in totals.items()}
        self.taken = {name: self.taken.get(name, 0) + growth[name] for name in totals}
        marks, self.either.marks = self.either.marks, []
        if len(marks) + 1 == steps:
            uncovered = [time_ns - length for time_ns, length in (*marks, (end_ns, self.either.length))]
            later = [after - before for before, after in pairwise(uncovered)]
            growth["median_step_idle_ns"] = max(median_low([growth["idle_ns"] - sum(later), *later]), 0)
        return growth
