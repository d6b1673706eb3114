"""The events that Kafka has not yet acknowledged, and how they are cut into batches. No I/O.

Planning takes nothing out of the backlog, so whatever is not confirmed is planned again, in the same order.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from cannstream.sinks.base import Chunk
from cannstream.sinks.queued import Receipt

# More than a record's lengths, offset, time, our headers and the brackets of a pack come to.
RECORD_OVERHEAD = 80
BATCH_OVERHEAD = 61
# Bounds the work of compressing and sending that is done in one go.
ROUND_BYTES = 4 << 20
_MEASURED_AT_ONCE = 128


@dataclass(slots=True)
class Waiting:
    """A chunk, of which the events before `confirmed` are done with."""

    chunk: Chunk
    receipt: Receipt
    confirmed: int = 0


@dataclass(slots=True)
class Batch:
    topic: str
    partition: int
    parts: list[tuple[Waiting, list[bytes]]] = field(default_factory=list)
    events: int = 0
    # At least its size on the wire, before compression.
    size: int = BATCH_OVERHEAD

    def fill(self, waiting: Waiting, limit: int) -> bool:
        """Add what fits of a chunk, and say whether all did. An empty batch takes one event of any size."""
        events, overhead = waiting.chunk.events, RECORD_OVERHEAD + len(waiting.chunk.key)
        end = waiting.confirmed
        while end < len(events):
            stretch = events[end : end + _MEASURED_AT_ONCE]
            size = sum(map(len, stretch)) + overhead * len(stretch)
            if self.size + size > limit:
                sizes = list(accumulate(len(event) + overhead for event in stretch))
                count = bisect_right(sizes, limit - self.size) or (0 if self.events else 1)
                size = sizes[count - 1] if count else 0
            else:
                count = len(stretch)
            self.size += size
            self.events += count
            end += count
            if count < len(stretch):
                break
        if end > waiting.confirmed:
            self.parts.append((waiting, events[waiting.confirmed : end]))
        return end == len(events)


class SendQueue:
    def __init__(self) -> None:
        # One queue for each topic and key. Those served longest ago come first.
        self._lanes: dict[tuple[str, bytes], deque[Waiting]] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def add(self, topic: str, chunk: Chunk, receipt: Receipt) -> None:
        self._lanes.setdefault((topic, chunk.key), deque()).append(Waiting(chunk, receipt))

    def plan(self, partition_of: Callable[[str, bytes], int], limit_of: Callable[[str], int]) -> list[Batch]:
        """The next batches to send, at most one for a partition."""
        batches: dict[tuple[str, int], Batch] = {}
        size = 0
        for (topic, key), lane in self._lanes.items():
            place = (topic, partition_of(topic, key))
            batch = batches.setdefault(place, Batch(*place))
            before, limit = batch.size, limit_of(topic)
            for waiting in lane:
                if not batch.fill(waiting, limit):
                    break
            size += batch.size - before
            if size >= ROUND_BYTES:
                break
        return list(batches.values())

    def confirm(self, batch: Batch) -> Iterator[tuple[Receipt, int, int]]:
        """Be done with a batch. Gives each chunk's receipt, with its events and bytes that the batch held."""
        for waiting, events in batch.parts:
            name = (batch.topic, waiting.chunk.key)
            lane = self._lanes.pop(name)
            waiting.confirmed += len(events)
            if waiting.confirmed == len(waiting.chunk.events):
                lane.popleft()
            if lane:
                self._lanes[name] = lane
            yield waiting.receipt, len(events), sum(map(len, events))
