"""Gives each capture to one worker, for as long as the daemon runs."""

import threading
from collections import Counter
from multiprocessing.connection import Connection

from cannstream.service.assignment import Assignment

# A capture that is gone may only have been renamed, and its worker may hold a checkpoint that is not yet saved.
REMEMBERED_AFTER_GOING = 10_000


class CaptureAssigner:
    """Runs in the parent, and gives a new capture to the worker with the fewest unfinished ones, or else by turns."""

    def __init__(self, workers: int) -> None:
        self._lock = threading.RLock()
        # By token, and by capture id.
        self._owners: dict[str, int] = {}
        self._busy: list[set[str]] = [set() for _ in range(workers)]
        self._assigned: Counter[tuple[int, bool]] = Counter()
        self._gone: dict[str, None] = {}

    def owner(self, token: str, busy: bool, former: str = "", capture_id: str = "") -> int:
        """A capture stays with the worker of a `former` one in its place, which polls there most, or of its id."""
        with self._lock:
            self._gone.pop(token, None)
            if token not in self._owners:
                ranks = [(len(tokens) * busy, self._assigned[at, busy], at) for at, tokens in enumerate(self._busy)]
                self._owners[token] = self._owners.get(former, self._owners.get(capture_id, min(ranks)[-1]))
                self._assigned[self._owners[token], busy] += 1
                self.set_busy(token, busy)
            if capture_id:
                self._owners[capture_id] = self._owners[token]
                self.gone(capture_id)
            return self._owners[token]

    def claim(self, capture_id: str, worker: int) -> bool:
        with self._lock:
            owner = self._owners.setdefault(capture_id, worker)
            self.gone(capture_id)
            return owner == worker

    def set_busy(self, token: str, busy: bool) -> None:
        with self._lock:
            if token in self._owners:
                tokens = self._busy[self._owners[token]]
                (tokens.add if busy else tokens.discard)(token)

    def gone(self, token: str) -> None:
        """From now on its owner is remembered only among the latest."""
        with self._lock:
            if token in self._owners:
                self._busy[self._owners[token]].discard(token)
                self._gone[token] = None
            if len(self._gone) > REMEMBERED_AFTER_GOING:
                oldest = next(iter(self._gone))
                del self._gone[oldest], self._owners[oldest]

    def serve(self, line: Connection) -> None:
        """Answer one worker's `WorkerAssignment`, until the line is closed."""
        while True:
            method, *arguments = line.recv()
            if (answer := getattr(self, method)(*arguments)) is not None:
                line.send(answer)


class WorkerAssignment(Assignment):
    """Runs in a worker, and asks the parent's `CaptureAssigner`."""

    def __init__(self, number: int, line: Connection) -> None:
        self.leads = number == 0
        self._number, self._line = number, line

    def is_mine(self, token: str, capture_id: str, *, busy: bool, former: str) -> bool:
        self._line.send(("owner", token, busy, former, capture_id))
        return bool(self._line.recv() == self._number)

    def claim(self, capture_id: str) -> bool:
        self._line.send(("claim", capture_id, self._number))
        return bool(self._line.recv())

    def set_busy(self, token: str, *, busy: bool) -> None:
        self._line.send(("set_busy", token, busy))

    def gone(self, token: str) -> None:
        self._line.send(("gone", token))
