import asyncio
import json
from contextlib import closing

import msgpack
import pytest
from aiokafka import AIOKafkaProducer

from cannstream import KafkaOptions, ReadError, ReadWarning, Retraction, TaskEvent, read


def event(event_id, rev, **fields):
    return {"v": 1, "type": "task", "id": event_id, "rev": rev, "node": "n", "capture": "c", "time_ns": 5} | fields


def task(event_id, rev, kind="host"):
    return event(event_id, rev, kind=kind, thread_id=7)


def publish(kafka, topic, *events, encoding="json"):
    async def send():
        async with AIOKafkaProducer(bootstrap_servers=kafka.server) as producer:
            for one in events:
                body = json.dumps(one).encode() if encoding == "json" else msgpack.packb(one)
                await producer.send_and_wait(topic, body, headers=[("encoding", encoding.encode())])

    asyncio.run(send())


@pytest.mark.parametrize("encoding", ["json", "msgpack"])
def test_a_topic_gives_typed_and_settled_events(kafka, encoding):
    topic = kafka.create_topic()
    sent = [task("a", 1), task("b", 1), task("a", 2, "compute"), event("b", 2, retracted=True), task("b", 1)]
    publish(kafka, topic, *sent, encoding=encoding)
    assert [type(one) for one in read(kafka.url(topic))] == [TaskEvent, TaskEvent, TaskEvent, Retraction, TaskEvent]
    settled = read(kafka.url(topic), settled=True, kafka=KafkaOptions())
    assert [(one.id, one.kind) for one in settled] == [("a", "compute")]


def test_following_a_topic_past_an_event_of_a_newer_version(kafka):
    topic = kafka.create_topic()
    publish(kafka, topic, task("a", 1))
    with closing(read(kafka.url(topic), follow=True)) as events:
        assert next(events).id == "a"
        publish(kafka, topic, task("b", 1) | {"v": 2}, task("c", 1))
        with pytest.warns(ReadWarning, match="event 2: the event has version 2"):
            assert next(events).id == "c"


def test_a_missing_topic_is_an_error(kafka):
    with pytest.raises(ReadError, match="topic never-made does not exist"):
        list(read(kafka.url("never-made")))


def test_a_bad_address_is_an_error_that_hides_its_password():
    with pytest.raises(ReadError, match="a Kafka address is") as caught:
        list(read("kafka://user:hunter2@127.0.0.1:1/topic"))
    assert "hunter2" not in str(caught.value)
