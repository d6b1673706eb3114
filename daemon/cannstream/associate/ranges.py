"""Spells out many ranges of numbers at once."""

import numpy as np

from cannstream.capture.records import Ints


def spread_ranges(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """For each number in each range: which range it is in, and the number."""
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + (starts - (np.cumsum(lengths) - lengths))[owners]
