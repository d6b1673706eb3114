"""Fixed periods of the capture's own time. Rules are judged at their ends, so where a window is cut changes none."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from cannstream.events.table import Ints

PERIOD_NS = 2_000_000_000


def by_period(times: Ints) -> Iterator[tuple[int, slice]]:
    """The rows of each period. `times` are in order."""
    if times[0] // PERIOD_NS == times[-1] // PERIOD_NS:
        yield int(times[0]) // PERIOD_NS, slice(None)
        return
    periods = np.maximum.accumulate(times // PERIOD_NS)
    cuts = [0, *(np.flatnonzero(np.diff(periods)) + 1).tolist(), len(times)]
    for first, end in pairwise(cuts):
        yield int(periods[first]), slice(first, end)
