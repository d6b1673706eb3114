"""Every use of what aiokafka keeps private: its inner modules, and the names that begin with an underscore.

Any release of aiokafka may change these, so pyproject.toml holds it to one minor version. Check this module against
the new release before you raise that bound.
"""

import asyncio
import logging
from typing import Any

from aiokafka import AIOKafkaConsumer, OffsetAndMetadata, TopicPartition
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.partitioner import murmur2
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.util import calc_crc32c, encode_varint

__all__ = ["MetadataRequest", "calc_crc32c", "encode_varint", "murmur2"]

# At debug level aiokafka logs whole requests, and this one holds the password.
logging.getLogger("aiokafka.conn").addFilter(
    lambda record: not any(type(argument).__name__.startswith("SaslAuthenticate") for argument in record.args or ())
)


class EncodedBatch(BatchBuilder):  # type: ignore[misc]
    """A record batch that was encoded elsewhere. The producer's `send_batch` sends its bytes as they are."""

    def __init__(self, data: bytes, records: int) -> None:
        self._buffer, self._relative_offset, self._closed = data, records, True


async def request_metadata(server: str, arguments: dict[str, Any], topics: list[str]) -> Any:
    """Ask one server, on a connection of its own, so that a failure raises its real cause. Creates no topic."""
    [(host, port, _)] = collect_hosts([server])
    settings = {name: value for name, value in arguments.items() if name != "bootstrap_servers"}
    connection = await create_conn(host, port, **settings)
    try:
        return await connection.send(MetadataRequest(topics, allow_auto_topic_creation=False))
    finally:
        connection.close()


async def committed(consumer: AIOKafkaConsumer, partitions: list[TopicPartition]) -> dict[Any, OffsetAndMetadata]:
    """The group's commits, by partition. The consumer's own `committed` leaves out their metadata."""
    return dict(await consumer._coordinator.fetch_committed_offsets(partitions))


async def stop_consumer(consumer: AIOKafkaConsumer) -> None:
    try:
        await consumer.stop()
    except asyncio.CancelledError:
        # `stop` lets out the cancellation of its own tasks, and then leaves its connections open.
        await consumer._client.close()
