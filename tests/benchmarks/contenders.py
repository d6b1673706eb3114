"""The sides of a race. Each has a `command` for a throwaway capture, and counts the `tasks` that it then wrote."""

import json
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass

from benchmarks.measure import BenchmarkError


@dataclass(frozen=True)
class Replay:
    flags: tuple[str, ...] = ()
    name = "cannstream"

    def command(self, capture):
        return [sys.executable, "-m", "cannstream", "replay", capture, "--sink", self._out(capture), *self.flags]

    def tasks(self, capture):
        with self._out(capture).open("rb") as lines:
            return sum(event["type"] == "task" and not event.get("retracted") for event in map(json.loads, lines))

    def _out(self, capture):
        return capture.with_name("events.jsonl")


@dataclass(frozen=True)
class HostParse:
    words: tuple[str, ...]
    name = "msprof host parse"

    def command(self, capture):
        return [word.replace("{}", str(capture)) for word in self.words]

    def tasks(self, capture):
        path = capture.resolve() / "host" / "sqlite" / "runtime.db"
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
                return database.execute("SELECT count(*) FROM HostTask").fetchone()[0]
        except sqlite3.Error as error:
            raise BenchmarkError(f"{self.name} left no tasks in host/sqlite/runtime.db: {error}") from None
