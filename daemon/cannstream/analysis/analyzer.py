"""What the engine asks of anything that draws conclusions from one capture's events.

An analyzer sees each event once, in order, and never a revision. When a late record changes what it has seen, it is
built again from an earlier state. What it emits must not depend on how its input was cut into tables.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec import msgpack

from cannstream.events.table import Fields, Ints, Table

# Rules are judged at the ends of fixed periods of the capture's own time, so that no cut between tables matters.
PERIOD_NS = 2_000_000_000
# A saved state may come from a pruned capture's marker, which a job can write.
_MAX_STATE_BYTES = 64 << 20


class AnalyzerOutput(NamedTuple):
    """One event. Emitted again with the same suffix, it is a new revision."""

    type: str
    # What follows the capture's id in the event's id.
    suffix: str
    # All but the common fields, `time_ns` included.
    fields: Fields
    is_revision: bool = False


def retraction(event_type: str, suffix: str, time_ns: int) -> AnalyzerOutput:
    return AnalyzerOutput(event_type, suffix, {"time_ns": time_ns, "retracted": True}, is_revision=True)


@dataclass(frozen=True, slots=True)
class CaptureFacts:
    """What analyzers know besides events. If it changes, they start again."""

    anchor_ns: int = 0
    # The device whose runs they are given, if any.
    device: int | None = None
    # The AI cores and vector cores of each device.
    cores: Mapping[int, tuple[int | None, int | None]] = field(default_factory=dict)
    # Whether release 0.1.0, whose step ids were ordinals, has sent steps of this capture. They are sent again under new
    # ids and the old ones retracted, unless the capture had finished or its first slices are gone.
    had_ordinal_ids: bool = False
    rank: int | None = None
    pid: int | None = None


class Analyzer:
    """Turns a capture's events into other events. One that is given runs has an instance for each device."""

    # The columns and measures that it reads, by event type. `api` holds at least the calls of the acl level.
    needs: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # It is not run if nothing wants this event type.
    emits = ""
    # Analyzers of one feed advance together: `host`, or for each device `device` or `summary`.
    feed = "host"
    # All that it remembers. It must stay small, and later releases must read it.
    _state: Any
    _state_type: ClassVar[type]
    _zlib_strategy = zlib.Z_DEFAULT_STRATEGY

    def __init__(self, facts: CaptureFacts, saved: bytes | None) -> None:
        self.facts = facts
        saved = saved and zlib.decompressobj().decompress(saved, _MAX_STATE_BYTES)
        self._state = msgpack.decode(saved, type=self._state_type) if saved else self._state_type()

    def host_events(self, tables: Mapping[str, Table]) -> Iterable[AnalyzerOutput]:
        """The next range of time, by type. Rows are in order of time; `api` rows, of their ends."""
        return ()

    def device_runs(self, table: Table) -> Iterable[AnalyzerOutput]:
        """The next runs, in order of their ends. `host_events` has passed their time, by any distance."""
        return ()

    def ready_for(self, runs: Table) -> int:
        """How many of these runs it can take, by the host events so far. The others are offered again later."""
        return len(runs)

    def host_ended(self) -> Iterable[AnalyzerOutput]:
        """No more host events will come, so it must be ready for all runs."""
        return ()

    def is_full(self) -> bool:
        """Whether host events that are ahead of the runs should wait in the files, and not in its state."""
        return False

    def choosable_from(self, now_ns: int) -> int | None:
        """The earliest begin of a step whose tasks it may yet ask to have sent."""
        return None

    def skip(self) -> Iterable[AnalyzerOutput]:
        """Some host events were deleted before it could be given them."""
        return ()

    def finish(self, *, clean: bool) -> Iterable[AnalyzerOutput]:
        """The capture has ended. If it wakes, the analyzer goes on from its state before this call."""
        return ()

    def revisable(self) -> Iterable[AnalyzerOutput]:
        """The latest revision of each event that it has emitted, and might have revised or retracted since."""
        return ()

    def retractions(self) -> list[AnalyzerOutput]:
        """Of what release 0.1.0 had sent when it saved this state."""
        return [retraction(each.type, each.suffix, each.fields["time_ns"]) for each in self.revisable()]

    def state(self) -> bytes:
        compressor = zlib.compressobj(1, strategy=self._zlib_strategy)
        return compressor.compress(msgpack.encode(self._state)) + compressor.flush()


def by_period(times: Ints) -> Iterator[tuple[int, slice]]:
    """The rows of each period. `times` are in order."""
    if times[0] // PERIOD_NS == times[-1] // PERIOD_NS:
        yield int(times[0]) // PERIOD_NS, slice(None)
        return
    periods = np.maximum.accumulate(times // PERIOD_NS)
    cuts = [0, *(np.flatnonzero(np.diff(periods)) + 1).tolist(), len(times)]
    for first, end in pairwise(cuts):
        yield int(periods[first]), slice(first, end)
