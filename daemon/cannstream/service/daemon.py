"""The daemon's loop: finds captures, gives each open one its turn, and saves checkpoints."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from cannstream.capture.discovery import Finder, outermost
from cannstream.engine.event_writer import Delivery
from cannstream.engine.options import EventOptions
from cannstream.metrics.progress import Counters, HealthState
from cannstream.metrics.registry import Metrics
from cannstream.service import allocation
from cannstream.service.assignment import Assignment
from cannstream.service.nodes import is_other_nodes
from cannstream.service.options import DaemonOptions
from cannstream.service.session import IDLE_POLL_SECONDS, Session
from cannstream.service.watchlist import Watchlist
from cannstream.sinks.base import Sink
from cannstream.state.folder import StateFolder
from cannstream.state.saver import CheckpointSaver
from cannstream.time_source import SYSTEM_TIME, TimeSource

log = logging.getLogger(__name__)

# How long searching, or polling closed captures, may keep the open ones waiting.
_TIME_SLICE_SECONDS = 0.02
_HOUSEKEEPING_SECONDS = 0.5
_SEARCH_SECONDS = 0.2
# A large tree is searched less often, so that searching takes little of a core, but not so seldom that slices age out.
_SEARCH_CPU_FRACTION = 0.0015
_LONGEST_SEARCH_PAUSE = 6.0


class Daemon:
    """Follows every capture under the watched folders that its `assignment` gives it, until it is stopped."""

    def __init__(
        self,
        options: DaemonOptions,
        events: EventOptions,
        sink: Sink,
        *,
        state: StateFolder,
        assignment: Assignment | None = None,
        time: TimeSource = SYSTEM_TIME,
    ) -> None:
        self._options, self._sink, self._state, self._time = options, sink, state, time
        self._assignment = assignment = assignment or Assignment()
        self.counters, self.health_state = Counters(), HealthState()
        self.metrics = Metrics(self.counters, sink.stats, events.labels)
        self._saver = CheckpointSaver(state, sink)
        self._delivery = delivery = Delivery(events, sink, state.revisions(time))
        self.watchlist = Watchlist(options, delivery, self.metrics, self._saver, state.keys(), assignment, time)
        self._finders = [Finder(root, partial(is_other_nodes, events)) for root in outermost(options.watch)]
        self._searching: Iterator[None] | None = None
        self._search_cost = self._next_search = self._next_housekeeping = 0.0
        self._saving: asyncio.Task[None] | None = None
        self._has_memory_to_release = self._was_idle_at_housekeeping = False
        self.metrics.count_captures = self.watchlist.count_by_state
        self.metrics.count_foreign = self.watchlist.count_doubtful
        sink.on_acknowledged = self.metrics.observe_publish

    async def run(self, stop: asyncio.Event) -> bool:
        """Returns whether the sink acknowledged everything before the stop."""
        stopping = asyncio.create_task(stop.wait())
        try:
            allocation.tune()
            allocation.allow_many_folders()
            await self._sink.start()
            if self._assignment.leads:
                log.info("watching %s", ", ".join(str(finder.root) for finder in self._finders))
            while not stop.is_set():
                await self._turn()
                await self._wait_for_work(stopping)
            return await self._drain()
        finally:
            stopping.cancel()
            self._take_counters()
            if self._saving:
                self._saving.cancel()
            await self._sink.close()
            self._state.close()

    async def _turn(self) -> None:
        now = self.health_state.last_turn = self._time.monotonic()
        if now >= self._next_search:
            self._search()
        self.watchlist.poll(_TIME_SLICE_SECONDS)
        housekeeping_is_due = now >= self._next_housekeeping
        # Longest unserved first, so that a sink that is often full still takes from every capture.
        for capture, session in sorted(self.watchlist.sessions.items(), key=lambda pair: pair[1].last_served):
            if self._sink.full and housekeeping_is_due:
                self.watchlist.serve(capture, Session.keep_reading)
            elif not self._sink.full and session.due <= self._time.monotonic():
                self.watchlist.serve(capture, Session.turn)
            else:
                continue
            self.health_state.last_turn = self._time.monotonic()
            # Turns of idle captures are brief, and without a pause between them their heartbeats leave together.
            if not session.backed_off:
                self._has_memory_to_release = True
                await asyncio.sleep(0)
            # The others come first next time, so that many long turns do not hold up housekeeping and the search.
            if self.health_state.last_turn > now + _HOUSEKEEPING_SECONDS and not self._sink.full:
                housekeeping_is_due = True
                break
        if housekeeping_is_due:
            self._next_housekeeping = now + _HOUSEKEEPING_SECONDS - now % _HOUSEKEEPING_SECONDS
            self._do_housekeeping()
        self._take_counters()

    def _take_counters(self) -> None:
        self.counters.take(*self.watchlist.counters(), self._saver.counters, self._delivery.drops)

    def _do_housekeeping(self) -> None:
        self.watchlist.update_metrics()
        self._was_idle_at_housekeeping = self._is_idle()
        if self._was_idle_at_housekeeping and self._has_memory_to_release:
            self._has_memory_to_release = False
            allocation.release()
        if self._saver.has_work and (self._saving is None or self._saving.done()):
            if self._saving:
                self._saving.result()
            self._saving = asyncio.create_task(self._saver.save_acknowledged())

    async def _wait_for_work(self, stopping: asyncio.Task[bool]) -> None:
        now = self._time.monotonic()
        # A wake-up costs more than housekeeping, so an idle daemon does that only when it wakes for something else.
        can_skip = self._was_idle_at_housekeeping and self._is_idle() and not self._saver.has_work
        due = self._next_search if can_skip else min(self._next_search, self._next_housekeeping)
        if self._sink.full:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sink.room(), max(due - now, 0.001))
            return
        # Raises if the sink has failed for good.
        await self._sink.room()
        due = min(due, self.watchlist.next_poll, *(session.due for session in self.watchlist.sessions.values()))
        await (asyncio.wait([stopping], timeout=due - now + 0.001) if due > now else asyncio.sleep(0))

    def _is_idle(self) -> bool:
        return all(session.backed_off for session in self.watchlist.sessions.values())

    def _search(self) -> None:
        time = self._time
        began, began_cpu = time.monotonic(), time.cpu_seconds()
        self._searching = self._searching or (step for finder in self._finders for step in finder.search())
        is_cut_short = any(time.monotonic() > began + _TIME_SLICE_SECONDS for _ in self._searching)
        self._search_cost += time.cpu_seconds() - began_cpu
        if is_cut_short:
            return
        cost, self._searching, self._search_cost = self._search_cost, None, 0.0
        pause = cost * 10 if any(finder.changed for finder in self._finders) else cost / _SEARCH_CPU_FRACTION
        self._next_search = time.monotonic() + min(max(pause, _SEARCH_SECONDS), _LONGEST_SEARCH_PAUSE)
        if pause > IDLE_POLL_SECONDS:
            # So that it shares a wake-up with the idle captures' polls.
            self._next_search -= self._next_search % IDLE_POLL_SECONDS
        for finder in self._finders:
            for location in sorted(finder.changed, key=lambda location: (location in finder.captures, location.parts)):
                (self.watchlist.found if location in finder.captures else self.watchlist.gone)(location)
            finder.changed.clear()
        unreadable = {location: why for finder in self._finders for location, why in finder.problems.items()}
        self.watchlist.searched(unreadable)
        roots = {f"watch {at.root}": f"cannot watch {at.root}: {why}" for at, why in unreadable.items() if not at.parts}
        self.health_state.problems = roots | ({"state": self._saver.problem} if self._saver.problem else {})

    async def _drain(self) -> bool:
        """Send what is on disk for up to half the deadline, and wait for the sink for the rest."""
        began, seconds = self._time.monotonic(), self._options.drain_seconds
        self.health_state.problems = self.health_state.problems | {"stop": "stopping"}
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds / 2):
                while self.watchlist.sessions:
                    for capture, session in list(self.watchlist.sessions.items()):
                        session.draining = True
                        await self._sink.room()
                        self.watchlist.serve(capture, Session.turn)
                        await asyncio.sleep(0)
        self.watchlist.close_all()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._sink.flush(), max(began + seconds - self._time.monotonic(), 0.001))
        delivered = self._sink.acknowledged == self._sink.sent
        with suppress(TimeoutError):
            await asyncio.wait_for(self._saver.save_acknowledged(), 2)
        if not delivered:
            why = self._sink.stats.problem or "it is too slow"
            log.warning("stopping with events that the sink has not taken (%s); they are not in the checkpoints", why)
        return delivered
