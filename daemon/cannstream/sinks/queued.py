"""What the Kafka and stream sinks share: a thread that delivers, and how its faults are told."""

import asyncio
import contextlib
import logging
import threading
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from cannstream.sinks.base import Sink, SinkError

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 1.5


class QueuedSink(Sink):
    """Delivers from a thread of its own. If that thread fails or crashes, `send` and every wait raise `SinkError`."""

    def __init__(self) -> None:
        super().__init__()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._finished = asyncio.Event()
        self._warned: set[str] = set()

    @abstractmethod
    def _deliver(self) -> None:
        """Runs in the thread until the sink is closed, and passes every result through `_call_on_loop`."""

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        # A daemon, so that a thread that is stuck cannot hold up the exit of the process.
        threading.Thread(target=self._run, name="sink", daemon=True).start()

    def _stalled(self, problem: str) -> None:
        self.stats.failures += 1
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s; will keep trying", problem)
        self.stats.problem = problem

    def _recovered(self) -> None:
        if self._warned:
            self._warned.clear()
            log.info("delivery works again")
        self.stats.problem = None

    def _fail(self, error: SinkError) -> None:
        self.stats.failures += 1
        self.stats.problem = str(error)
        self._error = error
        self._changed.set()

    async def _join(self) -> bool:
        """Give the thread a short time to end, and say whether it is gone."""
        with contextlib.suppress(TimeoutError):
            return not self._loop or await asyncio.wait_for(self._finished.wait(), _CLOSE_SECONDS)
        return False

    def _run(self) -> None:
        try:
            self._deliver()
        except SinkError as error:
            self._call_on_loop(self._fail, error)
        except Exception as error:
            log.exception("the sink has crashed")
            self._call_on_loop(self._fail, SinkError(f"the sink has crashed: {error!r}"))
        finally:
            self._call_on_loop(self._finished.set)

    def _call_on_loop(self, callback: Callable[..., None], *arguments: Any) -> None:
        assert self._loop
        # The thread can outlive the loop.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *arguments)
