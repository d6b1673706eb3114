"""A sink for commands that use a replay's events themselves."""

from collections.abc import Callable

from cannstream.sinks.base import Chunk, Sink


class ImmediateSink(Sink):
    """Hands over each chunk at once, so there is never anything to wait for."""

    def __init__(self, take: Callable[[Chunk], None]) -> None:
        super().__init__()
        self._take = take

    def send(self, chunk: Chunk) -> None:
        self._take(chunk)
        self.sent = self.acknowledged = self.sent + 1

    @property
    def full(self) -> bool:
        return False

    async def start(self) -> None:
        pass

    room = flush = sync = close = start
