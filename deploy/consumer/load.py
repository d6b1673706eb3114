"""Loads cannstream's events from Kafka into SQLite. Stop or kill it at any time: the next start goes on from there."""

import argparse
import asyncio
import json
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgpack
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

# Add aiokafka's arguments for TLS or SASL here.
CONNECTION: dict[str, Any] = {"client_id": "cannstream-sql"}
PAUSE_SECONDS = 2

# The one rule: for each id, the highest rev wins.
KEEP_WINNER = """
INSERT INTO events VALUES (:id, :rev, :retracted, :type, :node, :capture, :time_ns, :body)
ON CONFLICT (id) DO UPDATE SET
    rev = excluded.rev, retracted = excluded.retracted, type = excluded.type, node = excluded.node,
    capture = excluded.capture, time_ns = excluded.time_ns, body = excluded.body
WHERE excluded.rev > events.rev
"""
# What a bad message can raise. A full disk is not among them: that must stop the program before the offset moves.
BAD_MESSAGE = (ValueError, LookupError, TypeError, OverflowError, RecursionError)
BAD_ROW = (sqlite3.IntegrityError, sqlite3.ProgrammingError)


def events_in(message: ConsumerRecord) -> Iterator[Any]:
    headers = dict(message.headers)
    value = msgpack.unpackb(message.value) if headers.get("encoding") == b"msgpack" else json.loads(message.value)
    yield from value if "packed" in headers else [value]


def store(database: sqlite3.Connection, message: ConsumerRecord) -> None:
    try:
        for event in events_in(message):
            if event["v"] != 1 or not isinstance(event["rev"], int):
                raise ValueError("not an event of version 1")
            body = json.dumps(event, allow_nan=False, separators=(",", ":"))
            database.execute(KEEP_WINNER, event | {"retracted": bool(event.get("retracted")), "body": body})
    except BAD_MESSAGE + BAD_ROW as error:
        warn(f"skipped offset {message.offset} of {message.topic}-{message.partition}: {error!a:.200}")


async def partitions_of(servers: str, topics: list[str]) -> list[TopicPartition]:
    admin = AIOKafkaAdminClient(bootstrap_servers=servers, **CONNECTION)
    try:
        await admin.start()
        # All of them, since to ask for a mistyped name can create that topic.
        known = {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}
    finally:
        await admin.close()
    if missing := [topic for topic in topics if topic not in known]:
        raise KafkaError(f"no topic {missing[0]!r} that this user may see")
    return [TopicPartition(topic, part["partition"]) for topic in topics for part in known[topic]]


async def catch_up(database: sqlite3.Connection, servers: str, topics: list[str]) -> None:
    """Read to where the topics end now. There is no consumer group: the database alone knows what it holds."""
    partitions = await partitions_of(servers, topics)
    saved = {(topic, part): offset for topic, part, offset in database.execute("SELECT * FROM offsets")}
    async with AIOKafkaConsumer(bootstrap_servers=servers, auto_offset_reset="none", **CONNECTION) as consumer:
        consumer.assign(partitions)
        firsts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
        for each in partitions:
            offset = saved.get(each, firsts[each])
            if not firsts[each] <= offset <= ends[each]:
                warn(f"Kafka no longer has offset {offset} of {each.topic}-{each.partition}; events may be lost")
                offset = firsts[each]
            consumer.seek(each, offset)
        while behind := [each for each in partitions if await consumer.position(each) < ends[each]]:
            fetched = await consumer.getmany(*behind, timeout_ms=1000, max_records=1000)
            # One transaction, so that an offset is never ahead of its events.
            with database:
                for each, messages in fetched.items():
                    for message in messages:
                        store(database, message)
                    database.execute("REPLACE INTO offsets VALUES (?, ?, ?)", (*each, messages[-1].offset + 1))


async def load(path: str, servers: str, topics: list[str], follow: bool) -> None:
    with closing(sqlite3.connect(path)) as database:
        # So that questions can be asked while it loads.
        database.execute("PRAGMA journal_mode = WAL")
        database.executescript(Path(__file__).with_name("schema.sql").read_text())
        await catch_up(database, servers, topics)
        while follow:
            await asyncio.sleep(PAUSE_SECONDS)
            try:
                await catch_up(database, servers, topics)
            except KafkaError as error:
                warn(f"{error}; will keep trying")


def warn(line: str) -> None:
    print(line, file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", help="the SQLite file, which is created if need be")
    parser.add_argument("servers", help="HOST:PORT[,HOST:PORT]")
    parser.add_argument("topics", nargs="+", metavar="topic")
    parser.add_argument("--follow", action="store_true", help="keep loading, in place of stopping at the end")
    given = parser.parse_args()
    try:
        asyncio.run(load(given.database, given.servers, given.topics, given.follow))
    except (KafkaError, sqlite3.Error) as error:
        sys.exit(f"cannot load {given.database}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
