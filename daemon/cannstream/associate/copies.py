"""Shares a `memcpy_info` record's bytes among the tasks with its thread and stamp."""

import numpy as np

from cannstream.associate import digest
from cannstream.capture.enums import MEMCPY_DIRECTION
from cannstream.capture.records import Flags, Ints, Records
from cannstream.events.table import Choice, SharedValue

NOTHING = SharedValue(None)


def copy_column(tracks: Records, is_copy: Flags, task_order: Ints, infos: Records) -> Choice[SharedValue]:
    """For each track record, what it copies. Index 0 is `NOTHING`."""
    index = np.zeros(len(tracks), np.int64)
    copies = np.flatnonzero(is_copy)
    if not len(copies) or not len(infos):
        return Choice([NOTHING], index)
    threads, stamps = tracks["thread"][copies], tracks["stamp"][copies]
    copies = copies[np.lexsort((task_order[copies], threads, stamps))]
    calls = digest.combine(tracks["thread"][copies], tracks["stamp"][copies])
    positions = np.arange(len(calls))
    turns = positions - np.maximum.accumulate(np.where(np.append(True, calls[1:] != calls[:-1]), positions, 0))

    info_calls = digest.combine(infos["thread"], infos["stamp"])
    order = np.argsort(info_calls, kind="stable")
    rows = order[np.searchsorted(info_calls[order], calls, "right") - 1]
    matched = info_calls[rows] == calls
    copies, rows, turns = copies[matched], rows[matched], turns[matched]

    _, examples, which = digest.distinct(
        digest.combine(digest.of_bytes(infos.rows, 24, 40)[rows], infos["direction"][rows], turns)
    )
    pieces = [NOTHING]
    chosen = infos.take(rows[examples])
    facts = (chosen["bytes"].tolist(), chosen["most_per_task"].tolist(), chosen["direction"].tolist())
    for total, most, direction, turn in zip(*facts, turns[examples].tolist(), strict=True):
        remaining = total - turn * most
        # As msprof has it, a task with nothing left to copy, or no known direction, is not a copy.
        is_real = 0 < remaining < 2**63 and direction in MEMCPY_DIRECTION
        pieces.append(
            SharedValue({"bytes": min(remaining, most), "direction": MEMCPY_DIRECTION[direction]})
            if is_real
            else NOTHING
        )
    index[copies] = np.where(np.array([piece is not NOTHING for piece in pieces])[which + 1], which + 1, 0)
    return Choice(pieces, index)
