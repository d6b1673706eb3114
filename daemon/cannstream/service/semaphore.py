"""Lets few captures at a time work through a backlog, since each holds a window while it waits for the sink."""

from itertools import islice

# More than one, so that a capture whose windows are slow does not stop the others.
PLACES = 2


class FairSemaphore:
    """Admits `PLACES` holders at a time, in the order in which they first asked."""

    def __init__(self) -> None:
        self._queue: dict[object, None] = {}

    def admits(self, who: object) -> bool:
        """Asking joins the queue."""
        self._queue.setdefault(who)
        return who in islice(self._queue, PLACES)

    def leave(self, who: object) -> None:
        self._queue.pop(who, None)
