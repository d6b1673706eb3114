"""What the daemon asks of every sink."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass


class SinkError(Exception):
    """The sink cannot go on. The message is one line for the user."""


class PipeClosed(SinkError):
    """Whoever read the output has gone, as `head` does."""


@dataclass(frozen=True, slots=True)
class Oversize:
    """An event that a sink had to drop."""

    id: str
    time_ns: int
    bytes: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """Encoded events of one type from one capture. JSON events have no line end."""

    type: str
    key: bytes
    events: list[bytes]
    # Gives what to send in place of an event that is too large. This chunk is acknowledged only once that is.
    on_oversize: "Callable[[Oversize], Chunk | None] | None" = None
    # A Kafka topic, in place of the sink's own.
    topic: str | None = None


@dataclass(slots=True)
class SinkStats:
    """Running figures, safe to read from another thread."""

    events: int = 0
    bytes: int = 0
    pending_bytes: int = 0
    failures: int = 0
    oversize_events: int = 0
    # Why delivery is stalled, in one line, or None while it works.
    problem: str | None = None


class Sink(ABC):
    """Takes chunks in order and acknowledges them in order, so one number says how much is safe.

    It never gives up on a chunk because of an outage: it stays `full`, and the daemon stops reading.
    """

    def __init__(self) -> None:
        self.stats = SinkStats()
        self.sent = 0
        # Chunks delivered, counted from the first with no gap.
        self.acknowledged = 0
        # Called with the seconds from `send` to the acknowledgement, for each chunk.
        self.on_acknowledged: Callable[[float], None] = lambda seconds: None

    @abstractmethod
    async def start(self) -> None:
        """Begin delivering in the background. Does not wait for a broker."""

    @abstractmethod
    def send(self, chunk: Chunk) -> None:
        """Queue a chunk and add one to `sent`. Never blocks; raises `SinkError` once the sink has failed for good."""

    @property
    @abstractmethod
    def full(self) -> bool:
        """Whether the caller should wait for `room` before it makes more chunks."""

    @abstractmethod
    async def room(self) -> None:
        """Wait until the sink is not full. May be cancelled; raises `SinkError` as `send` does."""

    @abstractmethod
    async def flush(self) -> None:
        """Wait until all that was sent is acknowledged. May be cancelled; raises `SinkError` as `send` does."""

    @abstractmethod
    async def sync(self) -> None:
        """Make what is acknowledged survive a power cut. Called before a checkpoint is saved."""

    @abstractmethod
    async def close(self) -> None:
        """Stop within two seconds, dropping what is not yet acknowledged."""
