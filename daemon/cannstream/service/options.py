"""What a user can set about the daemon."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Intervals(NamedTuple):
    """Says how long a busy capture's tasks wait, and how far apart its polls and its checkpoints are."""

    settle_ms: int
    poll_ms: int
    checkpoint_ms: int

    @property
    def settles_long(self) -> bool:
        """Whether tasks wait so long that their runs need not wait again for the analyzers."""
        return self.settle_ms >= _UNHURRIED.settle_ms and self.poll_ms >= _UNHURRIED.poll_ms


# A poll costs milliseconds however little it finds, so polls are as far apart as a quarter second of delay allows.
QUICK = Intervals(settle_ms=25, poll_ms=130, checkpoint_ms=1000)
# A late record has a whole poll's tasks worked out again, and a crash repeats few events.
_UNHURRIED = Intervals(settle_ms=250, poll_ms=1000, checkpoint_ms=5000)
# These are made once a second at most, so quicker polls would bring them little sooner.
_UNHURRIED_TYPES = frozenset({"capture", "step", "summary", "finding", "heartbeat", "hccl_run", "chosen_step"})


@dataclass(frozen=True, slots=True)
class DaemonOptions:
    """Holds the settings of `run` that are not about events or the sink."""

    watch: tuple[Path, ...]
    state_dir: Path
    # How long a task waits for the spans and details that follow it, and how long passes between polls of a busy
    # capture. With None, each depends on what is sent.
    settle_ms: int | None = None
    poll_ms: int | None = None
    # How long a capture with no end marker may be silent before it counts as ended.
    silence_seconds: float = 600.0
    # How long a finished capture's metrics stay, so that Prometheus sees their last values.
    metrics_expiry_seconds: float = 300.0
    # How long a stop waits for the sink.
    drain_seconds: float = 10.0
    # How much of each capture stays on disk, and for how long a finished one does. With 0, all and for ever.
    keep_mb: int = 0
    remove_finished_hours: float = 0.0
    # The most that each worker holds open of the slices that the collector has deleted.
    hold_mb: int = 2000

    def intervals(self, sent_types: Iterable[str]) -> Intervals:
        usual = _UNHURRIED if _UNHURRIED_TYPES.issuperset(sent_types) else QUICK
        settle_ms = usual.settle_ms if self.settle_ms is None else self.settle_ms
        return Intervals(settle_ms, self.poll_ms or usual.poll_ms, usual.checkpoint_ms)
