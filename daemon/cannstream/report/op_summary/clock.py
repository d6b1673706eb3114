"""A device's times as msprof rounds them, which takes the capture's own clock files.

msprof does some of its sums in floating point, where a Unix time in microseconds is only good to a quarter. A
nanosecond's difference going in can be 250 coming out, so its rounding is followed here.
"""

from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from cannstream.capture.discovery import Location
from cannstream.capture.info import (
    CaptureError,
    DeviceInfo,
    device_numbers,
    number_in,
    read_device_info,
    read_info,
    read_object,
)
from cannstream.events.table import Ints

# msprof has two exporters. These chips (310B and its kin) get the one in Python, and the others the one in C++.
PYTHON_EXPORTED_PLATFORMS = (7, 8, 11)


@dataclass(frozen=True, slots=True)
class MsprofClock:
    """Turns the times of one device's runs into those that msprof prints."""

    device: DeviceInfo
    # When collection started. What ran before that, in a warm-up, is not in msprof's tables.
    start_ns: int
    start_monotonic_ns: int

    def printed(self, wall_ns: Ints, platform: int | None) -> Ints:
        offset_ns, device = self.start_ns - self.start_monotonic_ns, self.device
        if platform in PYTHON_EXPORTED_PLATFORMS:
            rounded_us = Decimal(str(self.start_ns // 1000 - self.start_monotonic_ns / 1000))
            return wall_ns + (int(rounded_us * 1000) - offset_ns)
        ticks = np.rint((wall_ns - offset_ns - device.anchor_monotonic_ns) / device.tick_ns)
        # It keeps picoseconds, stores the sum as a float, and then cuts off the fraction.
        elapsed = np.round(ticks * device.tick_ns, 3)
        whole = np.floor(elapsed)
        monotonic = (whole.astype(np.int64) + device.anchor_monotonic_ns) + (elapsed - whole)
        printed: Ints = np.floor(monotonic).astype(np.int64) + offset_ns
        return printed


def read_clocks(location: Location) -> dict[int, MsprofClock]:
    """By device. The engine reports files that cannot be read, and such a device keeps its runs' own times."""
    clocks = {}
    with suppress(OSError, CaptureError), location.open_host() as host, host.enter("..") as capture:
        info = read_info(host)
        for number in device_numbers(capture):
            with suppress(OSError, CaptureError), capture.enter(f"device_{number}") as folder:
                marker = read_object(folder, f"start_info.{number}")
                start_us, monotonic_ns = (
                    number_in(marker.get(k)) for k in ("collectionTimeBegin", "clockMonotonicRaw")
                )
                if start_us and monotonic_ns and start_us * 1000 < 2**62:
                    clocks[number] = MsprofClock(read_device_info(folder, number, info), start_us * 1000, monotonic_ns)
    return clocks
