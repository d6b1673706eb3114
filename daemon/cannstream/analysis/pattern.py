"""Finds the steps of an eager job in the order of its kernel launches.

Each launch is one byte, a hash of its operator. The search looks for a period whenever the launches have doubled.
Once it has one, a step begins wherever the period's opening launches recur, so a step may have some more or fewer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from cannstream.events.table import Ints

MIN_LAUNCHES = 4
FIRST_SEARCH = 64
MAX_HISTORY = 1 << 17
# The launches whose times are kept, so that steps can be dated back once their pattern is known.
TIMED = 1 << 13
# With less of both, a model's layers would pass for steps.
ENOUGH_LAUNCHES, ENOUGH_NS = 4096, 2_000_000_000


class Step(NamedTuple):
    """The launches from one opening to the next."""

    begin_ns: int
    end_ns: int
    launches: int


class NoPattern(NamedTuple):
    """No steps can be told from this time on."""

    since_ns: int


class Pattern(Struct):
    """Gives the same steps however the launches are cut into calls of `add`."""

    # The latest launches, and the times of the last `TIMED` of them.
    history: bytes = b""
    times: bytes = b""
    # While searching: the order of magnitude of the pause before each launch.
    pauses: bytes = b""
    since_ns: int = 0
    search_at: int = FIRST_SEARCH
    # The launches that a pattern must explain. One that broke may have been a part of a longer one.
    needed: int = 0
    # While following: the launches that begin a step, and the usual number in it.
    opening: bytes = b""
    period: int = 0
    # Counted from the launch at which following began: the first in `history`, and the first of the step under way.
    offset: int = 0
    step_at: int = -1
    step_ns: int = 0

    def add(self, launches: bytes, times: Ints) -> Iterator[Step | NoPattern]:
        while launches:
            if self.opening:
                taken = min(len(launches), self._deadline() - self.offset - len(self.history))
                self.history += launches[:taken]
                self.times += times[:taken].astype("<i8").tobytes()
                yield from self._follow()
            else:
                taken = min(len(launches), self.search_at - len(self.history))
                self._remember(launches[:taken], times[:taken])
                if len(self.history) == self.search_at:
                    yield from self._search_if_enough()
            launches, times = launches[taken:], times[taken:]

    def finish(self) -> Iterator[Step | NoPattern]:
        if self.history and not self.opening:
            yield from self._search()

    def skip(self) -> None:
        """Launches are missing here, so the step under way has no known end."""
        self.history = self.times = self.pauses = b""
        self.offset, self.step_at, self.search_at = 0, -1, FIRST_SEARCH

    def possible_begin_ns(self) -> int | None:
        """When the next step began, if the latest launches turn out to be the first of its opening."""
        if not self.opening:
            return None
        at = max(self.step_at + len(self.opening) - self.offset, 0)
        while (at := self.history.find(self.opening[0], at)) >= 0:
            if self.opening.startswith(self.history[at:]):
                return int(self._times()[at])
            at += 1
        return None

    def _times(self) -> Ints:
        return np.frombuffer(self.times, "<i8")

    def _remember(self, launches: bytes, times: Ints) -> None:
        if not self.history:
            self.since_ns = int(times[0])
        before = np.concatenate([self._times()[-1:] if self.history else times[:1], times[:-1]])
        self.pauses += np.log2(np.maximum(times - before, 1)).astype(np.uint8).tobytes()
        self.history += launches
        self.times = (self.times + times[-TIMED:].astype("<i8").tobytes())[-8 * TIMED :]

    def _search_if_enough(self) -> Iterator[Step | NoPattern]:
        self.search_at *= 2
        if len(self.history) >= ENOUGH_LAUNCHES or self._times()[-1] - self.since_ns >= ENOUGH_NS:
            yield from self._search()
        if not self.opening and len(self.history) >= MAX_HISTORY:
            self._start_over(needed=0)

    def _search(self) -> Iterator[Step | NoPattern]:
        # The ends are left out, since a job begins and ends with other work.
        margin = len(self.history) // 8
        middle = self.history[margin : len(self.history) - margin]
        period = middle.find(middle[: (len(middle) + 1) // 2], 1)
        if period < MIN_LAUNCHES or len(middle) < self.needed or middle[period:] != middle[:-period]:
            yield NoPattern(self.since_ns)
            return
        pauses = np.frombuffer(self.pauses, np.uint8)[margin : margin + len(middle) // period * period]
        phase = int(pauses.reshape(-1, period).sum(axis=0).argmax())
        step = middle[phase : phase + period]
        length = 8
        while length < period and (step + step).find(step[:length], 1) < period:
            length *= 2
        self.opening, self.period, self.offset, self.step_at = step[:length], period, 0, -1
        self.history, self.pauses = self.history[-len(self._times()) :], b""
        self.needed = max(self.needed, len(middle))
        yield from self._follow()

    def _deadline(self) -> int:
        """The launch by which another step must have begun."""
        return (TIMED if self.step_at < 0 else self.step_at) + 4 * self.period + FIRST_SEARCH

    def _follow(self) -> Iterator[Step | NoPattern]:
        times = self._times()
        while True:
            earliest = 0 if self.step_at < 0 else self.step_at + len(self.opening) - self.offset
            if (at := self.history.find(self.opening, max(earliest, 0))) < 0:
                break
            if self.step_at >= 0:
                yield Step(self.step_ns, int(times[at]), self.offset + at - self.step_at)
            self.step_at, self.step_ns = self.offset + at, int(times[at])
        if (seen := self.offset + len(self.history)) >= self._deadline():
            yield NoPattern(self.step_ns if self.step_at >= 0 else self.since_ns)
            self._start_over(needed=min(2 * max(seen, self.needed), MAX_HISTORY // 2))
            return
        done = max(len(self.history) - len(self.opening), 0)
        self.history, self.times, self.offset = self.history[done:], self.times[8 * done :], self.offset + done

    def _start_over(self, needed: int) -> None:
        self.history = self.times = self.pauses = self.opening = b""
        self.search_at, self.needed = FIRST_SEARCH, needed
