"""Whether the daemon is alive and ready, worked out from any thread at the moment of asking."""

from typing import Protocol

from cannstream.metrics.progress import HealthState
from cannstream.time_source import SYSTEM_TIME, TimeSource

STALL_SECONDS = 60


class SinkFigures(Protocol):
    """What metrics and health checks read of a sink's running figures."""

    events: int
    bytes: int
    pending_bytes: int
    failures: int
    oversize_events: int
    problem: str | None


class Health:
    """Says why the daemon is not alive, or not ready. No reasons means that it is."""

    def __init__(self, health_state: HealthState, sink_stats: SinkFigures, time: TimeSource = SYSTEM_TIME) -> None:
        self._health_state, self._sink_stats, self._time = health_state, sink_stats, time
        self._started = time.monotonic()

    def turn_age(self) -> float:
        """Seconds since the last turn, or since the start for a daemon that has yet to turn."""
        last_turn = self._health_state.last_turn
        return self._time.monotonic() - (self._started if last_turn is None else last_turn)

    def has_started(self) -> bool:
        """Whether every main loop has turned. The age of one that has not is the whole time since the start."""
        since_start = self._time.monotonic() - self._started
        return self.turn_age() < since_start

    def why_not_alive(self) -> list[str]:
        age = self.turn_age()
        return [f"stalled: the main loop has not turned for {age:.0f} s"] if age >= STALL_SECONDS else []

    def why_not_ready(self) -> list[str]:
        reasons = [*self.why_not_alive(), *self._health_state.problems.copy().values()]
        if (problem := self._sink_stats.problem) is not None:
            reasons.append(problem)
        return reasons
