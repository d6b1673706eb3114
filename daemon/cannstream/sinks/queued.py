"""What all sinks share: a thread that delivers, and the books of what is pending and what is acknowledged."""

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
MAX_PENDING_PARCELS = 10_000
_CLOSE_SECONDS = 1.5


@dataclass(slots=True)
class Receipt:
    """What is left of one chunk to deliver."""

    events: int
    bytes: int
    sent_at: float


class QueuedSink(Sink):
    """Parcels may be delivered in any order and in parts. Only `_deliver` and `_tell` run in the thread."""

    def __init__(self) -> None:
        super().__init__()
        self._receipts: deque[Receipt] = deque()
        self._changed = asyncio.Event()
        self._error: SinkError | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._finished = asyncio.Event()
        self._warned: set[str] = set()

    @abstractmethod
    def _enqueue(self, chunk: Chunk, receipt: Receipt) -> None:
        """Take a chunk that has events, and `_settle` them later."""

    @abstractmethod
    def _deliver(self) -> None:
        """Deliver until the sink is closed, passing the results to the event loop through `_tell`."""

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        # A daemon, so that a thread that is stuck cannot hold up the exit of the process.
        threading.Thread(target=self._run, name="sink", daemon=True).start()

    def send(self, chunk: Chunk) -> None:
        self._raise_if_failed()
        receipt = Receipt(len(chunk.events), sum(map(len, chunk.events)), time.monotonic())
        self._receipts.append(receipt)
        self.sent += 1
        self.stats.pending_bytes += receipt.bytes
        if chunk.events:
            self._enqueue(chunk, receipt)
        else:
            self._settle(receipt, 0, 0)

    @property
    def full(self) -> bool:
        return self.stats.pending_bytes >= MAX_PENDING_BYTES or len(self._receipts) >= MAX_PENDING_PARCELS

    async def room(self) -> None:
        await self._until(lambda: not self.full)

    async def flush(self) -> None:
        await self._until(lambda: not self._receipts)

    async def _until(self, condition: Callable[[], bool]) -> None:
        self._raise_if_failed()
        while not condition():
            self._changed.clear()
            await self._changed.wait()
            self._raise_if_failed()

    def _extend(self, receipt: Receipt, chunk: Chunk) -> None:
        """Deliver one more chunk before this receipt is acknowledged."""
        size = sum(map(len, chunk.events))
        receipt.events += len(chunk.events)
        receipt.bytes += size
        self.stats.pending_bytes += size
        self._enqueue(chunk, receipt)

    def _settle(self, receipt: Receipt, events: int, size: int, delivered: bool = True) -> None:
        receipt.events -= events
        receipt.bytes -= size
        self.stats.pending_bytes -= size
        if delivered:
            self.stats.events += events
            self.stats.bytes += size
        while self._receipts and not self._receipts[0].events:
            self.acknowledged += 1
            self.on_acknowledged(time.monotonic() - self._receipts.popleft().sent_at)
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
            self._tell(self._fail, error)
        except Exception as error:
            log.exception("the sink has crashed")
            self._tell(self._fail, SinkError(f"the sink has crashed: {error!r}"))
        finally:
            self._tell(self._finished.set)

    def _tell(self, callback: Callable[..., None], *arguments: Any) -> None:
        assert self._loop
        # The thread can outlive the loop.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *arguments)
