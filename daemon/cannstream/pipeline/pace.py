"""Decides how far a live capture is published. A wrong guess costs a revision, never a wrong result."""

from collections import deque

# How long to wait for what is known to be missing: a name, which trails by up to a second, or the end of a span.
PATIENCE_SECONDS = 1.5
_MAX_HISTORY = 4096


class Pace:
    def __init__(self, settle_seconds: float) -> None:
        self._settle = settle_seconds
        self._patience = max(PATIENCE_SECONDS, settle_seconds)
        # When each new newest stamp was first seen, for those not yet published.
        self._history: deque[tuple[float, int]] = deque()
        self._newest = 0

    def saw(self, now: float, newest_stamp: int) -> None:
        if newest_stamp > self._newest:
            if len(self._history) == _MAX_HISTORY:
                self._history = deque(list(self._history)[::2])
            self._history.append((now, newest_stamp))
            self._newest = newest_stamp

    def published(self, stamp: int) -> None:
        while self._history and self._history[0][1] <= stamp:
            self._history.popleft()

    def overdue(self, now: float) -> int:
        """The stamp up to which nothing more is waited for."""
        return self._seen_by(now - self._patience)

    def settled(self, now: float, open_span_begins: list[int], published: int) -> int:
        """The stamp up to which tasks look closed."""
        given_up = max(self.overdue(now), published - 1)
        return min([self._seen_by(now - self._settle), *(begin for begin in open_span_begins if begin > given_up)])

    def next_settling(self, now: float) -> float | None:
        """When more will have settled."""
        return next((seen + self._settle for seen, _ in self._history if seen + self._settle > now), None)

    def lag(self, now: float) -> float:
        return now - self._history[0][0] if self._history else 0.0

    def _seen_by(self, moment: float) -> int:
        return next((stamp for seen, stamp in reversed(self._history) if seen <= moment), 0)
