"""`stars_soc.data`: when each task began and ended on the device.

Its records are turned into span records, so that they are followed and indexed as spans are. A run's `thread` holds the
two words that name its stream and task, `type` its queue entry type, and `request` its context.
"""

import numpy as np

from cannstream.capture.decode import OpenEdges
from cannstream.capture.records import EDGE, NO_ID, SPAN, Flags, Ints, Kind, Records, Rows

DEVICE_LOG = Kind("stars_soc", SPAN, 64)
# The chips whose device logs have this layout.
READABLE_PLATFORMS = (5, 7)

MAGIC = 0x6BD3
_MAGIC = MAGIC.to_bytes(2, "little")
_RAW = np.dtype(
    {"names": ["head", "magic", "ids", "stamp", "context"], "formats": ["<u2", "<u2", "<u4", "<i8", "<u2"],
     "offsets": [0, 2, 4, 8, 18], "itemsize": 64}
)  # fmt: skip
# In a record's `level`, by its function. Other functions give 0.
_START, _END = 1, 2
_ROLES = np.zeros(64, np.uint16)
_ROLES[[0, 0x22]], _ROLES[[1, 0x23]] = _START, _END
_FIRST_CONTEXT_FUNCTION = 0x22


def decode_edges(data: bytes, place: int, max_stamp: int) -> tuple[Records, Ints]:
    """The sound records, and where each ends."""
    raw, starts = cut_records(data, _RAW)
    heads, stamps = raw["head"].copy(), raw["stamp"].copy()
    rows, function = np.zeros(len(raw), SPAN), heads & 0x3F
    rows["level"] = levels = _ROLES.take(function)
    rows["type"], rows["thread"] = heads >> 10, raw["ids"]
    rows["request"] = np.where(function >= _FIRST_CONTEXT_FUNCTION, raw["context"], np.uint32(NO_ID))
    rows["begin"], rows["end"] = stamps, EDGE
    records, sound = Records(rows, starts + place), (levels == 0) | ((stamps > 0) & (stamps <= max_stamp))
    return (records, starts + 64) if sound.all() else (records.where(sound), starts[sound] + 64)


def cut_records(data: bytes, layout: np.dtype[np.void]) -> tuple[Rows, Ints]:
    """A device's records, each of which has the magic number in its second word, and where each starts."""
    size = layout.itemsize
    raw = np.frombuffer(data, layout, len(data) // size)
    # What follows the last whole record tells whether that was a short write.
    if (raw["magic"] == MAGIC).all() and _MAGIC.startswith(data[raw.nbytes + 2 : raw.nbytes + 4]):
        return raw, np.arange(0, size * len(raw), size)
    starts = _walk(data, size)
    return np.frombuffer(b"".join(data[start : start + size] for start in starts), layout), np.array(starts, np.int64)


def _walk(data: bytes, size: int) -> list[int]:
    magic, starts, start = _MAGIC, [], 0
    while (start := data.find(magic, start + 2) - 2) >= 0 and start + size <= len(data):
        followed_well = magic.startswith(data[start + size + 2 : start + size + 4])
        # After a short write, the next record starts inside this one, and is itself followed well.
        inner = -1 if followed_well else data.find(magic, start + 3, start + size + 3) - 2
        if inner > start and magic.startswith(data[inner + size + 2 : inner + size + 4]):
            start = inner
        else:
            starts.append(start)
            start += size
    return starts


def pair_runs(records: Records, open_before: OpenEdges) -> tuple[Records, OpenEdges, OpenEdges]:
    """As `decode.pair`: each start with the end that next follows it for the same stream, task and context."""
    edges = records.where(records["level"] != 0)
    carried = np.array([(key[2], key[3], *edge) for key, edge in open_before.items()], np.int64).reshape(-1, 4)
    ids, contexts, stamps, places = (
        np.concatenate([carried[:, at], column])
        for at, column in enumerate((edges["thread"], edges["request"], edges.first, edges.places))
    )
    is_start = np.concatenate([np.ones(len(carried), bool), edges["level"] == _START])
    keys = ids << 17 | contexts & 0x1FFFF
    order = keys.argsort(kind="stable")
    ordered, starts = keys.take(order), is_start.take(order)
    continues: Flags = np.append(ordered[1:] == ordered[:-1], False)[: len(order)]
    (closes,) = (continues[:-1] & starts[:-1] & ~starts[1:]).nonzero()
    start_of = np.full(len(order), -1)
    start_of[order.take(closes + 1)] = order.take(closes)
    (ends,) = (start_of >= 0).nonzero()
    used, runs = start_of.take(ends), edges.take(ends - len(carried))
    runs.rows["begin"] = begins = stamps.take(used)
    runs.rows["end"] = np.maximum(stamps.take(ends), begins)

    def as_edges(rows: Ints) -> OpenEdges:
        columns = (column[rows].tolist() for column in (ids, contexts, stamps, places))
        return {(0, 0, words, context, 0): (stamp, at) for words, context, stamp, at in zip(*columns, strict=True)}

    return runs, as_edges(np.sort(order[~continues & starts])), as_edges(used[used < len(carried)])


def streams_and_tasks(runs: Records, *, expanded: bool) -> tuple[Ints, Ints]:
    """The device packs the two ids in one of several ways, which flag bits in the first word tell apart."""
    words = runs["thread"].astype(np.int64)
    first, second = words & 0xFFFF, words >> 16
    if expanded:
        plain = (runs["type"] == 3) | (runs["type"] == 4) | (first & 0x8000 == 0)
        return np.where(plain, first, second) & 0x7FFF, np.where(plain, second, second & 0x8000 | first & 0x7FFF)
    split, swapped = first & 0x1000 != 0, first & 0x3000 == 0x2000
    unsplit = np.where(swapped, first & 0xFFF | second & 0xF000, second)
    tasks = np.where(split, second & 0x1FFF | first & 0xE000, unsplit)
    return np.where(swapped, second, first) & 0x7FF, tasks
