"""What a check has to say."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

EXAMPLES = 4


class Grade(StrEnum):
    """How well a check went. Only `FAIL` makes the node not ready."""

    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"
    # Could not be tried, because of a failure that was already told.
    SKIP = "skip"


@dataclass(frozen=True, slots=True)
class Result:
    """One line of the report, with what to do about it and examples of what it concerns."""

    grade: Grade
    subject: str
    text: str
    fix: str = ""
    details: Sequence[str] = ()


def some(lines: Sequence[str]) -> list[str]:
    """Few enough to read, however many there are."""
    rest = len(lines) - EXAMPLES
    return list(lines) if rest <= 1 else [*lines[:EXAMPLES], f"and {rest:,} more"]
