"""Finds one capture's devices as their folders appear, and keeps their runs in step with the host's tasks."""

import logging
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

from cannstream.analysis.runner import AnalyzerRunner
from cannstream.associate import late
from cannstream.associate.source import LAST_STAMP
from cannstream.capture.device_log import READABLE_PLATFORMS
from cannstream.capture.devices import device_numbers, read_device_clock, read_device_info
from cannstream.capture.folder import Folder
from cannstream.capture.info import CaptureError, CaptureInfo, Clock
from cannstream.capture.losses import Loss, SliceGone
from cannstream.engine.capture_reader import Snapshot
from cannstream.engine.device import Device
from cannstream.engine.event_writer import EventWriter
from cannstream.engine.task_lookup import TaskLookup
from cannstream.errors import describe
from cannstream.events.table import Table
from cannstream.state.checkpoint import DeviceState

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_SEARCH_SECONDS = 5.0


class Devices:
    def __init__(
        self,
        host_data: Folder,
        info: CaptureInfo,
        saved: Mapping[int, DeviceState],
        writer: EventWriter,
        panel: AnalyzerRunner,
    ) -> None:
        self._host_data, self._info, self._writer, self._panel = host_data, info, writer, panel
        self._saved = dict(saved)
        self._devices: dict[int, Device] = {}
        self._task_lookup = TaskLookup(with_batches=info.counts_flips)
        self._losses: list[Loss] = []
        self._next_look = self._next_search = 0.0
        self._is_on = "run" in writer.types and info.platform in READABLE_PLATFORMS
        if "run" in writer.types and not self._is_on:
            _say_unreadable(info.platform)

    @property
    def progress(self) -> object:
        return [(device.sent, device.clock) for device in self._devices.values()]

    def rest(self) -> None:
        self._task_lookup = TaskLookup(with_batches=self._info.counts_flips)
        for device in self._devices.values():
            device.files.rest()

    def close(self) -> None:
        for device in self._devices.values():
            device.data.close()
        self._devices.clear()

    def state(self) -> dict[int, DeviceState]:
        return self._saved | {number: device.state() for number, device in self._devices.items()}

    def backlog_bytes(self) -> int:
        return sum(device.backlog_bytes() for device in self._devices.values())

    def losses(self) -> list[Loss]:
        losses, self._losses = self._losses, []
        return losses + [loss for device in self._devices.values() for loss in device.losses()]

    def read(self, now: float, host_clock: Clock, *, finished: bool) -> Iterator[None]:
        """Device logs grow seldom, so they are looked at seldom."""
        if not self._is_on or not (finished or now >= self._next_look):
            return
        self._next_look = now + _LOOK_SECONDS
        # A process nearly always has one device, so once that is found, others are looked for less often.
        if finished or now >= self._next_search:
            with self._capture() as capture:
                for number in device_numbers(capture):
                    if number not in self._devices or self._devices[number].clock.estimated:
                        self._look_at(capture, number, host_clock, finished=finished)
            all_known = self._devices and not any(device.clock.estimated for device in self._devices.values())
            self._next_search = now + (_SEARCH_SECONDS if all_known else 0)
        totals = self._writer.totals
        for number, device in self._devices.items():
            try:
                for arrival in device.files.follow(now, finished=finished):
                    totals.bytes_read += arrival.size
                    totals.records[arrival.tag] += len(arrival.records or ())
                    yield
            except PermissionError as error:
                self._left_out(number, error)

    def tasks_added(self, table: Table, clock: Clock) -> None:
        if self._is_on:
            self._task_lookup.remember(table)
            self._send_again_from(int(table.measures["stamp"][0]), clock)

    def tasks_changed(self, first: int, last: int, clock: Clock) -> None:
        self._task_lookup.forget(first, last)
        self._send_again_from(first, clock)

    def advance(
        self, snapshot: Snapshot, watermark: int, extents: Mapping[int, late.Range], *, flush: bool
    ) -> Generator[None, None, bool]:
        """As `Device.advance`, once for each device."""
        waiting = [device for device in self._devices.values() if device.backlog_bytes()]
        try:
            specs = list(snapshot.prefix.fetch("expand_stream_spec", 0, LAST_STAMP)) if self._devices else []
        except SliceGone:
            return True
        for device in self._devices.values():
            if specs:
                device.set_expanded(bool(specs[-1]["expanded"][-1]))
        progressed = any(device.backlog_bytes() for device in self._devices.values() if device not in waiting)
        for device in waiting:
            progressed |= yield from device.advance(snapshot, watermark, self._task_lookup, extents, flush=flush)
        return progressed

    def _send_again_from(self, stamp: int, clock: Clock) -> None:
        for device in self._devices.values():
            if device.tasks_changed(stamp, clock):
                self._task_lookup.look_again()

    @contextmanager
    def _capture(self) -> Iterator[Folder]:
        with self._host_data.enter("..") as host, host.enter("..") as capture:
            yield capture

    def _look_at(self, capture: Folder, number: int, host_clock: Clock, *, finished: bool) -> None:
        """A device that cannot be read costs its runs and nothing else."""
        try:
            with capture.enter(f"device_{number}") as folder:
                if "data" not in folder.subfolders():
                    return
                info = read_device_info(folder, number, self._info)
                clock = read_device_clock(folder, number, info, self._info, host_clock)
                self._panel.subject.cores[number] = (info.ai_cores, info.vector_cores)
                if number not in self._devices:
                    saved = self._saved.get(number) or DeviceState(clock)
                    self._devices[number] = Device(number, folder.enter("data"), saved, self._writer, self._panel)
                    for _ in self._devices[number].restore():
                        pass
                self._devices[number].set_clock(clock)
        except (OSError, CaptureError) as error:
            if finished or isinstance(error, PermissionError):
                self._left_out(number, error)

    def _left_out(self, number: int, error: Exception) -> None:
        detail = f"Runs of device {number} are left out: {describe(error)}."
        self._losses.append(Loss("damaged", f"device-{number}", detail))


@cache
def _say_unreadable(platform: int | None) -> None:
    log.warning("device logs of platform %s cannot be read, so its captures give host events and no runs", platform)
