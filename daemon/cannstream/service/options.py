"""What a user can set about the daemon."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class DaemonOptions:
    """Holds the settings of `run` that are not about events or the sink."""

    watch: tuple[Path, ...]
    state_dir: Path
    # How long a task waits for the spans and details that follow it.
    settle_ms: int = 25
    # A poll costs milliseconds however little it finds, so polls are as far apart as a quarter second of delay allows.
    poll_ms: int = 130
    # How long a capture with no end marker may be silent before it counts as ended.
    silence_seconds: float = 600.0
    # How long a finished capture's metrics stay, so that Prometheus sees their last values.
    metrics_expiry_seconds: float = 300.0
    # How long a stop waits for the sink.
    drain_seconds: float = 10.0
