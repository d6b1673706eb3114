"""What all sinks share: a thread that delivers, and a count of what is pending and what is acknowledged."""

import asyncio
import contextlib
import logging
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cannstream.sinks.base import Chunk, Sink, SinkError

log = logging.getLogger(__name__)

MAX_PENDING_BYTES = 32 << 20
MAX_PENDING_CHUNKS = 10_000
_CLOSE_SECONDS = 1.5


@dataclass(slots=True)
class PendingAck:
    """What is left to deliver of one chunk. The chunk is acknowledged once no events are left."""

    events: int
    bytes: int
    sent_at: float


class QueuedSink(Sink):
    """Acknowledges chunks in order, though its thread may deliver them in any order and in parts."""

    def __init__(self) -> None:
        super().__init__()
        self._acks: deque[PendingAck] = deque()
        self._changed = asyncio.Event()
        self._error: SinkError | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._finished = asyncio.Event()
        self._warned: set[str] = set()

    @abstractmethod
    def _enqueue(self, chunk: Chunk, ack: PendingAck) -> None:
        """Take a chunk that has events, and `_settle` them later."""

    @abstractmethod
    def _deliver(self) -> None:
        """Runs in the thread until the sink is closed, and passes every result through `_call_on_loop`."""

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        # A daemon, so that a thread that is stuck cannot hold up the exit of the process.
        threading.Thread(target=self._run, name="sink", daemon=True).start()

    def send(self, chunk: Chunk) -> None:
        self._raise_if_failed()
        ack = PendingAck(len(chunk.events), sum(map(len, chunk.events)), time.monotonic())
        self._acks.append(ack)
        self.sent += 1
        self.stats.pending_bytes += ack.bytes
        if chunk.events:
            self._enqueue(chunk, ack)
        else:
            self._settle(ack, 0, 0)

    @property
    def full(self) -> bool:
        return self.stats.pending_bytes >= MAX_PENDING_BYTES or len(self._acks) >= MAX_PENDING_CHUNKS

    async def room(self) -> None:
        await self._until(lambda: not self.full)

    async def flush(self) -> None:
        await self._until(lambda: not self._acks)

    async def _until(self, condition: Callable[[], bool]) -> None:
        self._raise_if_failed()
        while not condition():
            self._changed.clear()
            await self._changed.wait()
            self._raise_if_failed()

    def _extend(self, ack: PendingAck, chunk: Chunk) -> None:
        """Deliver one more chunk before the one that `ack` stands for is acknowledged."""
        size = sum(map(len, chunk.events))
        ack.events += len(chunk.events)
        ack.bytes += size
        self.stats.pending_bytes += size
        self._enqueue(chunk, ack)

    def _settle(self, ack: PendingAck, events: int, size: int, delivered: bool = True) -> None:
        ack.events -= events
        ack.bytes -= size
        self.stats.pending_bytes -= size
        if delivered:
            self.stats.events += events
            self.stats.bytes += size
        while self._acks and not self._acks[0].events:
            self.acknowledged += 1
            self.on_acknowledged(time.monotonic() - self._acks.popleft().sent_at)
        self._changed.set()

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

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error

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
