"""Looks Kafka topics up, and reads events back from them.

Reading joins no consumer group, commits no offset and creates no topic.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import orjson
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka import errors as kafka_errors
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.protocol.metadata import MetadataRequest

from cannstream.events import packing
from cannstream.events.table import EVENT_TYPES
from cannstream.kafka.connection import Address, BrokerError, KafkaOptions, connection_arguments, parse_address

log = logging.getLogger(__name__)

ANSWER_SECONDS = 5.0
# How often a follower looks for new topics, partitions and brokers.
SURVEY_SECONDS = 10.0
# How long a read that has an end may go without a message.
STALL_SECONDS = 30.0
_POLL_SECONDS = 0.5
FEWEST_MESSAGES, _MOST_MESSAGES, _POLL_BYTES = 8, 2000, 8 << 20
_DECODERS: dict[bytes, Callable[[bytes], Any]] = {b"json": orjson.loads, b"msgpack": msgpack.unpackb}

Event = dict[str, Any]

# At debug level aiokafka logs whole requests, and this one holds the password.
logging.getLogger("aiokafka.conn").addFilter(
    lambda record: not any(type(argument).__name__.startswith("SaslAuthenticate") for argument in record.args or ())
)


@dataclass(frozen=True, slots=True)
class Survey:
    """What one broker says of its cluster."""

    server: str
    brokers: tuple[str, ...]
    partitions: frozenset[TopicPartition]
    forbidden_topics: tuple[str, ...]


async def survey(address: Address, arguments: dict[str, Any], topics: list[str], spares: Sequence[str] = ()) -> Survey:
    """Ask the address's servers and then the spares, until one answers.

    aiokafka's own bootstrap gives the same error for a closed port, a bad certificate and a wrong password.
    """
    causes: dict[str, str] = {}
    for server in dict.fromkeys([*address.servers, *spares]):
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await _ask(server, arguments, topics)
        except Exception as error:  # What is not Kafka can make aiokafka raise anything.
            causes[server] = _explain(error)
    distinct = dict.fromkeys(causes[server] for server in address.servers)
    raise BrokerError(f"cannot connect to Kafka at {address}: {'; '.join(distinct)}")


async def _ask(server: str, arguments: dict[str, Any], topics: list[str]) -> Survey:
    [(host, port, _)] = collect_hosts([server])
    settings = {name: value for name, value in arguments.items() if name != "bootstrap_servers"}
    connection = await create_conn(host, port, **settings)
    try:
        answer = await connection.send(MetadataRequest(topics, allow_auto_topic_creation=False))
    finally:
        connection.close()
    forbidden = kafka_errors.TopicAuthorizationFailedError.errno
    return Survey(
        server,
        tuple(sorted(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for _, host, port, *_ in answer.brokers)),
        frozenset(TopicPartition(name, part[1]) for _, name, _, parts, *_ in answer.topics for part in parts),
        tuple(name for code, name, *_ in answer.topics if code == forbidden),
    )


def _explain(error: Exception) -> str:
    """The cause in words that stay the same from one try to the next."""
    match error:
        case kafka_errors.SaslAuthenticationFailed():
            return "the credentials were refused"
        case kafka_errors.UnsupportedSaslMechanismError():
            return "the broker does not offer this SASL mechanism"
        case kafka_errors.IllegalSaslStateError():
            return "this port does not take SASL"
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted ({error.verify_message})"
        case kafka_errors.KafkaConnectionError(__cause__=ssl.SSLError() as cause) | (ssl.SSLError() as cause):
            return f"TLS failed ({cause.reason})"
        case TimeoutError():
            return "no answer"
        case socket.gaierror():
            return "the host name does not resolve"
        case ConnectionRefusedError():
            return "connection refused"
        case kafka_errors.KafkaConnectionError() | ConnectionError():
            return "the connection was closed; does this port need other TLS or SASL settings?"
    return " ".join(str(error).split()) or type(error).__name__


def read_topic(url: str, options: KafkaOptions, *, follow: bool) -> Generator[Event, None, None]:
    """The events at `url`, from the first. Raises `BrokerError`. Inside an event loop, use `read_topic_async`.

    Without `follow` it stops where the topic ended when reading began. With it, it waits for more, through outages.
    """
    batches = _read_batches(url, options, follow)

    async def next_batch() -> list[Event] | None:
        return await anext(batches, None)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        try:
            while (batch := runner.run(next_batch())) is not None:
                yield from batch
        finally:
            runner.run(batches.aclose())


async def read_topic_async(url: str, options: KafkaOptions, *, follow: bool) -> AsyncGenerator[Event, None]:
    """As `read_topic`."""
    async with contextlib.aclosing(_read_batches(url, options, follow)) as batches:
        async for batch in batches:
            for event in batch:
                yield event


async def _read_batches(url: str, options: KafkaOptions, follow: bool) -> AsyncGenerator[list[Event], None]:
    reading = _Reading(parse_address(url), options)
    await reading.look()
    warned = ""
    while True:
        try:
            async with contextlib.aclosing(reading.batches(follow)) as batches:
                async for batch in batches:
                    warned = ""
                    yield batch
            if not follow:
                return
        except BrokerError as error:
            if not follow:
                raise
            if str(error) != warned:
                warned = str(error)
                log.warning("%s; will keep trying", warned)
            await asyncio.sleep(1)
            with contextlib.suppress(BrokerError):
                await reading.look()


class _Reading:
    """A place in each partition, which outlasts any one consumer."""

    def __init__(self, address: Address, options: KafkaOptions) -> None:
        self._address = address
        self._options = options
        self._topics = sorted({address.topic_for(name) for name in EVENT_TYPES})
        self._offsets: dict[TopicPartition, int] = {}
        self._cluster = Survey("", (), frozenset(), ())
        self._at_once = FEWEST_MESSAGES

    async def look(self) -> None:
        self._arguments = connection_arguments(self._address, self._options)
        found = await survey(self._address, self._arguments, self._topics, self._cluster.brokers)
        if not found.partitions:
            fault = "may not be read by this user" if found.forbidden_topics else "does not exist"
            raise BrokerError(f"topic {self._address.topic} {fault} on Kafka at {self._address}")
        self._cluster = found

    async def batches(self, follow: bool) -> AsyncGenerator[list[Event], None]:
        """Read with one consumer, to the end or, when following, until the cluster changes."""
        arguments = self._arguments | {"bootstrap_servers": self._cluster.server}
        consumer = AIOKafkaConsumer(**arguments, auto_offset_reset="earliest", enable_auto_commit=False)
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await consumer.start()
                consumer.assign(list(self._cluster.partitions))
                for partition in self._cluster.partitions & self._offsets.keys():
                    consumer.seek(partition, self._offsets[partition])
            async with contextlib.aclosing(self._follow(consumer) if follow else self._drain(consumer)) as batches:
                async for batch in batches:
                    yield batch
        except (kafka_errors.KafkaError, TimeoutError) as error:
            await self.look()  # It may know the cause better.
            raise BrokerError(f"cannot read from Kafka at {self._address}: {_explain(error)}") from None
        finally:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.ensure_future(stop_consumer(consumer)), ANSWER_SECONDS)

    async def _follow(self, consumer: AIOKafkaConsumer) -> AsyncGenerator[list[Event], None]:
        cluster, looked_at = self._cluster, time.monotonic()
        while self._cluster == cluster:
            if batch := await self._poll(consumer, None):
                yield batch
            if time.monotonic() - looked_at > SURVEY_SECONDS:
                await self.look()
                looked_at = time.monotonic()

    async def _drain(self, consumer: AIOKafkaConsumer) -> AsyncGenerator[list[Event], None]:
        async with asyncio.timeout(STALL_SECONDS):
            ends = await consumer.end_offsets(list(self._cluster.partitions))
        while ends:
            batch: list[Event] = []
            async with asyncio.timeout(STALL_SECONDS):
                for partition in list(ends):
                    if await consumer.position(partition) >= ends[partition]:
                        consumer.pause(partition)
                        del ends[partition]
                before = [await consumer.position(partition) for partition in ends]
                while ends and before == [await consumer.position(partition) for partition in ends]:
                    batch += await self._poll(consumer, ends)
            yield batch

    async def _poll(self, consumer: AIOKafkaConsumer, ends: dict[TopicPartition, int] | None) -> list[Event]:
        fetched = await consumer.getmany(timeout_ms=_POLL_SECONDS * 1000, max_records=self._at_once)
        self._at_once = messages_at_once(fetched)
        events = []
        for partition, messages in fetched.items():
            for message in messages:
                self._offsets[partition] = message.offset + 1
                if ends is None or message.offset < ends[partition]:
                    events += decode(message)
        return events


async def stop_consumer(consumer: AIOKafkaConsumer) -> None:
    try:
        await consumer.stop()
    except asyncio.CancelledError:
        # `stop` lets out the cancellation of its own tasks, and then leaves its connections open.
        await consumer._client.close()


def messages_at_once(fetched: dict[TopicPartition, list[ConsumerRecord]]) -> int:
    """How many to ask for after these. A pack can be a thousand times the size of an event."""
    largest = max((len(message.value or b"") for messages in fetched.values() for message in messages), default=0)
    return min(max(_POLL_BYTES // largest, FEWEST_MESSAGES), _MOST_MESSAGES) if largest else FEWEST_MESSAGES


def decode(message: ConsumerRecord) -> list[Event]:
    """The message's event, or those of its pack."""
    headers = dict(message.headers)
    values: list[Any] = [None]
    with contextlib.suppress(KeyError, TypeError, ValueError):
        value = _DECODERS[headers.get("encoding", b"json")](message.value)
        values = value if packing.HEADER in headers and isinstance(value, list) else [value]
    events: list[Event] = [each for each in values if isinstance(each, dict) and "type" in each and "id" in each]
    if len(events) < len(values):
        what = "part of offset" if events else "offset"
        log.warning(
            "skipped %s %d of %s-%d: it is not an event", what, message.offset, message.topic, message.partition
        )
    return events
