"""The counter cells of `op_summary.csv`. They are most of a row, so they wait on disk until the rows are in order."""

import os
from array import array
from itertools import groupby
from typing import IO, Any

import numpy as np
import orjson
from numpy.typing import NDArray

from cannstream.events.table import Ints
from cannstream.report.tables.rows import Batch

NA = "N/A"


class CounterCells:
    """Keeps the text of each run's counters in a file, and gives it back by number."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.headings: list[str] = []
        self._spool, self._offsets = spool, array("q", [0])

    def add(self, runs: Batch) -> Ints:
        """Each run's number, or -1 if it has no counters. Devices of one capture count the same, or msprof fails."""
        (rows, columns), numbers = runs.counters, np.full(len(runs.events), -1)
        self.headings = self.headings or list(columns)
        if columns and list(columns) == self.headings:
            alike = (np.column_stack(list(some)) for _, some in groupby(columns.values(), lambda column: column.dtype))
            texts = list(map(b",".join, zip(*map(_printed, alike), strict=True)))
            numbers[rows] = np.arange(len(rows)) + len(self._offsets) - 1
            self._offsets.extend((np.cumsum(list(map(len, texts))) + self._offsets[-1]).tolist())
            self._spool.write(b"".join(texts))
        return numbers

    def cells(self, numbers: NDArray[Any]) -> list[str]:
        """What follows Context ID in each of these rows."""
        self._spool.flush()
        absent, file, offsets = f",{NA}" * len(self.headings), self._spool.fileno(), self._offsets
        return [
            absent if at < 0 else "," + os.pread(file, offsets[at + 1] - offsets[at], offsets[at]).decode()
            for at in numbers.tolist()
        ]


def _printed(figures: NDArray[Any]) -> list[bytes]:
    """Each row's figures with commas between them. orjson prints numbers ten times as fast as Python does."""
    return orjson.dumps(figures, option=orjson.OPT_SERIALIZE_NUMPY)[2:-2].replace(b"null", NA.encode()).split(b"],[")
