"""One capture while the daemon has it open: when to read, when to publish, and when it has ended."""

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from cannstream.capture.folder import Folder, Version
from cannstream.capture.info import CaptureInfo, read_clock, read_end_ns
from cannstream.capture.losses import GONE_BEFORE_ITS_END
from cannstream.capture.slices import signature
from cannstream.engine.engine import Engine
from cannstream.engine.event_writer import Delivery
from cannstream.engine.watermark import PATIENCE_SECONDS, WatermarkPolicy
from cannstream.metrics.progress import Backlog
from cannstream.metrics.registry import CaptureMetrics
from cannstream.service.disk_limit import DiskLimit
from cannstream.service.holding import SliceHolder
from cannstream.service.options import DaemonOptions
from cannstream.state.checkpoint import Checkpoint
from cannstream.time_source import TimeSource

# How long events wait for `start_info` before they go out with estimated times.
CLOCK_WAIT_SECONDS = 5.0
# How long a detail has to find its span before it counts as an orphan.
ORPHAN_SECONDS = 2.0
# Idle captures are all polled at multiples of this, since a wake-up costs more than most polls.
IDLE_POLL_SECONDS = 2.0
_IDLE_POLL_AFTER_SECONDS = 10.0
_LONGEST_BUSY_POLL_SECONDS = 1.0
# A session that has backed off still makes a full pass this often.
_FULL_PASS_SECONDS = 30.0
_FRESH_MARKER_SECONDS = 10.0
# A busy capture that is to be evicted may stay open for this long.
_FAIR_STAY_SECONDS = 10.0
# After this, runs no longer wait for the host to pass their time.
_HOST_QUIET_SECONDS = 0.5
_TURN_SECONDS = 0.02
# Seldom polls bring megabytes, which stay in memory only if they are read and sent in one turn.
_TURN_SHARE_OF_POLL, _LONGEST_TURN_SECONDS = 0.15, 0.15
_QUEUE_SECONDS = 0.005


# More than one, so that a capture whose windows are slow does not stop the others.
PLACES = 2


class FairSemaphore:
    """Admits `PLACES` captures at a time, first come first served, to the large windows that a backlog brings."""

    def __init__(self) -> None:
        self._queue: dict[object, None] = {}

    def admits(self, who: object) -> bool:
        """Asking joins the queue."""
        self._queue.setdefault(who)
        return who in islice(self._queue, PLACES)

    def leave(self, who: object) -> None:
        self._queue.pop(who, None)


class Suspension(NamedTuple):
    """A session stopped with everything sent. It need not be opened again while its signature stays the same."""

    signature: int
    # Whether it ended cleanly, or None if it has not ended and was only evicted for another.
    clean: bool | None


class Session:
    """Follows one capture in short turns, and says in `due` when it wants the next."""

    def __init__(
        self,
        host: Folder,
        info: CaptureInfo,
        saved: Checkpoint,
        delivery: Delivery,
        metrics: CaptureMetrics,
        options: DaemonOptions,
        semaphore: FairSemaphore,
        time: TimeSource,
        journals: Path,
        holder: SliceHolder,
    ) -> None:
        self._controls = _control_versions(host)
        self._info, self._sink, self._metrics, self._options = info, delivery.sink, metrics, options
        metrics.rank = info.rank
        self._semaphore, self._time, self._clock = semaphore, time, saved.reading.clock
        intervals = options.intervals(delivery.options.types)
        self._poll_seconds = intervals.poll_ms / 1000
        self._turn_seconds = min(max(self._poll_seconds * _TURN_SHARE_OF_POLL, _TURN_SECONDS), _LONGEST_TURN_SECONDS)
        self._policy = WatermarkPolicy(intervals.settle_ms / 1000, info.tick_ns)
        with ExitStack() as stack:
            self.hold = hold = stack.enter_context(closing(holder.open(host)))
            self._host, self._data = stack.enter_context(host.enter(".")), stack.enter_context(hold.enter_data(host))
            self.engine = Engine(
                self._data,
                info,
                delivery,
                saved,
                metrics,
                journals=journals,
                prunes=options.keep_mb > 0,
                settles_long=intervals.settles_long,
                enter_data=hold.enter_data,
            )
            stack.callback(self.engine.close)
            self._resources = stack.pop_all()
        self.disk_limit = DiskLimit(self.engine, self._host, saved.name, options.keep_mb, time)
        self.due = self.last_served = self._opened = self._last_arrival = time.monotonic()
        # It stops by itself: with a `suspension`, or because its folder was replaced or deleted.
        self.stopped = self.saw_deletion = False
        self.suspension: Suspension | None = None
        # Whether it has sent all that it has read, and whether so long ago that it has let go of its caches.
        self._caught_up = self.backed_off = False
        # Set by the daemon: to have it stop once it has caught up, and to have it send all it has without waiting.
        self.evicting = self.draining = False
        self._work = self._follow()
        self._reading: Iterator[None] | None = None
        self._finished = False
        self._backlog = Backlog()
        self._next_controls_poll = self._next_orphan_count = self._next_tick = self._reading_since = self._read_at = 0.0
        self._awaits_names_until = self._orphans_until = 0
        self._end_ns: int | None = None

    @property
    def quiet_seconds(self) -> float:
        return self._time.monotonic() - self._last_arrival

    @property
    def has_clock(self) -> bool:
        return not self._clock.estimated

    @property
    def deleted(self) -> bool:
        return self._data.status().st_nlink == 0

    def source(self) -> tuple[Folder, CaptureInfo]:
        """Its open `host` folder, and what the control files said."""
        return self._host, self._info

    def is_in(self, host: Folder) -> bool:
        return os.path.samestat(host.status(), self._host.status())

    def close(self) -> None:
        self._metrics.backlog, self._metrics.collector_budget_used = Backlog(), None
        self._metrics.note_quiet(None if self._end_ns is not None or self.saw_deletion else self.quiet_seconds)
        self._semaphore.leave(self)
        self._resources.close()

    def turn(self) -> None:
        """Work for a moment, or until the sink is full."""
        self.last_served = self._time.monotonic()
        if not self._may_go_on():
            self.due = self.last_served + _QUEUE_SECONDS
            return
        deadline = self.last_served + self._turn_seconds
        for pause in self._work:
            now = self._time.monotonic()
            if not self._may_go_on() or pause is not None or self._sink.full or now > deadline:
                self.engine.files.trim_caches(self.engine.watermark)
                self.due = now + (pause or 0)
                return
        self.stopped = True

    def keep_reading(self) -> None:
        """While the sink is full, only the index grows. It tells the lag, and what the profiler has deleted."""
        deadline = self._time.monotonic() + _TURN_SECONDS
        while self._read_a_little() and self._time.monotonic() < deadline:
            pass
        self.engine.files.trim_caches(self.engine.watermark)

    def update_backlog(self) -> None:
        self.hold.update(self._time.monotonic(), self._data)
        self._metrics.collector_budget_used = self.hold.budget_used
        self._metrics.note_quiet(self.quiet_seconds)
        if not (self.backed_off and self._backlog == Backlog()):
            lag_seconds = self._policy.lag(self._time.monotonic())
            self._metrics.backlog = self._backlog = Backlog(lag_seconds, self.engine.backlog_bytes())

    def _may_go_on(self) -> bool:
        if self.engine.in_large_window:
            return self._semaphore.admits(self)
        self._semaphore.leave(self)
        return True

    def _follow(self) -> Iterator[float | None]:
        """Yields None to go on at once, or the seconds to pause."""
        yield from self._read()
        self.engine.distrust_what_was_sent()
        if not self.deleted:
            # A capture that was left long ago need not wait out its silence again.
            self._last_arrival = self._time.monotonic() - max(self._time.file_age(signature(self._host)[1]), 0)
        while not self.deleted:
            now = self._time.monotonic()
            if not self._poll_controls(now):
                return
            over = self._is_over()
            is_evicted = self.evicting and (self._caught_up or now > self._opened + _FAIR_STAY_SECONDS)
            if over or is_evicted or self.draining:
                yield from self._finish(signature(self._host)[0], over=over)
                return
            if self._awaits_clock(now):
                yield self._poll_seconds
                yield from self._read()
            else:
                yield from self._publish_and_read(now)
        self.saw_deletion = True
        # The turn ends here, so that the watchlist can note the deletion before any event tells of it.
        yield 0
        if self._end_ns is None:
            self.engine.lifecycle.lost(GONE_BEFORE_ITS_END, self._clock)
        yield from self._finish(None)

    def _publish_and_read(self, now: float) -> Iterator[float | None]:
        engine = self.engine
        newest, had_news = engine.files.newest_stamp, engine.has_news
        if had_news and self._end_ns is None:
            engine.lifecycle.withdraw_end(self._clock)
        names_before = engine.files.dictionaries.bookmarks.copy()
        yield from engine.catch_up(self._clock, self._end_ns)
        # As of the last reading: what has been written since, while other captures had their turns, is not known.
        read_at, quiet_seconds = self._read_at, self._read_at - self._last_arrival
        more_tasks = yield from self._advance_watermark(read_at, newest)
        host_is_done = engine.watermark >= newest and quiet_seconds > _HOST_QUIET_SECONDS
        if quiet_seconds > PATIENCE_SECONDS:
            engine.analyze_at_once()
        more_to_follow = yield from engine.follow_watermark(flush=host_is_done)
        # What a tick lets the analyzers take should not wait for the next poll.
        more_to_follow |= yield from self._run_timers(now)
        yield from self.disk_limit.enforce(has_end_marker=self._end_ns is not None, is_last=False)
        self._caught_up = engine.watermark >= newest and not had_news
        if self._caught_up and not more_to_follow and quiet_seconds > 2 * PATIENCE_SECONDS:
            yield from self._back_off()
        elif more_tasks or more_to_follow:
            yield None
            if self._time.monotonic() >= self._read_at + self._poll_seconds:
                yield from self._read()
        else:
            yield self._pause()
            yield from self._read()
        if engine.files.dictionaries.bookmarks != names_before or self._awaits_names_until > newest:
            self._awaits_names_until = 0

    def _advance_watermark(self, read_at: float, newest: int) -> Generator[None, None, bool]:
        """By one window at most. Returns whether another could follow at once."""
        engine, progressed = self.engine, False
        overdue = min(self._policy.overdue(read_at), newest)
        settled = min(self._policy.settled(read_at, engine.files.open_span_begins(), engine.watermark), newest)
        if not engine.files.is_waiting and overdue > engine.watermark:
            progressed = yield from engine.advance(overdue)
        elif not engine.files.is_waiting and settled > engine.watermark >= self._awaits_names_until:
            progressed = yield from engine.advance(settled, wait_for_names=True)
            self._awaits_names_until = 0 if progressed else settled
        self._policy.advanced_to(engine.watermark)
        return progressed and engine.watermark < settled

    def _run_timers(self, now: float) -> Generator[None, None, bool]:
        """Returns whether the engine had a tick."""
        if now >= self._next_orphan_count:
            yield from self.engine.count_orphans(self._orphans_until)
            self._next_orphan_count, self._orphans_until = now + ORPHAN_SECONDS, self.engine.watermark
        if is_due := now >= self._next_tick:
            self._next_tick = now + 0.9
            self.engine.tick(self.quiet_seconds)
        return is_due

    def _pause(self) -> float:
        period = max(min(self.quiet_seconds / 10, _LONGEST_BUSY_POLL_SECONDS), self._poll_seconds)
        return max(self._read_at + period - self._time.monotonic(), 0.001)

    def _back_off(self) -> Iterator[float | None]:
        """With all sent, only poll for more and send heartbeats, until anything changes."""
        if not self.backed_off:
            self.backed_off = True
            self.engine.drop_caches()
        until, host_written = self._time.monotonic() + _FULL_PASS_SECONDS, self._host.status().st_mtime_ns
        # A marker that has only just come may not have been seen yet.
        if abs(self._time.file_age(host_written)) < _FRESH_MARKER_SECONDS:
            until = 0
        while True:
            is_idle = self.quiet_seconds >= _IDLE_POLL_AFTER_SECONDS
            yield IDLE_POLL_SECONDS - self._time.monotonic() % IDLE_POLL_SECONDS if is_idle else self._pause()
            yield from self._read()
            is_asked = self.draining or self.evicting or self._is_over() or self._time.monotonic() > until
            if is_asked or not (is_idle and self.backed_off) or self._host.status().st_mtime_ns != host_written:
                return
            self.engine.tick(self.quiet_seconds)

    def _read(self) -> Iterator[None]:
        while self._read_a_little():
            yield

    def _read_a_little(self) -> bool:
        """Returns False at the end of a pass over the files."""
        now = self._time.monotonic()
        if self._reading is None:
            self._reading_since = now
            starting = () if self.engine.started else self.engine.start()
            self._reading = chain(starting, self.engine.read(now, finished=self._finished))
        for _ in self._reading:
            self._last_arrival, self.backed_off = now, False
            return True
        self._reading = None
        files, self._read_at = self.engine.files, self._reading_since
        reading_seconds = self._time.monotonic() - self._read_at
        age_when_read = self._time.file_age(files.written_ns) - reading_seconds
        self._policy.saw(self._read_at, files.newest_stamp, age_when_read, reading_seconds)
        return False

    def _poll_controls(self, now: float) -> bool:
        """Returns False if the control files were replaced, so that this may be another capture."""
        if now >= self._next_controls_poll or self.draining or self._awaits_clock(now) or self._is_over():
            self._next_controls_poll = now + 1
            # If they are gone, so will the data be in a moment.
            if (versions := _control_versions(self._host)) != self._controls and all(versions[:2]):
                return False
            if self._clock.estimated:
                self._clock = read_clock(self._host, self._info)
            self._end_ns = self._end_ns or read_end_ns(self._host)
        return True

    def _awaits_clock(self, now: float) -> bool:
        return self._clock.estimated and now < self._opened + CLOCK_WAIT_SECONDS

    def _is_over(self) -> bool:
        # The end marker is not the last write.
        return self.quiet_seconds >= (self._options.silence_seconds if self._end_ns is None else PATIENCE_SECONDS)

    def _finish(self, as_of: int | None, *, over: bool = True) -> Iterator[None]:
        """Send all there is. `as_of` is the capture's signature from before this last read."""
        engine = self.engine
        self._reading, self._finished = None, over
        yield from self._read()
        self._finished = False
        yield from engine.catch_up(self._clock, self._end_ns)
        yield from engine.send_all()
        self._policy.advanced_to(engine.watermark)
        if over:
            yield from engine.end()
            self._metrics.rank = engine.lifecycle.rank_of(self._info)
        if over and as_of is not None:
            yield from self.disk_limit.enforce(has_end_marker=self._end_ns is not None, is_last=True)
        if as_of is not None:
            self.suspension = Suspension(as_of, (self._end_ns is not None) if over else None)


def _control_versions(host: Folder) -> list[Version | None]:
    return [host.version(name) for name in ("info.json", "host_start.log", "sample.json")]
