"""Revision numbers: the clock in microseconds, never allowed to step back, so that what is said last wins."""

from collections.abc import Callable

from cannstream.time_source import SYSTEM_TIME, TimeSource

_LEASE_US = 1_000_000
# A lease that the clock has not reached was not the last if the power was cut, since leases are not synced.
_MARGIN_US = 60_000_000


class Revisions:
    """Gives rising numbers, all above `lease`. It has `renew` store a new lease before a number passes the last."""

    def __init__(
        self, lease: int = 0, renew: Callable[[int], None] = lambda lease: None, time: TimeSource = SYSTEM_TIME
    ) -> None:
        clock_stepped_back = lease > time.unix_ns() // 1000 + _LEASE_US
        self._last = lease + _MARGIN_US if clock_stepped_back else lease
        self._lease, self._renew, self._time = lease, renew, time

    def next(self) -> int:
        now_us = self._time.unix_ns() // 1000
        self._last = max(self._last + 1, now_us)
        if self._last > self._lease:
            # Counted from the clock where it can be, so that quick restarts do not run further and further ahead.
            self._lease = max(now_us + _LEASE_US, self._last + 1000)
            self._renew(self._lease)
        return self._last
