import asyncio
import json
import random
from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaConsumer

from cannstream.kafka.topic import decode
from support.command import cannstream, started, wait_for
from support.kafka_sink import chunk_of, deliver, make_events, read_all
from support.ranks import make
from support.shared import needs_shared


def messages_of(kafka, topic):
    async def read():
        async with AIOKafkaConsumer(topic, bootstrap_servers=kafka.server, auto_offset_reset="earliest") as consumer:
            [end] = (await consumer.end_offsets(list(consumer.assignment()))).values()
            return [await consumer.getone() for _ in range(end)]

    return asyncio.run(read())


@pytest.mark.parametrize("encoding", ["json", "msgpack"])
def test_packs_stay_under_the_limit_and_mix_with_single_events(kafka, encoding):
    topic, events = kafka.create_topic(), make_events(3000, name="é" * 50)
    sink = deliver(kafka.url(topic), [chunk_of(events, encoding)], encoding, pack=True, max_message_bytes=50_000)
    assert sink.stats.events == 3000
    messages = messages_of(kafka, topic)
    assert len(messages) < 30
    assert all(len(each.value) < 50_000 and dict(each.headers)["packed"] == b"1" for each in messages)
    deliver(kafka.url(topic), [chunk_of(events[:5], encoding)], encoding)
    assert read_all(kafka.url(topic)) == events + events[:5]


def test_a_pack_that_the_broker_refuses_is_split_and_only_a_huge_event_is_lost(kafka):
    url, rng = kafka.url(kafka.create_topic(config={"max.message.bytes": 20_000})), random.Random(0)
    events = [event | {"noise": rng.randbytes(200).hex()} for event in make_events(600)]
    huge = events[0] | {"id": "huge", "noise": rng.randbytes(40_000).hex()}
    sink = deliver(url, [chunk_of([*events[:300], huge, *events[300:]])], pack=True)
    assert (read_all(url), sink.stats.oversize_events) == (events, 1)


def test_a_bad_member_costs_no_other(caplog):
    events = make_events(2)
    value = json.dumps([events[0], 7, events[1]]).encode()
    message = SimpleNamespace(headers=[("packed", b"1")], value=value, offset=4, topic="t", partition=0)
    assert decode(message) == events
    assert "part of offset 4" in caplog.text


@needs_shared
def test_cluster_and_trace_read_packs_of_a_sampled_job(kafka, tmp_path):
    job, topic = make(tmp_path / "job", fault="mismatch:1:1", ranks=4, steps=3), kafka.create_topic()
    url, findings, trace = kafka.url(topic), tmp_path / "findings", tmp_path / "trace.json"
    flags = ["--kafka-pack", "--sample-steps", 2, "--only-kinds", "compute"]
    assert cannstream("replay", job, "--sink", url, *flags).returncode == 0
    with started(
        "cluster", "--source", url, "--sink", findings, "--listen", "127.0.0.1:0", "--kafka-consumer-group", topic
    ):
        wait_for(lambda: findings.exists() and b'"mismatch"' in findings.read_bytes(), 30)
    assert cannstream("trace", url, "-o", trace).returncode == 0
    assert b"MatMul" in trace.read_bytes()
