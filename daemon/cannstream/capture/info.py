"""A capture's control files: whose it is, which chip it ran on, and the clocks of its host and devices."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from cannstream.capture.folder import Folder
from cannstream.capture.records import Ints

MAX_CONTROL_BYTES = 1 << 20
# A stamp this long after the capture began is damage. Taking it for the present would make every other record late.
_MAX_AGE_NS = 10 * 365 * 86400 * 10**9
_V6_PLATFORMS = (15, 16)
_FIRST_DRIVER_WITH_FLIPS = 467473
_PLATFORMS_WITHOUT_FLIPS = (0, 2, 11)
MAX_DEVICES = 64
_DEVICE_FOLDER = re.compile(r"device_(0|[1-9][0-9]{0,2})")


class CaptureError(Exception):
    """A capture cannot be read as it is now. The message names the file and the cause."""


@dataclass(frozen=True, slots=True)
class Clock:
    """Turns stamps into Unix time."""

    anchor_stamp: int
    anchor_ns: int
    tick_ns: float
    estimated: bool = False

    def wall_ns(self, stamps: Ints) -> Ints:
        ticks = stamps - self.anchor_stamp
        if self.tick_ns.is_integer() and self.tick_ns <= 1:
            return ticks + self.anchor_ns
        elapsed = ticks * self.tick_ns
        ticks[...] = np.rint(elapsed.clip(-(2.0**61), 2.0**61, out=elapsed), out=elapsed)
        ticks += self.anchor_ns
        return ticks

    def at(self, stamp: int) -> int:
        ticks = stamp - self.anchor_stamp
        return self.anchor_ns + (ticks if self.tick_ns == 1 else round(min(max(ticks * self.tick_ns, -(2**61)), 2**61)))

    def stamps_at(self, wall_ns: Ints) -> Ints:
        ticks: Ints = np.clip((wall_ns - self.anchor_ns) / self.tick_ns, -(2.0**61), 2.0**61).astype(np.int64)
        return ticks + self.anchor_stamp

    def stamp_at(self, wall_ns: int) -> int:
        return min(max(self.anchor_stamp + int((wall_ns - self.anchor_ns) / self.tick_ns), 0), 2**63 - 1)


@dataclass(frozen=True, slots=True)
class CaptureInfo:
    """Holds what a capture's control files say of it. What they leave out or garble is None."""

    hostname: str | None
    pid: int | None
    process: str | None
    rank: int | None
    platform: int | None
    driver: int | None
    # The profiling level, if `sample.json` gives it.
    level: int | None
    anchor_stamp: int
    anchor_monotonic_ns: int
    tick_ns: float

    @property
    def v6(self) -> bool:
        return self.platform in _V6_PLATFORMS

    @property
    def counts_flips(self) -> bool:
        """Whether a task's batch is counted from flip records, and not written in its own."""
        new_driver = (self.driver or 0) >= _FIRST_DRIVER_WITH_FLIPS
        return new_driver and not self.v6 and self.platform not in _PLATFORMS_WITHOUT_FLIPS

    @property
    def max_stamp(self) -> int:
        return max_stamp(self.anchor_stamp, self.tick_ns)

    def fingerprint(self, *more: object) -> str:
        """Sixteen hex digits that tell this capture from any other. Stored ids depend on this recipe."""
        facts = (self.hostname, self.pid, self.anchor_monotonic_ns, *more)
        text = "\0".join(map(str, facts)).encode(errors="backslashreplace")
        return hashlib.blake2b(text, digest_size=8).hexdigest()


def read_info(host: Folder) -> CaptureInfo:
    if not (info := _object(data := _read(host, "info.json"))):
        cause = "missing or not a plain file" if data is None else "not a JSON object of at most 1 MiB"
        raise CaptureError(f"host/info.json is {cause}")
    anchors = read_anchors(host, "host_start.log", "host")
    monotonic_ns, megahertz = anchors[b"clock_monotonic_raw"], _megahertz(info)
    anchor_stamp = anchors[b"cntvct"] - anchors.get(b"cntvct_diff", 0) if megahertz else monotonic_ns
    if not (0 <= anchor_stamp < 2**63 and monotonic_ns < 2**61):
        raise CaptureError("host/host_start.log has a clock anchor out of range")
    sample = read_object(host, "sample.json")
    level = re.fullmatch(r"l(?:evel)?(\d)", _scalar(sample.get("profLevel") or sample.get("prof_level")).lower())
    return CaptureInfo(
        hostname=_text(info.get("hostname")),
        pid=number_in(info.get("pid")),
        process=_text(info.get("pid_name")),
        rank=number_in(info.get("rank_id")),
        platform=number_in(info.get("platform_version")),
        driver=number_in(info.get("drvVersion")),
        level=int(level[1]) if level else None,
        anchor_stamp=anchor_stamp,
        anchor_monotonic_ns=monotonic_ns,
        tick_ns=1000 / megahertz if megahertz else 1.0,
    )


def read_clock(host: Folder, info: CaptureInfo) -> Clock:
    """From `start_info`. Without it, estimated from `end_info`, or else from when the anchor was written."""
    for name, key in (("start_info", "collectionTimeBegin"), ("end_info", "collectionTimeEnd")):
        if (offset := wall_offset(host, name, key)) is not None:
            anchor_ns = info.anchor_monotonic_ns + offset
            return Clock(info.anchor_stamp, anchor_ns, info.tick_ns, estimated=name != "start_info")
    log = host.version("host_start.log")
    return Clock(info.anchor_stamp, min(max(log.modified_ns, 0), 2**62) if log else 0, info.tick_ns, estimated=True)


def read_end_ns(host: Folder) -> int | None:
    """When the job stopped profiling, if it did so cleanly."""
    wall_us = number_in(read_object(host, "end_info").get("collectionTimeEnd"))
    return wall_us * 1000 if wall_us is not None and wall_us * 1000 < 2**63 else None


def read_anchors(folder: Folder, name: str, where: str) -> dict[bytes, int]:
    log = _read(folder, name)
    # Only whole lines count: the file may be half written.
    anchors = {key: int(value) for key, value in re.findall(rb"(\w+): *(\d{1,19})[ \r]*\n", log or b"")}
    if b"clock_monotonic_raw" not in anchors or b"cntvct" not in anchors:
        cause = "is missing or not a plain file" if log is None else "has no clock anchor"
        raise CaptureError(f"{where}/{name} {cause}")
    return anchors


def wall_offset(folder: Folder, name: str, key: str) -> int | None:
    """Unix time less monotonic time, by a start or end marker."""
    marker = read_object(folder, name)
    wall_us, monotonic_ns = number_in(marker.get(key)), number_in(marker.get("clockMonotonicRaw"))
    if wall_us is None or monotonic_ns is None or wall_us * 1000 >= 2**62 or monotonic_ns >= 2**61:
        return None
    return wall_us * 1000 - monotonic_ns


def read_object(folder: Folder, name: str) -> dict[str, Any]:
    """Empty if the file is missing or is not a JSON object."""
    return _object(_read(folder, name))


def max_stamp(anchor_stamp: int, tick_ns: float) -> int:
    return min(anchor_stamp + int(_MAX_AGE_NS / tick_ns), 2**63 - 2)


def _megahertz(info: dict[str, Any]) -> float | None:
    try:
        written = _scalar(info["CPU"][-1]["Frequency"]).strip()
        megahertz = float(written) if written else None
    except (LookupError, TypeError, ValueError):
        raise CaptureError("host/info.json has no readable CPU Frequency") from None
    if megahertz and not 0.1 <= megahertz <= 100_000:
        raise CaptureError(f"host/info.json has a CPU Frequency of {megahertz} MHz")
    return megahertz


def _read(host: Folder, name: str) -> bytes | None:
    try:
        return host.read(name, MAX_CONTROL_BYTES)
    except FileNotFoundError:
        return None


def _object(data: bytes | None) -> dict[str, Any]:
    try:
        value = orjson.loads((data or b"").decode("utf-8-sig", errors="replace"))
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


def number_in(value: object) -> int | None:
    """Numbers are often written as strings, and as "NA" or -1 for none."""
    digits = re.fullmatch(r"\s*([0-9]{1,18})\s*", _scalar(value))
    return int(digits[1]) if digits else None


def _scalar(value: object) -> str:
    """A JSON value as text. Lists and objects are not spelled out, since they can nest deeper than Python recurses."""
    return type(value).__name__ if isinstance(value, list | dict) else str(value)


def _text(value: object) -> str | None:
    return value[:256] if isinstance(value, str) and value else None


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """Holds what a device's control files say of its clock and its cores."""

    anchor_stamp: int
    anchor_monotonic_ns: int
    tick_ns: float
    ai_cores: int | None
    vector_cores: int | None
    core_mhz: int | None


def device_numbers(capture: Folder) -> list[int]:
    matches = map(_DEVICE_FOLDER.fullmatch, capture.subfolders())
    return sorted(int(found[1]) for found in matches if found)[:MAX_DEVICES]


def read_device_info(folder: Folder, number: int, host: CaptureInfo) -> DeviceInfo:
    try:
        device = read_object(folder, f"info.json.{number}")["DeviceInfo"][0]
        megahertz = float(device["hwts_frequency"])
    except (LookupError, TypeError, ValueError):
        megahertz = 0
    if not 0.1 <= megahertz <= 100_000:
        raise CaptureError(f"device_{number}/info.json.{number} is missing or has no readable hwts_frequency")
    on_host = read_anchors(folder, f"host_start.log.{number}", f"device_{number}")
    anchor_stamp = read_anchors(folder, f"dev_start.log.{number}", f"device_{number}")[b"cntvct"]
    monotonic_ns = on_host[b"clock_monotonic_raw"] + round(on_host.get(b"cntvct_diff", 0) * host.tick_ns)
    if anchor_stamp >= 2**63 or monotonic_ns >= 2**61:
        raise CaptureError(f"device_{number} has a clock anchor out of range")
    cores = (number_in(device.get(name)) for name in ("ai_core_num", "aiv_num", "aic_frequency"))
    return DeviceInfo(anchor_stamp, monotonic_ns, 1000 / megahertz, *cores)


def read_device_clock(folder: Folder, number: int, device: DeviceInfo, host: CaptureInfo, host_clock: Clock) -> Clock:
    """From the device's own `start_info`. Until that is there, the host's will do to a microsecond or so."""
    offset = wall_offset(folder, f"start_info.{number}", "collectionTimeBegin")
    host_offset = host_clock.anchor_ns - host.anchor_monotonic_ns
    anchor_ns = device.anchor_monotonic_ns + (host_offset if offset is None else offset)
    return Clock(device.anchor_stamp, anchor_ns, device.tick_ns, estimated=offset is None)
