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
from cannstream.sinks.base import Parcel
from cannstream.sinks.immediate import ImmediateSink
from cannstream.views.excerpt import DRAWN_TYPES, Excerpt


def add_events(excerpt: Excerpt, source: str, kafka: KafkaOptions) -> None:
    try:
        for event in read(source, kafka=kafka):
            excerpt.add(msgspec.to_builtins(event))
    except ReadError as error:
        raise PipelineError(str(error)) from None


def add_captures(excerpt: Excerpt, folder: Path) -> None:
    def take(parcel: Parcel) -> None:
        for event in parcel.events:
            excerpt.add(orjson.loads(event))

    asyncio.run(replay([folder], EventOptions(types=DRAWN_TYPES), ImmediateSink(take), Totals(), lambda fraction: None))
