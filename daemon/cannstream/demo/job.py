"""Runs the simulated ranks against the real clock, and writes what they report when the collector would."""

import asyncio
import time
from pathlib import Path

from cannstream.demo.eager import STEP_NS, EagerRank
from cannstream.demo.slices import SLICE_BYTES
from cannstream.demo.writer import CaptureWriter, Origin, Process

TICK_SECONDS = 0.005
NAMES_EVERY_NS = 1_000_000_000
STORAGE_LIMIT = 64 << 20
_FIRST_PID = 41000


class _Collector:
    def __init__(self, rank: EagerRank, writer: CaptureWriter) -> None:
        self.rank = rank
        self.writer = writer
        self._records = rank.train()
        self._next = next(self._records)
        self._names_due = rank.start + NAMES_EVERY_NS

    def advance(self, stamp: int) -> None:
        while self.rank.now <= stamp:
            self.writer.add(self._next)
            self._next = next(self._records)
        self.writer.flush()
        if stamp >= self._names_due:
            self.writer.flush_names()
            self._names_due = stamp + NAMES_EVERY_NS

    def stop(self, stamp: int) -> None:
        self.advance(stamp)
        self.writer.close(stamp)


class Job:
    """One capture for each rank, under `folder`. Old slices are deleted, so it can run for ever."""

    def __init__(
        self, folder: Path, ranks: int, *, slice_bytes: int = SLICE_BYTES, storage_limit: int = STORAGE_LIMIT
    ) -> None:
        self.origin = Origin(time.monotonic_ns(), time.time_ns() // 1000)
        began = time.strftime("%Y%m%d%H%M%S") + f"{self.origin.wall_us // 1000 % 1000:03}"
        self._collectors = []
        for rank in range(ranks):
            pid = _FIRST_PID + rank
            path = folder / f"PROF_000001_{began}_{pid:08}DEMO"
            process = Process(pid, "cannstream-demo", rank=rank)
            writer = CaptureWriter(path, process, self.origin, slice_bytes=slice_bytes, storage_limit=storage_limit)
            self._collectors.append(_Collector(EagerRank(rank, ranks, pid, self.origin.stamp), writer))

    def advance(self, stamp: int) -> None:
        """Write all that is reported up to `stamp`."""
        for collector in self._collectors:
            collector.advance(stamp)

    def stop(self, stamp: int) -> None:
        for collector in self._collectors:
            collector.stop(stamp)

    async def run(self, stop: asyncio.Event) -> None:
        """Keep up with the clock until told to stop, then finish the step and end cleanly."""
        stamp = self.origin.stamp
        while not stop.is_set() or not all(collector.rank.waiting for collector in self._collectors):
            await asyncio.sleep(TICK_SECONDS)
            # After a pause, such as Ctrl-Z, catch up in small bites that leave the daemon its turns.
            stamp = min(time.monotonic_ns(), stamp + STEP_NS // 5)
            self.advance(stamp)
        self.stop(stamp)
