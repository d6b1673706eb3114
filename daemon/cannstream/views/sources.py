"""Feeds an excerpt from captures, or from events that were sent earlier."""

import asyncio
from pathlib import Path

import msgspec
import orjson

from cannstream.events.broker import KafkaOptions
from cannstream.events.reader import ReadError, read
from cannstream.metrics.progress import Totals
from cannstream.pipeline.options import EventOptions, PipelineError
from cannstream.pipeline.replay import replay
from cannstream.sinks.base import Parcel, Sink
from cannstream.views.excerpt import DRAWN_TYPES, Excerpt


def add_events(excerpt: Excerpt, source: str, kafka: KafkaOptions) -> None:
    try:
        for event in read(source, kafka=kafka):
            excerpt.add(msgspec.to_builtins(event))
    except ReadError as error:
        raise PipelineError(str(error)) from None


def add_captures(excerpt: Excerpt, folder: Path) -> None:
    asyncio.run(replay([folder], EventOptions(types=DRAWN_TYPES), _Feed(excerpt), Totals(), lambda fraction: None))


class _Feed(Sink):
    """Takes each parcel at once, so there is never anything to wait for."""

    def __init__(self, excerpt: Excerpt) -> None:
        super().__init__()
        self._excerpt = excerpt

    def send(self, parcel: Parcel) -> None:
        for event in parcel.events:
            self._excerpt.add(orjson.loads(event))
        self.sent = self.acknowledged = self.sent + 1

    @property
    def full(self) -> bool:
        return False

    async def start(self) -> None:
        pass

    room = flush = sync = close = start
