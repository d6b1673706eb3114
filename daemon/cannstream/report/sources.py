"""Settled events of chosen types, from folders of captures, files, standard input and Kafka alike."""

import logging
import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import msgspec

from cannstream.capture.discovery import Location
from cannstream.engine.event_writer import Delivery
from cannstream.engine.options import EventOptions
from cannstream.errors import describe
from cannstream.events.table import EVENT_TYPES
from cannstream.events.types import Event
from cannstream.kafka.connection import KafkaOptions, is_kafka
from cannstream.metrics.progress import Counters
from cannstream.reader.files import CHUNK_BYTES
from cannstream.reader.framing import Framing, JsonLines, Located, framing_for
from cannstream.reader.source import ReadWarning, _events, _read_kafka, _settle
from cannstream.service import allocation
from cannstream.service.isolation import isolated
from cannstream.service.replay import replay_capture, search
from cannstream.sinks.base import Chunk, ImmediateSink
from cannstream.state.revisions import Revisions

log = logging.getLogger(__name__)

_OPENING = b'{"v":1,"type":'


def is_folder(source: str) -> bool:
    return source != "-" and os.path.isdir(source)


def settled_events(
    sources: Sequence[str], kafka: KafkaOptions, types: Collection[str], problems: list[str]
) -> Iterator[Event]:
    """Each event once, however many sources hold it. Adds a line to `problems` for each capture that cannot be read."""
    return _settle(_revisions(sources, kafka, types, problems))


def _revisions(
    sources: Sequence[str], kafka: KafkaOptions, types: Collection[str], problems: list[str]
) -> Iterator[Event]:
    locations, failures = search([Path(source) for source in sources if is_folder(source)])
    problems += failures
    # Settling takes all of this in one go, so no other code runs while warnings are diverted.
    with warnings.catch_warnings():
        warnings.simplefilter("always", ReadWarning)
        warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
        for source in dict.fromkeys(source for source in sources if not is_folder(source)):
            values = _read_kafka(source, kafka, False) if is_kafka(source) else _read_stream(source, types)
            yield from _events("standard input" if source == "-" else source, _of_types(values, types))
    if locations:
        allocation.tune()
    for location in locations:
        yield from _events(str(location.path), _replayed(location, types, problems))


def _of_types(values: Iterator[Located], types: Collection[str]) -> Iterator[Located]:
    """Leaves in what is not an event, so that it is warned about."""
    for located in values:
        name = located[2].get("type") if isinstance(located[2], dict) else None
        if not isinstance(name, str) or name in types:
            yield located


def _read_stream(source: str, types: Collection[str]) -> Iterator[Located]:
    """Whole JSON lines of other types are not even decoded, since they are most of a file."""
    unwanted = tuple(_OPENING + f'"{name}"'.encode() for name in EVENT_TYPES if name not in types)
    framing: Framing | None = None
    pending, final = b"", False
    with nullcontext(sys.stdin.buffer) if source == "-" else open(source, "rb") as stream:
        while not final:
            chunk = stream.read(CHUNK_BYTES)
            data, final = pending + chunk, not chunk
            if not data:
                return
            framing = framing or framing_for(data)
            if isinstance(framing, JsonLines):
                *lines, tail = data.split(b"\n")
                # Emptied, and not removed, so that warnings give true line numbers.
                kept = [b"" if _is_whole(line, unwanted) else line for line in lines]
                data = b"\n".join([*kept, tail])
            pending = data[(yield from framing.split(data, more_at_hand=not final, final=final)) :]


def _is_whole(line: bytes, openings: tuple[bytes, ...]) -> bool:
    """A writer that died in mid-line leaves another event on the same line."""
    return line.startswith(openings) and line.endswith(b"}") and line.find(_OPENING, 1) < 0


def _replayed(location: Location, types: Collection[str], problems: list[str]) -> Iterator[Located]:
    def note_failure(location: Location, error: Exception) -> None:
        log.debug("reading %s failed", location.path, exc_info=error)
        problems.append(f"cannot read {location.path}: {describe(error)}")

    chunks: list[Chunk] = []
    delivery = Delivery(EventOptions(types=tuple(types)), ImmediateSink(chunks.append), Revisions())
    with isolated(location, note_failure):
        for _ in replay_capture(location, delivery, Counters()):
            for chunk in chunks:
                yield from (("event", at, msgspec.json.decode(event)) for at, event in enumerate(chunk.events))
            chunks.clear()
