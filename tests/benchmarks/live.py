"""Captures written in real time, through the daemon, into Kafka.

A task's delay is bounded from above. It begins just before the append that holds the later of its track record and its
call's end, which is no later than its last byte. It ends when a client has been told that the partition's high
watermark, at which the broker acknowledges, is past the task's last revision. Messages are read only afterwards.
"""

import asyncio
import itertools
import math
import sys
import time
from array import array
from typing import NamedTuple

import numpy as np
import orjson
from aiokafka import AIOKafkaConsumer, TopicPartition

from benchmarks.daemons import catch_up, cpu_seconds, scratch_folder, series, started, until_sent
from benchmarks.measure import BenchmarkError
from benchmarks.node import RANKS, Node

APPEND_SECONDS = 0.008
WATERMARK_SECONDS = 0.008
DAEMON_START_SECONDS = 2
# Shares of the writing that are not measured. The last is left out since a capture's end hurries its last tasks.
WARM_UP, COOL_DOWN = 0.12, 0.08


class Live(NamedTuple):
    tasks_a_second: float
    tasks_a_cpu_second: float
    p50_ms: float
    p99_ms: float
    revised_percent: float
    backlog_tasks_a_cpu_second: float = math.nan


class Watermarks:
    """When each message of a topic was first known to be acknowledged."""

    def __init__(self, consumer, topic):
        self._consumer = consumer
        self.partitions = [TopicPartition(topic, number) for number in range(RANKS)]
        self._times, self.offsets = [], []

    async def look(self):
        offsets = await self._consumer.end_offsets(self.partitions)
        self._times.append(time.monotonic())
        self.offsets.append([offsets[partition] for partition in self.partitions])

    async def watch(self, until):
        while not until.done():
            await self.look()
            await asyncio.sleep(WATERMARK_SECONDS)
        await self.look()

    def times(self, partition, offsets):
        return np.array(self._times)[np.searchsorted(np.array(self.offsets)[:, partition], offsets, side="right")]


class Writer:
    def __init__(self, node, seconds):
        self._node = node
        moments = np.linspace(0, node.period, round(node.round_seconds / APPEND_SECONDS) + 1).astype(int)
        # Each append's round, and the moments of that round between which it writes.
        self._appends = list(itertools.product(range(node.rounds_in(seconds)), itertools.pairwise(moments)))
        self._began = time.monotonic() + node.began_ns / 1e9 - time.time()
        # For each append: the capture's seconds that it reaches up to, and when it began in each capture.
        self._reached, self._times = [], []

    async def write(self, share):
        """Go on until this share of all appends is written."""
        node = self._node
        for number, moment in self._appends[len(self._times) : round(share * len(self._appends))]:
            self._reached.append((number * node.period + moment[1]) / node.ticks_a_second)
            await asyncio.sleep(self._began + self._reached[-1] - time.monotonic())
            self._times.append(times := [])
            for rank in node.ranks:
                times.append(time.monotonic())
                rank.write(moment)
            if moment[1] == node.period:
                for rank in node.ranks:
                    rank.next_round()

    def times(self, ranks, wall_ns):
        appends = np.searchsorted(self._reached, (wall_ns - self._node.began_ns) / 1e9)
        return np.array(self._times)[appends, ranks]


async def read_tasks(consumer, marks):
    """For each task's last revision: its rank, its newest time, when it was acknowledged, and if it was revised."""
    parts = []
    for partition, end in zip(marks.partitions, marks.offsets[-1], strict=True):
        consumer.assign([partition])
        consumer.seek(partition, 0)
        last, revised = {}, set()
        while await consumer.position(partition) < end:
            for message in (await consumer.getmany(timeout_ms=1000)).get(partition, []):
                event = orjson.loads(message.value)
                if event["type"] != "task":
                    continue
                if (before := last.get(event["id"])) and before[0] != event["rev"]:
                    revised.add(event["id"])
                if not before or before[0] < event["rev"]:
                    newest = max(event["time_ns"], event.get("api", {}).get("end_ns", 0))
                    rank = int(event["capture"].removeprefix("PROF_"))
                    last[event["id"]] = (event["rev"], event.get("retracted", False), rank, newest, message.offset)
        flat = array("q")
        for name, (_, *facts) in last.items():
            flat.extend((*facts, name in revised))
        retracted, ranks, newest, offsets, again = np.array(flat, np.int64).reshape(-1, 5).T
        parts.append((retracted > 0, ranks, newest, marks.times(partition.partition, offsets), again))
    return map(np.concatenate, zip(*parts, strict=True))


async def paced(broker, topic, daemon, node, seconds):
    """The figures of `Live` but the last, and the number of tasks."""

    async def job():
        await writer.write(WARM_UP)
        began, cpu_before = time.monotonic(), cpu_seconds(daemon)
        await asyncio.gather(writer.write(1 - COOL_DOWN), asyncio.to_thread(series, daemon))
        ended, cpu = time.monotonic(), cpu_seconds(daemon) - cpu_before
        await writer.write(1)
        node.close()
        await asyncio.to_thread(until_sent, daemon, "capture", 2 * len(node.ranks))
        return began, ended, cpu

    async with AIOKafkaConsumer(bootstrap_servers=broker.server) as consumer:
        marks = Watermarks(consumer, topic)
        await marks.look()
        writer = Writer(node, seconds / (1 - WARM_UP - COOL_DOWN))
        working = asyncio.create_task(job())
        await marks.watch(until=working)
        began, ended, cpu = working.result()
        retracted, ranks, newest, acknowledged, revised = await read_tasks(consumer, marks)
    if (arrived := int((~retracted).sum())) != (tasks := node.tasks()):
        raise BenchmarkError(f"{arrived:,} tasks arrived in Kafka, and {tasks:,} were written")
    written = writer.times(ranks, newest)
    measured = (began <= written) & (written < ended)
    delays = (acknowledged - written)[measured & ~retracted]
    if delays.min() < 0:
        raise BenchmarkError("a task seems to have arrived before it was written")
    delivered = ((began <= acknowledged) & (acknowledged < ended) & ~retracted).sum()
    p50, p99 = np.percentile(delays, [50, 99]) * 1000
    return (len(delays) / (ended - began), delivered / cpu, p50, p99, 100 * revised[measured].mean()), tasks


def live(broker, options, installation, ranks, tasks_a_second, *arguments, backlog=False):
    """One paced run. With `backlog`, a new daemon then finds the same captures finished."""
    with scratch_folder(options) as scratch:
        topic = broker.create_topic(partitions=RANKS)
        node = Node(scratch / "paced/watched/jobs", options, ranks, tasks_a_second, DAEMON_START_SECONDS)
        with started(installation, scratch / "paced", *arguments, sink=broker.url(topic)) as daemon:
            figures, tasks = asyncio.run(paced(broker, topic, daemon, node, options.seconds))
        if backlog:
            sink = broker.url(broker.create_topic(partitions=RANKS))
            figures += (tasks / catch_up(installation, scratch / "backlog", node.folder, tasks, sink=sink).cpu_seconds,)
    result = Live(*figures)
    shown = (f"{name} {value:,.1f};" for name, value in zip(Live._fields, figures, strict=False))
    print(f"live, {installation.name}:", *shown, file=sys.stderr)
    return result
