"""The figures that the daemon keeps about its own work, for metrics and summaries to read."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import compress
from typing import Self


@dataclass
class Counters:
    """Each stage counts in its own, and its owner takes the counts over. Every key comes from a fixed, small set."""

    # By record tag, such as `task_track`.
    records: Counter[str] = field(default_factory=Counter)
    orphans: Counter[str] = field(default_factory=Counter)
    bytes_read: int = 0
    # Files with a tag that is not known.
    unknown_files: int = 0
    # By event type. `events` counts an id when it is first sent; the others count what is said about it later.
    events: Counter[str] = field(default_factory=Counter)
    revisions: Counter[str] = field(default_factory=Counter)
    retractions: Counter[str] = field(default_factory=Counter)
    # Times that data was lost, and the bytes where they are known, by reason: `deleted`, `damaged` or `limit`.
    losses: Counter[str] = field(default_factory=Counter)
    lost_bytes: Counter[str] = field(default_factory=Counter)
    # Times that a capture or folder could not be read, and that a checkpoint could not be loaded or saved.
    capture_errors: int = 0
    checkpoint_errors: int = 0

    def take(self, *others: "Counters") -> Self:
        """Add the others' counts, and leave them at zero."""
        for other in map(vars, others):
            for name in compress(other, other.values()):
                # A new value, since a scrape may be reading the old one.
                setattr(self, name, getattr(self, name) + other[name])
                other[name] = type(other[name])()
        return self


@dataclass(slots=True)
class Backlog:
    """How far one capture's events are behind its files."""

    # Since the oldest record that is not yet published was written.
    lag_seconds: float = 0.0
    bytes: int = 0


@dataclass(slots=True)
class HealthState:
    """What the health checks go by."""

    # `time.monotonic()` at the daemon's last turn. It turns at least once a second, also while it waits for the sink.
    last_turn: float | None = None
    # Why the daemon is not ready, by subject, such as a watched folder that is gone. The sink reports its own.
    problems: dict[str, str] = field(default_factory=lambda: {"start": "starting"})
