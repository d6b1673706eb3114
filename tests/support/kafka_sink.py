"""Events and drivers that the tests of every sink share."""

import asyncio
import contextlib
import time

import msgpack
import orjson

from cannstream.kafka.connection import KafkaOptions
from cannstream.kafka.topic import read_topic
from cannstream.sinks.base import Chunk
from cannstream.sinks.choose import open_sink

ENCODERS = {"json": orjson.dumps, "msgpack": msgpack.packb}


def make_events(count, first=0, event_type="task", **fields):
    return [{"v": 1, "type": event_type, "id": f"e-{n}", "rev": n, **fields} for n in range(first, first + count)]


def chunk_of(events, encoding="json", key=b"node/capture"):
    return Chunk(events[0]["type"], key, [ENCODERS[encoding](event) for event in events])


@contextlib.asynccontextmanager
async def started(target, encoding="json", append=False, **options):
    sink = open_sink(str(target), encoding, append=append, kafka=KafkaOptions(**options))
    await sink.start()
    try:
        async with asyncio.timeout(180):
            yield sink
    finally:
        await sink.close()


def deliver(target, chunks, encoding="json", **options):
    """Send the chunks through a new sink, and return it closed."""

    async def run():
        async with started(target, encoding, **options) as sink:
            for chunk in chunks:
                await sink.room()
                sink.send(chunk)
            await sink.flush()
            await sink.sync()
        return sink

    return asyncio.run(run())


def read_all(url, **options):
    return list(read_topic(url, KafkaOptions(**options), follow=False))


async def until_problem(sink, words):
    """Wait until the sink's problem has these words, or, given None, until it has none."""
    deadline = time.monotonic() + 60
    while not (words in (sink.stats.problem or "") if words else sink.stats.problem is None):
        assert time.monotonic() < deadline, f"expected {words!r}, and the problem is {sink.stats.problem!r}"
        await asyncio.sleep(0.01)
