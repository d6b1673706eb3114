"""A capture's `device_<n>` folders, and their clocks."""

import re
from dataclasses import dataclass

from cannstream.capture import info as controls
from cannstream.capture.folder import Folder
from cannstream.capture.info import CaptureError, CaptureInfo, Clock

MAX_DEVICES = 64
_NAME = re.compile(r"device_(0|[1-9][0-9]{0,2})")


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """Holds what a device's control files say of its clock and its cores."""

    anchor_stamp: int
    anchor_monotonic_ns: int
    tick_ns: float
    ai_cores: int | None
    vector_cores: int | None


def device_numbers(capture: Folder) -> list[int]:
    return sorted(int(found[1]) for name in capture.subfolders() if (found := _NAME.fullmatch(name)))[:MAX_DEVICES]


def read_device_info(folder: Folder, number: int, host: CaptureInfo) -> DeviceInfo:
    def anchors(name: str) -> dict[bytes, int]:
        return controls.read_anchors(folder, f"{name}.{number}", f"device_{number}")

    try:
        device = controls.read_object(folder, f"info.json.{number}")["DeviceInfo"][0]
        megahertz = float(device["hwts_frequency"])
    except (LookupError, TypeError, ValueError):
        megahertz = 0
    if not 0.1 <= megahertz <= 100_000:
        raise CaptureError(f"device_{number}/info.json.{number} is missing or has no readable hwts_frequency")
    on_host = anchors("host_start.log")
    anchor_stamp = anchors("dev_start.log")[b"cntvct"]
    monotonic_ns = on_host[b"clock_monotonic_raw"] + round(on_host.get(b"cntvct_diff", 0) * host.tick_ns)
    if anchor_stamp >= 2**63 or monotonic_ns >= 2**61:
        raise CaptureError(f"device_{number} has a clock anchor out of range")
    cores = (controls.number_in(device.get(name)) for name in ("ai_core_num", "aiv_num"))
    return DeviceInfo(anchor_stamp, monotonic_ns, 1000 / megahertz, *cores)


def read_device_clock(folder: Folder, number: int, device: DeviceInfo, host: CaptureInfo, host_clock: Clock) -> Clock:
    """From the device's own `start_info`. Until that is there, the host's will do to a microsecond or so."""
    offset = controls.wall_offset(folder, f"start_info.{number}", "collectionTimeBegin")
    anchor_ns = device.anchor_monotonic_ns + (
        host_clock.anchor_ns - host.anchor_monotonic_ns if offset is None else offset
    )
    return Clock(device.anchor_stamp, anchor_ns, device.tick_ns, estimated=offset is None)
