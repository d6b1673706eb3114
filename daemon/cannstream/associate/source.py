"""What the rules need from a capture."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from cannstream.capture.records import Records

LAST_STAMP = 2**63 - 1


class Source(Protocol):
    def fetch(self, tag: str, first_stamp: int, last_stamp: int) -> Iterator[Records]:
        """The records with this tag that overlap a range of stamps, in the order of their places."""


@dataclass(frozen=True, slots=True)
class Traits:
    """How the chip and the profiling level change the rules."""

    v6: bool = False
    counts_flips: bool = False
    level_zero: bool = False
    tick_ns: float = 1.0
