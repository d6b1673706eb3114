"""What a user can set about the pipeline."""

import socket
from dataclasses import dataclass, field
from pathlib import Path

from cannstream.capture.path_pattern import PathPattern
from cannstream.events.labels import WELL_KNOWN
from cannstream.events.table import DEFAULT_TYPES


class PipelineError(Exception):
    """The command cannot go on. The message is one line for the user."""


@dataclass(frozen=True, slots=True)
class EventOptions:
    encoding: str = "json"
    types: tuple[str, ...] = DEFAULT_TYPES
    node: str = field(default_factory=socket.gethostname)
    labels: dict[str, str] = field(default_factory=dict)
    path_patterns: tuple[PathPattern, ...] = ()
    # The labels that a job's own file may set.
    labels_file_keys: tuple[str, ...] = WELL_KNOWN
    kafka_cluster_topic: str | None = None
    # These cut the tasks, runs and host calls that are sent. An empty one cuts nothing.
    only_kinds: tuple[str, ...] = ()
    only_ranks: tuple[int, ...] = ()
    only_devices: tuple[int, ...] = ()
    only_operators: tuple[str, ...] = ()
    sample_steps: int = 1


@dataclass(frozen=True, slots=True)
class DaemonOptions:
    watch: tuple[Path, ...]
    state_dir: Path
    # How long a task waits for the spans and details that follow it.
    settle_ms: int = 25
    # A look costs milliseconds however little it finds, so they are as far apart as a quarter second of delay allows.
    poll_ms: int = 130
    # How long a capture with no end marker may be silent before it counts as ended.
    silence_seconds: float = 600.0
    # How long a finished capture's metrics stay, so that Prometheus sees their last values.
    metrics_expiry_seconds: float = 300.0
    # How long a stop waits for the sink.
    drain_seconds: float = 10.0
