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
        return max(self._turn_ages().values())

    def has_started(self) -> bool:
        return None not in self._last_turns().values()

    def why_not_alive(self) -> list[str]:
        ages = self._turn_ages().items()
        return [f"stalled: {loop} has not turned for {age:.0f} s" for loop, age in ages if age >= STALL_SECONDS]

    def why_not_ready(self) -> list[str]:
        reasons = [*self.why_not_alive(), *self._health_state.problems.copy().values()]
        if (problem := self._sink_stats.problem) is not None:
            reasons.append(problem)
        return reasons

    def _last_turns(self) -> dict[str, float | None]:
        return {"the main loop": self._health_state.last_turn}

    def _turn_ages(self) -> dict[str, float]:
        """Seconds since each loop's last turn, or since the start for one that has yet to turn."""
        now = self._time.monotonic()
        return {loop: now - (self._started if last is None else last) for loop, last in self._last_turns().items()}
