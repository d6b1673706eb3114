import asyncio
import contextlib
import os
import socket
import threading
import time

from cannstream.kafka import topic as topic_module
from cannstream.kafka.connection import KafkaOptions
from cannstream.kafka.topic import read_topic
from cannstream.sinks import kafka as kafka_module
from cannstream.sinks.base import MAX_PENDING_BYTES
from support.kafka import free_port
from support.kafka_sink import chunk_of, make_events, read_all, started, until_problem


def sink_threads():
    return {thread for thread in threading.enumerate() if thread.name == "sink"}


def test_one_sink_outlasts_every_outage_and_loses_nothing(own_kafka, caplog, monkeypatch):
    """One story, since each start of a broker takes seconds."""
    monkeypatch.setattr(kafka_module, "LONGEST_RETRY_SECONDS", 0.5)
    monkeypatch.setattr(kafka_module, "IDLE_CHECK_SECONDS", 0.3)
    monkeypatch.setattr(topic_module, "REFRESH_SECONDS", 1)
    broker, other_port, sent, followed = own_kafka, free_port(), [], []
    broker.settings["auto.create.topics.enable"] = "false"
    url = f"kafka://{broker.server},127.0.0.1:{other_port}/events"

    def send(sink, count=100, size=10):
        sent.extend(events := make_events(count, len(sent), name="x" * size))
        sink.send(chunk_of(events))

    async def recover(sink):
        await sink.flush()
        await until_problem(sink, None)
        assert sink.acknowledged == sink.sent

    def follow():
        with contextlib.closing(read_topic(url, KafkaOptions(), follow=True)) as events:
            for event in events:
                followed.append(event["id"])
                if all_sent.is_set() and event == sent[-1]:
                    return

    follower, all_sent = threading.Thread(target=follow, daemon=True), threading.Event()

    async def run():
        async with started(url) as sink:
            # Down at start, and then the topic is missing. Both show with nothing to send.
            await until_problem(sink, "connection refused")
            await asyncio.to_thread(broker.start)
            assert sink.stats.failures > 3
            assert caplog.text.count("connection refused") == 1
            await until_problem(sink, "topic events does not exist")
            send(sink)
            await asyncio.to_thread(broker.create_topic, "events", 2)
            await recover(sink)
            follower.start()
            await asyncio.sleep(1)

            # Frozen, with a batch in flight. Another sink is closed meanwhile.
            threads = sink_threads()
            async with started(broker.url("events")) as other:
                await until_problem(other, None)
                broker.freeze()
                other.send(chunk_of(make_events(1)))
                send(sink)
                await asyncio.sleep(0.3)
            await asyncio.sleep(0.2)
            assert sink_threads() == threads
            await until_problem(sink, "no answer")
            assert sink.acknowledged == sink.sent - 1
            broker.thaw()
            await recover(sink)

            # Killed in mid-stream, and back at another address.
            before = sink.stats.events
            send(sink, 25_000, 1000)
            while sink.stats.events == before:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            broker.kill()
            await until_problem(sink, "connection refused")
            while not sink.full:
                send(sink, 1000, 1000)
            assert sink.stats.pending_bytes < MAX_PENDING_BYTES + 2_000_000
            assert sink.acknowledged == 2
            all_sent.set()
            await asyncio.to_thread(broker.start, other_port)
            await recover(sink)
            assert (sink.stats.events, sink.stats.pending_bytes) == (len(sent), 0)

            await asyncio.to_thread(follower.join, 60)
            assert not follower.is_alive()

            got = await asyncio.to_thread(read_all, url)
            broker.kill()
            await until_problem(sink, "connection refused")
            return got

    got = asyncio.run(run())
    assert list(dict.fromkeys(event["id"] for event in got)) == [event["id"] for event in sent]
    assert followed == [event["id"] for event in got]
    # No more than a batch is repeated for each fault.
    assert len(got) - len(sent) <= 1 + 100 + 1000


def test_retrying_against_something_that_is_not_kafka_leaks_nothing(monkeypatch, caplog):
    monkeypatch.setattr(kafka_module, "FIRST_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(kafka_module, "LONGEST_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(topic_module, "ANSWER_SECONDS", 0.02)

    async def run(port):
        async with started(f"kafka://127.0.0.1:{port}/t") as sink:
            await until_problem(sink, "no answer")
            descriptors, deadline = len(os.listdir("/proc/self/fd")), time.monotonic() + 60
            while sink.stats.failures < 40 and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert sink.stats.failures >= 40
            assert len(os.listdir("/proc/self/fd")) <= descriptors + 2

    with socket.create_server(("127.0.0.1", 0), backlog=100) as silent:
        asyncio.run(run(silent.getsockname()[1]))
    assert len(caplog.records) == 1
