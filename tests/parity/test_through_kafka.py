"""What comes back from a real broker is what msprof gives, in both encodings and to other clients than our own."""

import asyncio
import json

import msgpack
import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition

from cannstream import read
from support.command import cannstream
from support.corpus import assert_all_match, assert_same, expected_live, playing, settled
from support.daemon import PATIENCE_SECONDS, Daemon
from support.shared import needs_shared

DECODERS = {"json": json.loads, "msgpack": msgpack.unpackb}
PARTITIONS = 3

pytestmark = [needs_shared, pytest.mark.parametrize("encoding", DECODERS)]


def consume(kafka, topic, encoding):
    """The topic's messages so far as JSON lines, through none of cannstream's code."""

    async def values():
        found = []
        async with asyncio.timeout(PATIENCE_SECONDS), AIOKafkaConsumer(bootstrap_servers=kafka.server) as consumer:
            partitions = [TopicPartition(topic, number) for number in range(PARTITIONS)]
            consumer.assign(partitions)
            await consumer.seek_to_beginning()
            ends = await consumer.end_offsets(partitions)
            while any([await consumer.position(partition) < end for partition, end in ends.items()]):
                for messages in (await consumer.getmany(timeout_ms=200)).values():
                    found += [message.value for message in messages]
        return found

    return "".join(json.dumps(DECODERS[encoding](value)) + "\n" for value in asyncio.run(values())).encode()


def assert_every_client_agrees(kafka, topic, encoding, want):
    lines = consume(kafka, topic, encoding)
    assert_same(settled(lines), want)
    assert_all_match(lines)
    read_ids = {event.id for event in read(kafka.url(topic), settled=True) if event.type != "heartbeat"}
    assert not read_ids ^ settled(lines).keys()
    if encoding == "json":
        printed = "".join(f"{line}\n" for line in kafka.console_consume(topic, lines.count(b"\n"))).encode()
        assert_same(settled(printed), want)
        assert_all_match(printed)


def test_from_replay(kafka, copies, replay_output, encoding):
    topic = kafka.create_topic(partitions=PARTITIONS)
    result = cannstream("replay", copies, "--sink", kafka.url(topic), "--encoding", encoding)
    assert result.returncode == 0, result.stderr
    assert_every_client_agrees(kafka, topic, encoding, settled(replay_output))


def test_from_run(kafka, copies, replay_output, tmp_path, encoding):
    topic, want = kafka.create_topic(partitions=PARTITIONS), expected_live(replay_output)
    with Daemon(tmp_path, "--encoding", encoding, sink=kafka.url(topic)) as daemon:
        with playing(copies, daemon.watched, "--torn", "--skew-ms", "80"):
            pass
        daemon.eventually(lambda: assert_same(settled(consume(kafka, topic, encoding)), want))
        assert_all_match(consume(kafka, topic, encoding))
        assert daemon.running
        daemon.stop()
    # The console consumer reads a number of messages, so heartbeats must have stopped.
    assert_every_client_agrees(kafka, topic, encoding, want)
