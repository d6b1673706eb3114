"""One capture while the daemon has it open: when to read, when to publish, and when it has ended."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from cannstream.capture.folder import Folder, Version
from cannstream.capture.info import CaptureInfo, read_clock, read_end_ns
from cannstream.capture.losses import GONE_BEFORE_ITS_END
from cannstream.capture.slices import signature
from cannstream.engine.engine import Engine
from cannstream.engine.event_writer import Delivery
from cannstream.engine.watermark import PATIENCE_SECONDS, WatermarkPolicy, on_the_beat
from cannstream.metrics.progress import Backlog
from cannstream.metrics.registry import CaptureMetrics
from cannstream.service.options import DaemonOptions
from cannstream.service.semaphore import FairSemaphore
from cannstream.state.checkpoint import Checkpoint

# How long events wait for `start_info` before they go out with estimated times.
CLOCK_WAIT_SECONDS = 5.0
# How long a detail has to find its span before it counts as an orphan.
ORPHAN_SECONDS = 2.0
# A busy capture that is asked to make room may stay open for this long.
_FAIR_STAY_SECONDS = 10.0
# After this, runs no longer wait for the host to pass their time.
_HOST_QUIET_SECONDS = 0.5
_TURN_SECONDS = 0.02
_QUEUE_SECONDS = 0.005
_IDLE_POLL_SECONDS = 1.0
_DOZE_SECONDS = 10.0
_DEEP_AFTER_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Rest:
    """Why a session stopped with everything sent. It need not be opened again while its signature stays the same."""

    signature: int
    # Whether it ended cleanly, or None if it has not ended and only made room for another.
    clean: bool | None


class Session:
    def __init__(
        self,
        host: Folder,
        info: CaptureInfo,
        saved: Checkpoint,
        delivery: Delivery,
        metrics: CaptureMetrics,
        options: DaemonOptions,
        semaphore: FairSemaphore,
    ) -> None:
        """Closes `host` in `close`, unless this fails."""
        self._controls = _control_versions(host)
        self._host, self._data, self._info = host, host.enter("data"), info
        self._sink, self._metrics, self._options = delivery.sink, metrics, options
        self._semaphore = semaphore
        self.engine = Engine(self._data, info, delivery, saved, metrics)
        self.due = self.last_served = self._opened = self._last_arrival = time.monotonic()
        # Set when the session has stopped by itself: with a `rest`, or because its folder was replaced or deleted.
        self.stopped = False
        self.rest: Rest | None = None
        # Whether it has sent all that it has read.
        self.idle = False
        # Whether it has been idle for long enough to let go of its caches.
        self.dozing = False
        # Set by the daemon: to have it stop when it is idle, and to have it send all it has without waiting.
        self.make_room = self.draining = False
        self._clock = saved.reading.clock
        self._policy = WatermarkPolicy(options.settle_ms / 1000, info.tick_ns)
        self._work = self._live()
        self._reading: Iterator[None] | None = None
        self._finished = False
        self._next_look = self._reading_since = self._read_at = 0.0
        self._end_ns: int | None = None

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - self._last_arrival

    @property
    def deleted(self) -> bool:
        return self._data.status().st_nlink == 0

    def is_in(self, host: Folder) -> bool:
        return os.path.samestat(host.status(), self._host.status())

    def close(self) -> None:
        self._metrics.backlog = Backlog()
        self._semaphore.leave(self)
        self.engine.close()
        self._data.close()
        self._host.close()

    def turn(self) -> None:
        """Work for a moment, or until the sink is full."""
        self.last_served = time.monotonic()
        if not self._may_go_on():
            self.due = self.last_served + _QUEUE_SECONDS
            return
        for pause in self._work:
            now = time.monotonic()
            if not self._may_go_on() or pause is not None or self._sink.full or now - self.last_served > _TURN_SECONDS:
                self.due = now + (pause or 0)
                return
        self.stopped = True

    def keep_reading(self) -> None:
        """While the sink is full, only the index grows. It tells the lag, and what the profiler has deleted."""
        deadline = time.monotonic() + _TURN_SECONDS
        while self._read_a_little() and time.monotonic() < deadline:
            pass

    def update_backlog(self) -> None:
        if not (self.dozing and self._metrics.backlog == Backlog()):
            self._metrics.backlog = Backlog(self._policy.lag(time.monotonic()), self.engine.backlog_bytes())

    def _may_go_on(self) -> bool:
        if self.engine.in_large_window:
            return self._semaphore.admits(self)
        self._semaphore.leave(self)
        return True

    def _live(self) -> Iterator[float | None]:
        """Yields None to go on at once, or the seconds to pause."""
        engine = self.engine
        yield from self._read()
        engine.distrust_what_was_sent()
        if not self.deleted:
            # A capture that was left long ago need not wait out its silence again.
            self._last_arrival = time.monotonic() - max(time.time() - signature(self._host)[1] / 1e9, 0)
        held_until, judged_next, judged_at, ticked_at = 0, 0, 0.0, 0.0
        while True:
            now = time.monotonic()
            awaits_clock = self._clock.estimated and now < self._opened + CLOCK_WAIT_SECONDS
            if self.deleted:
                if self._end_ns is None:
                    engine.files.losses.append(GONE_BEFORE_ITS_END)
                yield from self._finish(None)
                return
            if now >= self._next_look or self.draining or awaits_clock or self._is_over():
                self._next_look = now + 1
                if not self._look_at_controls():
                    return
            over = self._is_over()
            if over or self.draining or (self.make_room and (self.idle or now > self._opened + _FAIR_STAY_SECONDS)):
                yield from self._finish(signature(self._host)[0], over=over)
                if self.rest or self.draining:
                    return
            if awaits_clock and self._clock.estimated:
                yield self._options.poll_ms / 1000
                yield from self._read()
                continue
            newest, had_news = engine.files.newest_stamp, engine.has_news
            if had_news and self._end_ns is None:
                engine.lifecycle.withdraw_end(self._clock)
            names_before = engine.files.dictionaries.bookmarks.copy()
            yield from engine.catch_up(self._clock)
            overdue = min(self._policy.overdue(now), newest)
            settled = min(self._policy.settled(now, engine.files.open_span_begins(), engine.watermark), newest)
            progressed = False
            if not engine.files.doubting and overdue > engine.watermark:
                progressed = yield from engine.advance(overdue)
            elif not engine.files.doubting and settled > engine.watermark >= held_until:
                progressed = yield from engine.advance(settled, wait_for_names=True)
                held_until = 0 if progressed else settled
            self._policy.advanced_to(engine.watermark)
            host_is_done = engine.watermark >= newest and self.quiet_seconds > _HOST_QUIET_SECONDS
            more_runs = yield from engine.send_runs(flush=host_is_done)
            if now >= judged_at + ORPHAN_SECONDS:
                yield from engine.count_orphans(judged_next)
                judged_at, judged_next = now, engine.watermark
            if now >= ticked_at + 0.9:
                ticked_at = now
                engine.tick(self.quiet_seconds)
            self.idle = engine.watermark >= newest and not had_news
            if self.idle and not more_runs and self.quiet_seconds > 2 * PATIENCE_SECONDS:
                yield from self._doze()
            else:
                yield None if more_runs or (progressed and engine.watermark < settled) else self._pause()
                yield from self._read()
            if engine.files.dictionaries.bookmarks != names_before:
                held_until = 0

    def _pause(self) -> float:
        period = max(min(self.quiet_seconds / 10, _IDLE_POLL_SECONDS), self._options.poll_ms / 1000)
        return max(self._read_at + period - time.monotonic(), 0.001)

    def _doze(self) -> Iterator[float | None]:
        """With all sent, only look for more and give signs of life, until anything changes."""
        if not self.dozing:
            self.dozing = True
            self.engine.rest()
        until, host_written = time.monotonic() + _DOZE_SECONDS, self._host.status().st_mtime_ns
        # A marker that has only just come may not have been seen yet.
        if abs(time.time_ns() - host_written) < _DOZE_SECONDS * 1e9:
            until = 0
        while True:
            is_deep = self.quiet_seconds >= _DEEP_AFTER_SECONDS
            now = time.monotonic()
            yield on_the_beat(now) - now if is_deep else self._pause()
            yield from self._read()
            is_asked = self.draining or self.make_room or self._is_over() or time.monotonic() > until
            if is_asked or not (is_deep and self.dozing) or self._host.status().st_mtime_ns != host_written:
                return
            self.engine.tick(self.quiet_seconds)

    def _read(self) -> Iterator[None]:
        while self._read_a_little():
            yield

    def _read_a_little(self) -> bool:
        """Returns False at the end of a pass over the files."""
        now = time.monotonic()
        if self._reading is None:
            self._reading_since = now
            starting = () if self.engine.started else self.engine.start()
            self._reading = chain(starting, self.engine.read(now, finished=self._finished))
        for _ in self._reading:
            self._last_arrival, self.dozing = now, False
            return True
        self._reading = None
        files, self._read_at = self.engine.files, self._reading_since
        self._policy.saw(
            self._read_at, files.newest_stamp, time.time() - (now - self._read_at) - files.written_ns / 1e9
        )
        return False

    def _look_at_controls(self) -> bool:
        """Returns False if they were replaced, so that this may be another capture."""
        # If they are gone, so will the data be in a moment.
        if (versions := _control_versions(self._host)) != self._controls and all(versions[:2]):
            return False
        if self._clock.estimated:
            self._clock = read_clock(self._host, self._info)
        self._end_ns = self._end_ns or read_end_ns(self._host)
        return True

    def _is_over(self) -> bool:
        # The end marker is not the last write.
        wait = self._options.silence_seconds if self._end_ns is None else PATIENCE_SECONDS
        return self.quiet_seconds >= wait

    def _finish(self, as_of: int | None, *, over: bool = True) -> Iterator[None]:
        """Send all there is. `as_of` is the capture's signature from before this last read."""
        engine = self.engine
        self._reading, self._finished = None, over
        yield from self._read()
        self._finished = False
        newest = engine.files.newest_stamp
        yield from engine.catch_up(self._clock)
        yield from engine.send_all(newest)
        self._policy.advanced_to(engine.watermark)
        if over:
            engine.end(self._end_ns)
        if as_of is not None:
            self.rest = Rest(as_of, (self._end_ns is not None) if over else None)


def _control_versions(host: Folder) -> list[Version | None]:
    return [host.version(name) for name in ("info.json", "host_start.log", "sample.json")]
