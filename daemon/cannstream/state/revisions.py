"""Revision numbers: the clock in microseconds, never allowed to step back, so that what is said last wins."""

import time
from collections.abc import Callable

_LEASE_US = 1_000_000
# A lease that the clock has not reached was not the last if the power was cut, since leases are not synced.
_MARGIN_US = 60_000_000


class Revisions:
    def __init__(self, lease: int = 0, renew: Callable[[int], None] = lambda lease: None) -> None:
        """No revision was above `lease`. `renew` stores a new one before a revision passes it."""
        clock_stepped_back = lease > _now_us() + _LEASE_US
        self._last = lease + _MARGIN_US if clock_stepped_back else lease
        self._lease, self._renew = lease, renew

    def next(self) -> int:
        self._last = max(self._last + 1, _now_us())
        if self._last > self._lease:
            # Counted from the clock where it can be, so that quick restarts do not run further and further ahead.
            self._lease = max(_now_us() + _LEASE_US, self._last + 1000)
            self._renew(self._lease)
        return self._last


def _now_us() -> int:
    return time.time_ns() // 1000
