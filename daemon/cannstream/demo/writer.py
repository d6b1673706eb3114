"""Writes one capture: its control files, records and dictionaries.

    with CaptureWriter(folder) as capture:
        at = capture.origin.stamp
        capture.add(task_track(at + 20, TaskType.KERNEL_AICORE, 0), span(LAUNCH, at + 10, at + 30, "Add"))

Stamps are monotonic nanoseconds, as on a host that states no counter frequency. Records reach the disk at `flush` and
names at `flush_names`, so the caller decides what trails what.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cannstream.demo.records import Record, name_id
from cannstream.demo.slices import SLICE_BYTES, SliceFolder, append, mark_done


@dataclass(frozen=True, slots=True)
class Origin:
    """The moment that profiling began, on both clocks. The format keeps wall time in whole microseconds."""

    stamp: int = 1_000_000_000
    wall_us: int = 1_800_000_000_000_000

    def wall_ns(self, stamp: int) -> int:
        return self.wall_us * 1000 + stamp - self.stamp


@dataclass(frozen=True, slots=True)
class Process:
    """What a capture says about the process that it profiles."""

    pid: int = 1000
    name: str = "python3"
    hostname: str = "demo"
    rank: int = -1
    platform: int = 5
    driver: int = 467992
    level: int = 1


class CaptureWriter:
    def __init__(
        self,
        path: Path,
        process: Process | None = None,
        origin: Origin | None = None,
        *,
        slice_bytes: int = SLICE_BYTES,
        storage_limit: int | None = None,
        start_info: bool = True,
    ) -> None:
        """Make the capture folder `path`. Without `start_info`, that file waits for `write_start_info`."""
        self.path = path
        self.process = process or Process()
        self.origin = origin or Origin()
        path.mkdir(0o750, parents=True)
        (path / "host").mkdir(0o750)
        self.data = SliceFolder(path / "host" / "data", slice_bytes, storage_limit)
        self._known: set[tuple[str, str]] = set()
        self._unwritten: list[tuple[str, str]] = []
        self._describe()
        if start_info:
            self.write_start_info()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def add(self, *records: Record, aging: bool = True) -> None:
        for record in records:
            self.data.add(f"{'aging' if aging else 'unaging'}.{record.stream}", record.data)
            for name in record.names:
                if isinstance(name, str):
                    self._define("hash_dic", f"{name_id(name)}:{name}\n")
            for kind in record.types:
                self._define("type_info_dic", f"{kind.level:d}_{kind.number:d}:{kind.name}\n")

    def flush(self) -> None:
        self.data.flush()

    def flush_names(self) -> None:
        """Write the dictionary entries that are new, and all records so far."""
        for dictionary, line in self._unwritten:
            self.data.add(f"unaging.additional.{dictionary}", line.encode())
        self._unwritten.clear()
        self.flush()

    def write_start_info(self) -> None:
        self._moment("start_info", "collectionTimeBegin", self.origin.stamp)

    def close(self, stamp: int | None = None) -> None:
        """Stop cleanly at `stamp`, by default a second in. As with the collector, some writes follow the marker."""
        self._moment("end_info", "collectionTimeEnd", self.origin.stamp + 10**9 if stamp is None else stamp)
        self.flush_names()
        self.data.close_slices()

    def _define(self, dictionary: str, line: str) -> None:
        if (dictionary, line) not in self._known:
            self._known.add((dictionary, line))
            self._unwritten.append((dictionary, line))

    def _describe(self) -> None:
        info = {
            "version": "1.0",
            "platform_version": str(self.process.platform),
            "drvVersion": self.process.driver,
            "hostname": self.process.hostname,
            "pid": str(self.process.pid),
            "pid_name": self.process.name,
            "rank_id": self.process.rank,
            "CPU": [{"Id": 0, "Frequency": ""}],
            "DeviceInfo": [],
        }
        self._control("info.json", json.dumps(info))
        self._control("sample.json", json.dumps({"profLevel": f"l{self.process.level}"}))
        self._control(
            "host_start.log", f"[Host]\nclock_monotonic_raw: {self.origin.stamp}\ncntvct: 0\ncntvct_diff: 0\n"
        )

    def _moment(self, file: str, key: str, stamp: int) -> None:
        fields = {"collectionTimeBegin": "", "collectionTimeEnd": "", "clockMonotonicRaw": str(stamp)}
        self._control(file, json.dumps(fields | {key: str(self.origin.wall_ns(stamp) // 1000)}))

    def _control(self, name: str, text: str) -> None:
        path = self.path / "host" / name
        append(path, text.encode())
        mark_done(path)
