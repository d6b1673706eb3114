"""Gives each capture to one worker, for as long as the daemon runs."""

import threading
from collections import Counter
from multiprocessing.connection import Connection

from cannstream.service.assignment import Assignment

# A capture that is gone may only have been renamed, and its worker may hold a checkpoint that is not yet saved.
REMEMBERED_AFTER_GOING = 10_000


class CaptureAssigner:
    """In the parent. A new capture goes to the worker with the fewest unfinished ones, and among equals by turns."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._lock = threading.Lock()
        self._owners: dict[str, int] = {}
        self._busy: list[set[str]] = [set() for _ in range(workers)]
        self._dealt: Counter[tuple[int, bool]] = Counter()
        self._gone: dict[str, None] = {}

    def owner(self, token: str, busy: bool, former: str | None = None) -> int:
        """One that takes the place of a `former` capture stays with its worker, as the others seldom look there."""
        with self._lock:
            self._gone.pop(token, None)
            if token not in self._owners:
                ranks = [(len(self._busy[at]) * busy, self._dealt[at, busy], at) for at in range(self._workers)]
                worker = self._owners[token] = self._owners.get(former or token, min(ranks)[-1])
                self._dealt[worker, busy] += 1
                if busy:
                    self._busy[worker].add(token)
            return self._owners[token]

    def set_busy(self, token: str, busy: bool) -> None:
        with self._lock:
            if token in self._owners:
                tokens = self._busy[self._owners[token]]
                (tokens.add if busy else tokens.discard)(token)

    def gone(self, token: str) -> None:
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
            match line.recv():
                case "owner", token, busy, former:
                    line.send(self.owner(token, busy, former))
                case "busy", token, busy:
                    self.set_busy(token, busy)
                case "gone", token:
                    self.gone(token)


class WorkerAssignment(Assignment):
    """In a worker."""

    alone = False

    def __init__(self, number: int, line: Connection) -> None:
        self.leads = number == 0
        self._number, self._line = number, line

    def is_mine(self, token: str, *, busy: bool, former: str | None) -> bool:
        self._line.send(("owner", token, busy, former))
        return bool(self._line.recv() == self._number)

    def set_busy(self, token: str, *, busy: bool) -> None:
        self._line.send(("busy", token, busy))

    def gone(self, token: str) -> None:
        self._line.send(("gone", token))
