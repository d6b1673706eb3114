"""Where the service gets the time."""

import time


class TimeSource:
    """Gives the system's time. Waits go by the event loop's clock, so a stand-in for this needs a loop that agrees."""

    monotonic = staticmethod(time.monotonic)
    unix_ns = staticmethod(time.time_ns)
    cpu_seconds = staticmethod(time.thread_time)

    def file_age(self, file_time_ns: int) -> float:
        """Seconds since a time that a file system recorded. It is negative if that system's clock is ahead."""
        return (self.unix_ns() - file_time_ns) / 1e9


SYSTEM_TIME = TimeSource()
