"""The bookkeeping that all sinks share: what is pending, what is acknowledged, and who waits for which."""

import asyncio
import logging
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from cannstream.sinks.base import Parcel, Sink, SinkError

log = logging.getLogger(__name__)

MAX_PENDING_BYTES = 32 << 20
MAX_PENDING_PARCELS = 10_000


@dataclass(slots=True)
class Receipt:
    """What is left of one parcel to deliver."""

    events: int
    bytes: int
    sent_at: float


class QueuedSink(Sink):
    """Parcels may be delivered in any order and in parts. Every method runs on the event loop."""

    def __init__(self) -> None:
        super().__init__()
        self._receipts: deque[Receipt] = deque()
        self._changed = asyncio.Event()
        self._error: SinkError | None = None

    @abstractmethod
    def _enqueue(self, parcel: Parcel, receipt: Receipt) -> None:
        """Take a parcel that has events, and `_settle` them later."""

    def send(self, parcel: Parcel) -> None:
        self._raise_if_failed()
        receipt = Receipt(len(parcel.events), sum(map(len, parcel.events)), time.monotonic())
        self._receipts.append(receipt)
        self.sent += 1
        self.stats.pending_bytes += receipt.bytes
        if parcel.events:
            self._enqueue(parcel, receipt)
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

    def _settle(self, receipt: Receipt, events: int, size: int, *, delivered: bool = True) -> None:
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
        if problem != self.stats.problem:
            log.warning("%s; will keep trying", problem)
        self.stats.problem = problem

    def _recovered(self) -> None:
        if self.stats.problem and self.stats.failures:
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
