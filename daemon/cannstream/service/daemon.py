"""The daemon's loop: finds captures, gives each open one its turn, and saves checkpoints."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress

from cannstream.capture.discovery import Finder, Location, outermost
from cannstream.engine.event_writer import Delivery
from cannstream.engine.options import EventOptions
from cannstream.errors import CommandError
from cannstream.metrics.progress import HealthState, Totals
from cannstream.metrics.registry import Metrics
from cannstream.service import allocation
from cannstream.service.assignment import Assignment
from cannstream.service.options import DaemonOptions
from cannstream.service.session import Session
from cannstream.service.watchlist import Watchlist
from cannstream.sinks.base import Sink
from cannstream.state.folder import StateFolder
from cannstream.state.saver import CheckpointSaver

log = logging.getLogger(__name__)

_CHORE_SECONDS = 0.02
_TIDY_SECONDS = 0.5
_SEARCH_SECONDS = 0.2
# A large tree is searched less often, so that searching takes little of a core, but not so seldom that slices age out.
_SEARCH_SHARE = 0.002
_LONGEST_SEARCH_PAUSE = 5.0


class Daemon:
    def __init__(
        self,
        options: DaemonOptions,
        events: EventOptions,
        sink: Sink,
        *,
        state: StateFolder,
        share: Assignment | None = None,
    ) -> None:
        self._share = share = share or Assignment()
        self.totals, self.health_state = Totals(), HealthState()
        self.metrics = Metrics(self.totals, sink.stats, events.labels)
        self._options, self._sink, self._state = options, sink, state
        self._saver = CheckpointSaver(state, sink, self.totals, self.health_state)
        delivery = Delivery(events, sink, self.totals, state.revisions())
        self._watchlist = Watchlist(
            options, delivery, self.metrics, self._saver, state.keys() if share.leads else [], share=share
        )
        self._finders = [Finder(root) for root in outermost(options.watch)]
        self._unreadable: dict[Location, str] = {}
        self._searching: Iterator[None] | None = None
        self._search_cost = self._next_search = self._next_tidy = 0.0
        self._saving: asyncio.Task[None] | None = None
        self._read_at_release = 0
        self._tidied_when_quiet = False
        sink.on_acknowledged = self.metrics.observe_publish

    async def run(self, stop: asyncio.Event) -> bool:
        """Returns whether the sink acknowledged everything before the stop."""
        try:
            self._check_roots()
            allocation.tune()
            allocation.allow_many_folders()
            await self._sink.start()
            if self._share.leads:
                log.info("watching %s", ", ".join(str(finder.root) for finder in self._finders))
            stopping = asyncio.create_task(stop.wait())
            try:
                while not stop.is_set():
                    await self._turn()
                    await self._rest(stopping)
            finally:
                stopping.cancel()
            return await self._drain()
        finally:
            if self._saving:
                self._saving.cancel()
            await self._sink.close()
            self._state.close()

    def _check_roots(self) -> None:
        for finder in self._finders:
            next(finder.search())
            if problem := finder.problems.get(Location(finder.root, ())):
                raise CommandError(f"cannot watch {finder.root}: {problem}")

    async def _turn(self) -> None:
        now = self.health_state.last_turn = time.monotonic()
        if now >= self._next_search:
            self._search()
        self._watchlist.look(_CHORE_SECONDS)
        tidying = now >= self._next_tidy
        entries = [(entry.session, entry) for entry in self._watchlist.open.values() if entry.session]
        # Longest unserved first, so that a sink that is often full still takes from every capture.
        for session, entry in sorted(entries, key=lambda pair: pair[0].last_served):
            if self._sink.full and tidying:
                self._watchlist.serve(entry, Session.keep_reading)
            elif not self._sink.full and session.due <= time.monotonic():
                self._watchlist.serve(entry, Session.turn)
            else:
                continue
            self.health_state.last_turn = time.monotonic()
            # Turns of dozing captures are brief, and without a pause between them their heartbeats leave together.
            if not session.dozing:
                await asyncio.sleep(0)
        if tidying:
            self._tidied_when_quiet = self._is_quiet()
            self._next_tidy = now + _TIDY_SECONDS - now % _TIDY_SECONDS
            self._watchlist.tidy(all_seen=not self.health_state.problems)
            if self._tidied_when_quiet and self.totals.bytes_read != self._read_at_release:
                self._read_at_release = self.totals.bytes_read
                allocation.release()
            if self._saver.has_work and (self._saving is None or self._saving.done()):
                if self._saving:
                    self._saving.result()
                self._saving = asyncio.create_task(self._saver.save_acknowledged())

    async def _rest(self, stopping: asyncio.Task[bool]) -> None:
        now = time.monotonic()
        # A waking costs more than a tidying, so an idle daemon tidies only when it wakes for something else.
        is_tidy = self._tidied_when_quiet and self._is_quiet() and not self._saver.has_work
        due = self._next_search if is_tidy else min(self._next_search, self._next_tidy)
        if self._sink.full:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._sink.room(), max(due - now, 0.001))
            return
        # Raises if the sink has failed for good.
        await self._sink.room()
        sessions = (entry.session.due for entry in self._watchlist.open.values() if entry.session)
        due = min(due, self._watchlist.next_look, *sessions)
        await (asyncio.wait([stopping], timeout=due - now + 0.001) if due > now else asyncio.sleep(0))

    def _is_quiet(self) -> bool:
        return all(entry.session and entry.session.dozing for entry in self._watchlist.open.values())

    def _search(self) -> None:
        began, began_cpu = time.monotonic(), time.thread_time()
        self._searching = self._searching or (step for finder in self._finders for step in finder.search())
        for _ in self._searching:
            if time.monotonic() > began + _CHORE_SECONDS:
                self._search_cost += time.thread_time() - began_cpu
                return
        cost = self._search_cost + time.thread_time() - began_cpu
        had_news = any(finder.news for finder in self._finders)
        self._searching, self._search_cost = None, 0.0
        pause = 0 if had_news else min(cost / _SEARCH_SHARE, _LONGEST_SEARCH_PAUSE)
        self._next_search = time.monotonic() + max(pause, _SEARCH_SECONDS, min(cost * 10, _LONGEST_SEARCH_PAUSE))
        for finder in self._finders:
            for location in sorted(finder.news, key=lambda location: (location in finder.captures, location.parts)):
                (self._watchlist.found if location in finder.captures else self._watchlist.gone)(location)
            finder.news.clear()
        self._report_unreadable()

    def _report_unreadable(self) -> None:
        unreadable = {location: why for finder in self._finders for location, why in finder.problems.items()}
        if self._share.leads:
            for location, why in unreadable.items() - self._unreadable.items():
                self.totals.capture_errors += 1
                log.error("cannot read %s: %s; the other folders go on", location.path, why)
            self.totals.captures["unreadable"] += len(unreadable) - len(self._unreadable)
        self._unreadable = unreadable
        roots = {f"watch {at.root}": f"cannot watch {at.root}: {why}" for at, why in unreadable.items() if not at.parts}
        self.health_state.problems = {
            topic: why for topic, why in self.health_state.problems.items() if topic == "state"
        } | roots

    async def _drain(self) -> bool:
        """Send what is on disk for up to half the deadline, and wait for the sink for the rest."""
        began, seconds = time.monotonic(), self._options.drain_seconds
        self.health_state.problems = self.health_state.problems | {"stop": "stopping"}
        for entry in self._watchlist.open.values():
            assert entry.session is not None
            entry.session.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds / 2):
                while self._watchlist.open:
                    for entry in list(self._watchlist.open.values()):
                        await self._sink.room()
                        self._watchlist.serve(entry, Session.turn)
                        await asyncio.sleep(0)
        self._watchlist.close_all()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._sink.flush(), max(began + seconds - time.monotonic(), 0.001))
        delivered = self._sink.acknowledged == self._sink.sent
        with suppress(TimeoutError):
            await asyncio.wait_for(self._saver.save_acknowledged(), 2)
        if not delivered:
            why = self._sink.stats.problem or "it is too slow"
            log.warning("stopping with events that the sink has not taken (%s); they are not in the checkpoints", why)
        return delivered
