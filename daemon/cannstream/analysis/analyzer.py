"""What the pipeline asks of anything that draws conclusions from one capture's events.

An analyzer sees each event once, as it was first sent, and never its revisions. Its state is saved with the capture's
checkpoint, in step with what it has seen, so after a crash it sees the same events again from the same state.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cannstream.events.table import Fields, Table


class AnalyzerOutput(NamedTuple):
    """One event. AnalyzerOutput again with the same suffix, it is a new revision."""

    type: str
    # What follows the capture's id in the event's id.
    suffix: str
    # All but the common fields, `time_ns` included.
    fields: Fields
    is_revision: bool = False


@dataclass(frozen=True, slots=True)
class CaptureFacts:
    capture_id: str
    rank: int | None
    level: int | None
    # The AI cores and vector cores of each device, filled in as its folder is read.
    cores: dict[int, tuple[int | None, int | None]] = field(default_factory=dict)


class Status(NamedTuple):
    # Whether all that is on disk has been sent.
    caught_up: bool
    # The capture's own time up to which its host events have been sent.
    published_ns: int
    # Since anything was last written to it.
    quiet_seconds: float


class Analyzer:
    # The tables that it needs: event types, and `acl_calls` for `api` events of the acl level.
    needs: tuple[str, ...] = ()
    # The event types that it says. It is not run if nothing wants them.
    says: tuple[str, ...] = ()

    def __init__(self, subject: CaptureFacts, saved: bytes | None) -> None:
        self.subject = subject

    def host_events(self, tables: Mapping[str, Table]) -> Iterable[AnalyzerOutput]:
        """The next window of time, by type. Rows are in order of time; `api` rows, of their ends."""
        return ()

    def late_events(self, tables: Mapping[str, Table]) -> Iterable[AnalyzerOutput]:
        """Events that turned up for a time that `host_events` has passed."""
        return ()

    def device_runs(self, table: Table) -> Iterable[AnalyzerOutput]:
        """One device's next runs, in order of their ends. Their tasks have been through `host_events`."""
        return ()

    def tick(self, status: Status) -> Iterable[AnalyzerOutput]:
        """About once a second, while the daemon has the capture open. Never in `replay`."""
        return ()

    def finish(self, *, clean: bool) -> Iterable[AnalyzerOutput]:
        """The capture has ended. It may yet wake, and then end again."""
        return ()

    def state(self) -> bytes:
        """Small and bounded. Later releases must read it."""
        return b""
