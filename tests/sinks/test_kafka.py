import asyncio
import random
import struct
import uuid

import orjson
import pytest
from aiokafka import AIOKafkaProducer

from cannstream.kafka import topic as topic_module
from cannstream.kafka.connection import BrokerError, KafkaOptions
from cannstream.kafka.topic import read_topic
from support.kafka import free_port
from support.kafka_sink import chunk_of, deliver, make_events, read_all, started, until_problem


def new_name():
    return f"topic-{uuid.uuid4().hex}"


def test_each_capture_comes_back_in_order_in_its_own_encoding(kafka):
    url, sent = kafka.url(kafka.create_topic(partitions=3)), {}
    for encoding in ("json", "msgpack"):
        captures = {f"{encoding}{n}": make_events(6000, capture=f"{encoding}{n}", name="é" * 200) for n in range(4)}
        chunks = [
            chunk_of(events[at : at + 2000], encoding, name.encode())
            for at in range(0, 6000, 2000)
            for name, events in captures.items()
        ]
        sink = deliver(url, chunks, encoding)
        assert (sink.acknowledged, sink.stats.events, sink.stats.failures) == (12, 24_000, 0)
        sent |= captures
    got = read_all(url)
    assert {name: [event for event in got if event["capture"] == name] for name in sent} == sent


def test_kafkas_own_tools_see_the_headers_and_agree_on_partitions(kafka):
    topic, keys = kafka.create_topic(partitions=7), [f"node-{n}/PROF_{'x' * n}" for n in range(12)]
    [event] = make_events(1)
    deliver(kafka.url(topic), [chunk_of([event], key=key.encode()) for key in keys])
    arguments = ["--bootstrap-server", kafka.server, "--topic", topic, "--property", "parse.key=true"]
    kafka.tool("ConsoleProducer", *arguments, given="".join(f"{key}\tjava\n" for key in keys))
    lines = kafka.console_consume(topic, 24, "print.partition=true", "print.headers=true", "print.key=true")
    rows = [line.split("\t") for line in lines]
    ours = [row for row in rows if row[3] != "java"]
    assert {key: part for part, _, key, _ in ours} == {key: part for part, _, key, value in rows if value == "java"}
    assert {(row[1], row[3]) for row in ours} == {("type:task,encoding:json,version:1", orjson.dumps(event).decode())}


def test_batches_are_zstd_and_have_no_sequence_number_to_wrap(kafka):
    topic = kafka.create_topic()
    deliver(kafka.url(topic), [chunk_of(make_events(1000))])
    [segment] = (kafka.folder / "data" / f"{topic}-0").glob("*.log")
    attributes, producer_id, records = struct.unpack_from(">21xh20xq6xi", segment.read_bytes())
    assert (attributes & 7, producer_id, records) == (4, -1, 1000)


def test_a_topic_for_each_type_is_made_on_demand_without_a_warning(kafka, caplog):
    name, tasks, operations = new_name(), make_events(3), make_events(2, event_type="hccl_op")
    deliver(kafka.url(name + ".{type}"), [chunk_of(tasks), chunk_of(operations)])
    assert not caplog.records
    assert read_all(kafka.url(f"{name}.hccl_op")) == operations
    assert sorted(read_all(kafka.url(name + ".{type}")), key=lambda event: event["type"]) == operations + tasks


@pytest.mark.parametrize("encoding", ["json", "msgpack"])
def test_an_oversize_event_costs_only_itself(kafka, caplog, encoding):
    url, rng = kafka.url(kafka.create_topic(config={"max.message.bytes": 20_000})), random.Random(3)
    events = [event | {"name": rng.randbytes(100).hex()} for event in make_events(3000)]
    too_large = {0: 30_000, 1500: 30_000, 1501: 600_000, 2999: 30_000}
    for at, size in too_large.items():
        events[at]["name"] = rng.randbytes(size).hex()
    sink = deliver(url, [chunk_of(events, encoding)], encoding)
    assert read_all(url) == [event for at, event in enumerate(events) if at not in too_large]
    assert (sink.acknowledged, sink.stats.oversize_events, sink.stats.events) == (1, 4, 2996)
    assert [message.split()[2] for message in caplog.messages] == [f"e-{at}:" for at in too_large]


def test_reading_stops_where_the_topic_ended_when_it_began(kafka):
    url = kafka.url(kafka.create_topic(partitions=2))
    assert read_all(url) == []
    deliver(url, [chunk_of(make_events(5000))])
    reading = read_topic(url, KafkaOptions(), follow=False)
    first = next(reading)
    deliver(url, [chunk_of(make_events(10, 5000))])
    assert [first, *reading] == make_events(5000)


def test_following_finds_new_events_and_new_topics(kafka, monkeypatch):
    monkeypatch.setattr(topic_module, "REFRESH_SECONDS", 0.2)
    url = kafka.url(new_name() + ".{type}")
    reading = read_topic(url, KafkaOptions(), follow=True)
    for events in (make_events(2), make_events(2, 2), make_events(2, event_type="capture"), make_events(2, 4)):
        deliver(url, [chunk_of(events)])
        assert [next(reading), next(reading)] == events
    reading.close()


def test_a_message_that_is_not_an_event_is_skipped(kafka, caplog):
    topic, [event] = kafka.create_topic(), make_events(1)
    strays = [(b"{", b"json"), (b"[]", b"json"), (None, b"msgpack"), (b"\xc1", b"msgpack"), (b"{}", b"avro")]

    async def run():
        async with AIOKafkaProducer(bootstrap_servers=kafka.server) as producer:
            for value, encoding in strays:
                await producer.send_and_wait(topic, value, b"key", headers=[("encoding", encoding)])
            await producer.send_and_wait(topic, orjson.dumps(event))

    asyncio.run(run())
    assert read_all(kafka.url(topic)) == [event]
    assert caplog.text.count("is not an event") == len(strays)


@pytest.mark.parametrize("follow", [False, True])
def test_reading_says_what_is_not_there_and_creates_nothing(kafka, follow):
    name = new_name()
    with pytest.raises(BrokerError, match=f"topic {name} does not exist"):
        next(read_topic(kafka.url(name), KafkaOptions(), follow=follow))
    with pytest.raises(BrokerError, match="connection refused"):
        next(read_topic(f"kafka://127.0.0.1:{free_port()}/t", KafkaOptions(), follow=follow))
    assert name not in kafka.administer(lambda admin: admin.list_topics())


def test_an_idle_sink_with_a_topic_for_each_type_becomes_ready(kafka):
    async def run():
        async with started(kafka.url(new_name() + ".{type}")) as sink:
            assert "not yet connected" in sink.stats.problem
            await until_problem(sink, None)

    asyncio.run(run())
