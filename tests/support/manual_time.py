"""Real daemons in the test's own process, on a clock that moves only when the test says so."""

import asyncio
import selectors
import time
from bisect import bisect_right
from contextlib import ExitStack
from multiprocessing.connection import Pipe
from unittest import mock

from prometheus_client import generate_latest

from cannstream.engine.options import EventOptions
from cannstream.service import allocation
from cannstream.service.assignment import Assignment, CaptureAssigner
from cannstream.service.daemon import Daemon
from cannstream.service.options import DaemonOptions
from cannstream.service.worker_pool import answer_requests, in_background
from cannstream.sinks.base import ImmediateSink
from cannstream.state.folder import StateFolder
from cannstream.time_source import TimeSource
from support.command import winners
from support.scrapes import samples

# Linux stamps files by this clock, which the `time` module has no name for.
CLOCK_REALTIME_COARSE = 5


class ManualTime(TimeSource):
    """Stands still, except within `run`, whose event loop jumps ahead wherever it would wait.

    Files get real times. Tests write between runs, so a file dates from the manual time of the pause that it fell in.
    """

    def __init__(self):
        self.now = 0.0
        self.loop = _JumpingLoop(self)
        self._pauses = [(0, 0.0)]

    def monotonic(self):
        return self.now

    def unix_ns(self):
        return time.time_ns() + int(self.now * 1e9)

    def cpu_seconds(self):
        return 0.0

    def file_age(self, file_time_ns):
        return self.now - self._pauses[bisect_right(self._pauses, file_time_ns, key=lambda pause: pause[0]) - 1][1]

    def run(self, awaitable):
        try:
            return self.loop.run_until_complete(awaitable)
        finally:
            self._pauses.append((time.clock_gettime_ns(CLOCK_REALTIME_COARSE), self.now))


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self, manual_time):
        super().__init__()
        self._time = manual_time

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for ever"
        self._time.now += timeout
        return []


class _JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self, manual_time):
        super().__init__(_JumpingSelector(manual_time))
        self.time = manual_time.monotonic

    def run_in_executor(self, executor, function, *arguments):
        """In place, since the clock would jump while a thread worked."""
        future = self.create_future()
        future.set_result(function(*arguments))
        return future


class _SharedStateFolder(StateFolder):
    """One worker's view of the folder, as a fork would give it. The lock stays with `parent`."""

    def __init__(self, parent, number):
        vars(self).update(vars(parent))
        self.write_as_worker(number)

    def close(self):
        pass


class ManualDaemon:
    """Watches `watched`, with one `Daemon` for each worker. Its folders and what it sent outlast `stop` and `kill`.

    As a context manager it starts, and is killed at the end.
    """

    def __init__(self, folder, *, workers=1, events=None, **options):
        self.watched, self.state = folder / "watched", folder / "state"
        self.watched.mkdir(parents=True, exist_ok=True)
        self.workers, self.time = workers, ManualTime()
        self.event_options = events or EventOptions(node="node")
        self._options = DaemonOptions((self.watched,), self.state, **options)
        self._lines, self._running = [], ExitStack()
        self.daemons, self._tasks = [], []

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.time.loop.close()

    def start(self):
        # These would tune the test runner's own process.
        for name in ("tune", "allow_many_folders", "release"):
            self._running.enter_context(mock.patch.object(allocation, name))
        state, assigner = StateFolder(self.state), CaptureAssigner(self.workers)
        self._running.callback(state.close)
        self._stop, self.daemons = asyncio.Event(), []
        for number in range(self.workers):
            ours, theirs = Pipe()
            self._running.enter_context(theirs)
            in_background(answer_requests, ours, assigner.answer)
            daemon = Daemon(
                self._options,
                self.event_options,
                ImmediateSink(lambda chunk: self._lines.extend(chunk.events)),
                state=_SharedStateFolder(state, number),
                assignment=Assignment(number, theirs) if self.workers > 1 else None,
                time=self.time,
            )
            self.daemons.append(daemon)
        self._tasks = [self.time.loop.create_task(daemon.run(self._stop)) for daemon in self.daemons]
        return self

    def advance(self, seconds):
        """Let this much time pass. The daemon must be running all the while."""
        ended, _ = self.time.run(asyncio.wait(self._tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED))
        assert not [task.result() for task in ended]

    def stop(self):
        self._stop.set()
        assert all(self.time.run(asyncio.gather(*self._tasks)))
        self.kill()

    def kill(self):
        """Nothing more is sent or saved."""
        for task in self._tasks:
            task.cancel()
            self.time.run(asyncio.wait([task]))
        for daemon in self.daemons:
            while daemon.watchlist.sessions:
                daemon.watchlist.sessions.popitem()[1].close()
        self._running.close()

    def sent(self):
        return b"".join(line + b"\n" for line in self._lines)

    def settled(self, event_type=None, **fields):
        """The winning revisions that have these fields."""
        events = (event for event in winners(self.sent()) if event_type in (None, event["type"]))
        return [event for event in events if fields.items() <= event.items()]

    def states(self, **fields):
        return sorted(event["state"] for event in self.settled("capture", **fields))

    def checkpoints(self):
        return list(self.state.glob("*.checkpoint"))

    def metric(self, name, **labels):
        """The sum of the series of `cannstream_<name>` that have these labels."""
        scraped = (sample for daemon in self.daemons for sample in samples(generate_latest(daemon.metrics.registry)))
        named = (sample for sample in scraped if sample.name == f"cannstream_{name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())
