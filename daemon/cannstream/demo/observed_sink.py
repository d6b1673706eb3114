"""How the demo sees the events that its daemon sends."""

from collections.abc import Callable, Container
from typing import Any

import msgpack
import orjson

from cannstream.sinks.base import Chunk, Sink


class ObservedSink(Sink):
    """Passes every chunk on to another sink unchanged, and shows its events to listeners."""

    def __init__(self, sink: Sink, encoding: str) -> None:
        super().__init__()
        self.stats = sink.stats
        self._sink = sink
        self._decode: Callable[[bytes], Any] = orjson.loads if encoding == "json" else msgpack.unpackb
        self._latest: dict[str, Chunk] = {}
        self._listeners: list[tuple[Container[str], Callable[[dict[str, Any]], None]]] = []
        sink.on_acknowledged = self._acknowledge

    def listen(self, types: Container[str], listener: Callable[[dict[str, Any]], None]) -> None:
        """Have `listener` called with every event of these types."""
        self._listeners.append((types, listener))

    def take(self) -> list[dict[str, Any]]:
        """The events of the latest chunk of each type, since the last call."""
        chunks, self._latest = self._latest, {}
        return [self._decode(event) for chunk in chunks.values() for event in chunk.events]

    def send(self, chunk: Chunk) -> None:
        self._sink.send(chunk)
        self.sent += 1
        self._latest[chunk.type] = chunk
        for types, listener in self._listeners:
            if chunk.type in types:
                for event in chunk.events:
                    listener(self._decode(event))

    def _acknowledge(self, seconds: float) -> None:
        self.acknowledged += 1
        self.on_acknowledged(seconds)

    @property
    def full(self) -> bool:
        return self._sink.full

    async def start(self) -> None:
        await self._sink.start()

    async def room(self) -> None:
        await self._sink.room()

    async def flush(self) -> None:
        await self._sink.flush()

    async def sync(self) -> None:
        await self._sink.sync()

    async def close(self) -> None:
        await self._sink.close()
