"""The sides of a race. Each has a `command` for a capture, and counts the `tasks` that it then wrote.

A side that works `in_place` gets a throwaway copy of the capture. Any other writes only in `scratch`.
"""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

from benchmarks.installation import Installation
from benchmarks.measure import BenchmarkError


def count_events(path, *event_types):
    """By byte search. Within a string, the quotes would be escaped."""
    counts = dict.fromkeys(event_types, 0)
    with path.open("rb") as file:
        while lines := file.read(1 << 20) + file.readline():
            for name in counts:
                counts[name] += lines.count(b'"type":"%s"' % name.encode())
    return counts


def count_tasks(path):
    return count_events(path, "task")["task"]


@dataclass(frozen=True)
class Replay:
    name: str = "cannstream"
    flags: tuple[str, ...] = ()
    # Event types of which there must be at least one for every two tasks.
    also: tuple[str, ...] = ()
    installation: Installation = field(default_factory=Installation)
    in_place = False

    def command(self, capture, scratch):
        return [*self.installation.command, "replay", capture, "--sink", scratch / "events.jsonl", *self.flags]

    def tasks(self, capture, scratch):
        counts = count_events(scratch / "events.jsonl", "task", *self.also)
        for name in self.also:
            if 2 * counts[name] < counts["task"]:
                raise BenchmarkError(f"{self.name} wrote {counts[name]:,} {name} events for {counts['task']:,} tasks")
        return counts["task"]


@dataclass(frozen=True)
class HostParse:
    words: tuple[str, ...]
    name = "msprof host parse"
    in_place = True

    def command(self, capture, scratch):
        return [word.replace("{}", str(capture)) for word in self.words]

    def tasks(self, capture, scratch):
        return self._rows(capture, "host/sqlite/runtime.db", "HostTask")

    def _rows(self, capture, pattern, table):
        path = next(capture.resolve().glob(pattern), capture.resolve() / pattern)
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
                return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
        except sqlite3.Error as error:
            raise BenchmarkError(f"{self.name} left no tasks in {pattern}: {error}") from None


class ExportDb(HostParse):
    name = "msprof export db"

    def tasks(self, capture, scratch):
        """It can fail and still exit with 0, so its last product is checked too."""
        ran, tasks = self._rows(capture, "msprof_*.db", "TASK"), super().tasks(capture, scratch)
        if 2 * ran < tasks:
            raise BenchmarkError(f"{self.name} exported {ran:,} device tasks for {tasks:,} host tasks")
        return tasks
