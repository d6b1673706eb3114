"""The simulated devices: when each submitted task runs. No I/O.

A stream runs its tasks in order. An event wait ends after the other stream's event record, and a notify wait when the
last rank has reached its own. All ranks submit the same tasks, but a hung rank's list stops short.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from math import inf
from typing import NamedTuple

from cannstream.demo.records import TaskType, run_edge

DISPATCH_NS = 20_000
BETWEEN_TASKS_NS = 1_000


class Work(NamedTuple):
    type: TaskType
    stream: int
    task: int
    submitted: int
    # How long it runs once it has nothing to wait for.
    nanoseconds: int


class Device:
    """Times are stamps, or `inf` for never."""

    def __init__(self) -> None:
        self._free: defaultdict[int, float] = defaultdict(int)
        self._event: float = 0
        self._log: list[tuple[int, bytes]] = []

    @property
    def done(self) -> float:
        return max(self._free.values(), default=0)

    def begin_of(self, work: Work) -> float:
        return max(self._free[work.stream] + BETWEEN_TASKS_NS, work.submitted + DISPATCH_NS)

    def run(self, work: Work, last_arrival: float) -> None:
        begin = self.begin_of(work)
        ready = {TaskType.EVENT_WAIT: self._event, TaskType.NOTIFY_WAIT: last_arrival}.get(work.type, begin)
        end = self._free[work.stream] = max(begin, ready) + work.nanoseconds
        if work.type == TaskType.EVENT_RECORD:
            self._event = end
        self._note(work, begin, end)
        if work.type == TaskType.KERNEL_MIX_AIC:
            self._note(work, begin + 500, end - 500, context=0)

    def take_log(self) -> list[tuple[int, bytes]]:
        """The new records with their stamps, in order of time."""
        log, self._log = sorted(self._log), []
        return log

    def _note(self, work: Work, begin: float, end: float, context: int | None = None) -> None:
        for stamp, ends in ((begin, False), (end, True)):
            if stamp < inf:
                record = run_edge(int(stamp), work.task, end=ends, stream=work.stream, context=context)
                self._log.append((int(stamp), record))


def run_together(devices: Sequence[Device], submitted: Sequence[Sequence[Work]]) -> None:
    for row in zip_longest(*submitted):
        pairs = list(zip(devices, row, strict=True))
        last_arrival = max(device.begin_of(work) if work else inf for device, work in pairs)
        for device, work in pairs:
            if work:
                device.run(work, last_arrival)
