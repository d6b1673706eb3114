"""`ffts_profile.data`: what the AI Cores counted for each kernel. `lpmFreqConv.data`: when their clock rate changed.

A kernel has one record for the kind of core that it was launched on. A MIX kernel also has one for each block on the
other kind. A row names its run as the device log does: by `thread` and `request`. Its `stamp` is when counting ended.
"""

import numpy as np

from cannstream.capture.device_log import MAGIC, cut_records
from cannstream.capture.metric_sets import EVENTS_AT_ONCE
from cannstream.capture.records import NO_ID, Flags, Ints, Kind, Records

# In a row's `level`. A record that is of no use has 0.
ON_CUBE, ON_VECTOR, MIX_ON_CUBE, MIX_ON_VECTOR, VECTOR_BLOCK, CUBE_BLOCK = range(1, 7)

_RAW = np.dtype(
    {"names": ["head", "magic", "ids", "inner_magic", "subtask", "context", "core", "cycles", "counts", "begin", "end"],
     "formats": ["<u2", "<u2", "<u4", "<u2", "<u2", "<u2", "<u2", "<i8", ("<i8", EVENTS_AT_ONCE), "<i8", "<i8"],
     "offsets": [0, 2, 4, 10, 16, 18, 20, 32, 48, 112, 120], "itemsize": 128}
)  # fmt: skip
# `counts` begins with the cycles.
_ROW = np.dtype(
    [
        *[("level", "u1"), ("overflowed", "?"), ("type", "<u2"), ("thread", "<u4"), ("request", "<i8")],
        *[("stamp", "<i8"), ("counts", "<i8", 1 + EVENTS_AT_ONCE)],
    ]
)
_KERNEL_FUNCTION, _BLOCK_FUNCTION = 0x28, 0x29
_CUBE_TASK, _WITH_CONTEXTS = 0, 4
_CUBE_SUBTASK, _MIX_CUBE_SUBTASK, _MIX_VECTOR_SUBTASK = 0, 6, 7

_CHANGES = 55
_RAW_RATES = np.dtype(
    [("count", "<u4"), ("unused", "<u4"), ("changes", [("stamp", "<i8"), ("mhz", "<u4"), ("unused", "<u4")], _CHANGES)]
)
# `stamp` is the earliest of `stamps`, of which the unused are 0.
_RATES_ROW = np.dtype([("level", "u1"), ("stamp", "<i8"), ("stamps", "<i8", _CHANGES), ("mhz", "<i8", _CHANGES)])
_MAX_MHZ = 10_000

COUNTERS = Kind("ffts_profile", _ROW, _RAW.itemsize)
CLOCK_RATES = Kind("lpmFreqConv", _RATES_ROW, _RAW_RATES.itemsize)


def decode_counters(data: bytes, place: int, max_stamp: int) -> tuple[Records, Ints]:
    """The sound records, and where each ends."""
    raw, starts = cut_records(data, _RAW)
    function, task, subtask = raw["head"] & 0x3F, raw["core"] >> 13, raw["subtask"] & 0xFF
    has_context, on_vector = task == _WITH_CONTEXTS, raw["core"] & 1 == 1
    mix_cube, mix_vector = (has_context & (subtask == each) for each in (_MIX_CUBE_SUBTASK, _MIX_VECTOR_SUBTASK))
    on_cube = (task == _CUBE_TASK) | has_context & (subtask == _CUBE_SUBTASK)
    kernel = np.select([mix_cube, mix_vector, on_cube], [MIX_ON_CUBE, MIX_ON_VECTOR, ON_CUBE], ON_VECTOR)
    block = np.select([mix_cube & on_vector, mix_vector & ~on_vector], [VECTOR_BLOCK, CUBE_BLOCK])
    rows = np.zeros(len(raw), _ROW)
    rows["level"] = np.select([function == _KERNEL_FUNCTION, function == _BLOCK_FUNCTION], [kernel, block])
    rows["overflowed"], rows["thread"], rows["stamp"] = raw["subtask"] >> 10 & 1, raw["ids"], raw["end"]
    rows["request"] = np.where(has_context, raw["context"], np.uint32(NO_ID))
    rows["counts"][:, 0], rows["counts"][:, 1:] = raw["cycles"], raw["counts"]
    # A record that was cut after its ids would end in the next one's start, which passes for a stamp.
    is_whole = raw["inner_magic"] != MAGIC
    sound: Flags = is_whole & (raw["end"] > 0) & (raw["begin"] <= raw["end"]) & (raw["end"] <= max_stamp)
    sound |= rows["level"] == 0
    return Records(rows, starts + place).where(sound), starts[sound] + _RAW.itemsize


def decode_clock_rates(data: bytes, place: int, max_stamp: int) -> tuple[Records, Ints]:
    """As `decode_counters`. A record lists changes, and has no magic number to be found by after damage."""
    raw = np.frombuffer(data, _RAW_RATES, len(data) // _RAW_RATES.itemsize)
    stamps, mhz = raw["changes"]["stamp"], raw["changes"]["mhz"]
    used = np.arange(_CHANGES) < raw["count"][:, None]
    sound = (raw["count"] <= _CHANGES) & (~used | (stamps >= 0) & (stamps <= max_stamp) & (mhz <= _MAX_MHZ)).all(axis=1)
    rows = np.zeros(len(raw), _RATES_ROW)
    used &= stamps > 0
    rows["level"], rows["stamps"], rows["mhz"] = used.any(axis=1), stamps * used, mhz * used
    rows["stamp"] = stamps.min(axis=1, where=used, initial=max_stamp) * rows["level"]
    starts = np.arange(len(raw)) * _RAW_RATES.itemsize
    return Records(rows, starts + place).where(sound), starts[sound] + _RAW_RATES.itemsize
