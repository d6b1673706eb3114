"""Feeds an excerpt from captures, or from events that were sent earlier."""

import asyncio
from pathlib import Path

import msgspec
import orjson

from cannstream.engine.options import EventOptions
from cannstream.errors import CommandError
from cannstream.kafka.connection import KafkaOptions
from cannstream.metrics.progress import Totals
from cannstream.reader.source import ReadError, read
from cannstream.service.replay import replay
from cannstream.sinks.base import Chunk
from cannstream.sinks.immediate import ImmediateSink
from cannstream.views.excerpt import DRAWN_TYPES, Excerpt


def add_events(excerpt: Excerpt, source: str, kafka: KafkaOptions) -> None:
    try:
        for event in read(source, kafka=kafka):
            excerpt.add(msgspec.to_builtins(event))
    except ReadError as error:
        raise CommandError(str(error)) from None


def add_captures(excerpt: Excerpt, folder: Path) -> None:
    def take(chunk: Chunk) -> None:
        for event in chunk.events:
            excerpt.add(orjson.loads(event))

    asyncio.run(replay([folder], EventOptions(types=DRAWN_TYPES), ImmediateSink(take), Totals(), lambda fraction: None))
