"""One aiokafka producer, made to answer within a deadline and to say what went wrong. It is dropped at any fault.

Idempotence is off, on purpose. With it aiokafka 0.15 retries without end, spends sequence numbers on batches that
expire, and wraps them to a number that brokers refuse. Order needs only one batch in flight for each partition, and
an event that is sent twice has the same id both times.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka import errors as kafka_errors

from cannstream.kafka import topic as topics
from cannstream.kafka.connection import Address, BrokerError
from cannstream.kafka.internals import MetadataRequest, murmur2
from cannstream.kafka.record_batch import Messages, encode_batch

REQUEST_SECONDS = 10.0
# Longer than a request, so that the broker's own reason comes out if there is one.
DELIVERY_SECONDS = 15.0
# A broker that creates topics on demand needs a moment.
_CREATION_SECONDS = 3.0
_TOO_LARGE = (kafka_errors.MessageSizeTooLargeError, kafka_errors.RecordListTooLargeError)


class Disconnected(BrokerError):
    """The producer has lost its brokers. A new one may well find them at once."""


class BatchTooLarge(BrokerError):
    """The broker refused a batch for its size."""


class ProduceRequest(NamedTuple):
    """Messages that go to one partition in one record batch, so that all are written or none."""

    topic: str
    partition: int
    messages: Iterable[Messages]


@functools.lru_cache(4096)
def _hash(key: bytes) -> int:
    """As the default partitioner of Kafka's Java client."""
    return int(murmur2(key)) & 0x7FFFFFFF


class Producer:
    """Every call ends within a deadline, and a failure names its cause. It needs a loop to itself: see `abandon`."""

    def __init__(self, address: Address, arguments: dict[str, Any], max_batch_bytes: int) -> None:
        self._address = address
        self._producer = AIOKafkaProducer(
            **arguments,
            acks="all",
            enable_idempotence=False,
            compression_type="zstd",
            linger_ms=0,
            max_batch_size=max_batch_bytes,
            request_timeout_ms=int(REQUEST_SECONDS * 1000),
        )
        self._client = self._producer.client
        self._cluster = self._client.cluster

    async def start(self) -> None:
        try:
            async with asyncio.timeout(topics.ANSWER_SECONDS):
                await self._producer.start()
        except (kafka_errors.KafkaError, TimeoutError):
            raise Disconnected(f"lost the connection to Kafka at {self._address}") from None

    async def abandon(self) -> None:
        """Stop without flushing, for which aiokafka has no call. Every other task on this loop is the producer's."""
        await _cancel_other_tasks()
        with contextlib.suppress(Exception):
            async with asyncio.timeout(0.3):
                await self._producer.stop()
        await _cancel_other_tasks()

    def knows(self, names: set[str]) -> bool:
        return all(self._cluster.partitions_for_topic(name) for name in names)

    async def check(self, names: set[str]) -> None:
        """Ask the cluster whether it is there and has these topics."""
        for name in names:
            self._client.add_topic(name)
        if not names:
            return await self._ping()
        give_up_at = time.monotonic() + _CREATION_SECONDS
        while True:
            await self._refresh()
            missing = sorted(name for name in names if not self._cluster.available_partitions_for_topic(name))
            if not missing:
                return None
            if missing[0] in self._cluster.unauthorized_topics:
                raise BrokerError(f"this user may not write to topic {missing[0]} on Kafka at {self._address}")
            if time.monotonic() > give_up_at:
                fault = "has no leader" if self.knows({missing[0]}) else "does not exist"
                raise BrokerError(f"topic {missing[0]} {fault} on Kafka at {self._address}")
            await asyncio.sleep(0.2)

    def partition_of(self, topic: str, key: bytes) -> int:
        return _hash(key) % len(self._cluster.partitions_for_topic(topic))

    async def deliver(self, batches: list[ProduceRequest]) -> list[BrokerError | None]:
        """Send the batches, and give for each what kept it from being acknowledged."""
        sends = [asyncio.create_task(self._send(batch)) for batch in batches]
        fault = BrokerError(f"Kafka at {self._address} did not acknowledge in {DELIVERY_SECONDS:g} seconds")
        try:
            async with asyncio.timeout(DELIVERY_SECONDS):
                # aiokafka retries in silence, so a slow delivery is a reason to go and look.
                while (await asyncio.wait(sends, timeout=1))[1]:
                    await self.check({batch.topic for batch in batches})
        except BrokerError as error:
            fault = error
        except TimeoutError:
            pass
        return [send.result() if send.done() else fault for send in sends]

    async def _send(self, batch: ProduceRequest) -> BrokerError | None:
        encoded = encode_batch(batch.messages, time.time_ns() // 1_000_000)
        try:
            await (await self._producer.send_batch(encoded, batch.topic, partition=batch.partition))
        except _TOO_LARGE:
            return BatchTooLarge()
        except kafka_errors.TopicAuthorizationFailedError:
            return BrokerError(f"this user may not write to topic {batch.topic} on Kafka at {self._address}")
        # aiokafka asserts that the partition exists, and a topic can be made again with fewer.
        except (kafka_errors.KafkaError, AssertionError) as error:
            leader = self._cluster.leader_for_partition(TopicPartition(batch.topic, batch.partition))
            cause = f"partition {batch.partition} has no leader" if leader in (None, -1) else type(error).__name__
            return BrokerError(f"cannot write to topic {batch.topic} on Kafka at {self._address}: {cause}")
        return None

    async def _ping(self) -> None:
        """Stands in for a refresh, which with no topic named would list every topic of the cluster."""
        try:
            async with asyncio.timeout(topics.ANSWER_SECONDS):
                await self._client.send(self._client.get_random_node(), MetadataRequest([]))
        except (kafka_errors.KafkaError, TimeoutError):
            raise Disconnected(self._unreachable()) from None

    async def _refresh(self) -> None:
        try:
            async with asyncio.timeout(topics.ANSWER_SECONDS):
                # The first try can land on a connection that the broker has ended, as it does when a SASL session does.
                if await self._client.force_metadata_update() or await self._client.force_metadata_update():
                    return
        except TimeoutError:
            raise BrokerError(self._unreachable()) from None
        raise Disconnected(self._unreachable())

    def _unreachable(self) -> str:
        brokers = ",".join(sorted(f"{broker.host}:{broker.port}" for broker in self._cluster.brokers()))
        return f"no answer from the brokers that Kafka at {self._address} advertises ({brokers})"


async def _cancel_other_tasks() -> None:
    # Some of aiokafka's tasks catch the first cancellation.
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.05)
