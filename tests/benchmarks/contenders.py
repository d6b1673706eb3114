"""The sides of a race. Each has a `command` for a capture, and counts the `tasks` that it then wrote.

Those for `report` and `trace` count only the tasks that ran as kernels.
A side that works `in_place` gets a throwaway copy of the capture. Any other writes only in `scratch`.
"""

import csv
import json
import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

from benchmarks.installation import Installation
from benchmarks.measure import BenchmarkError
from benchmarks.workload import STEP_MS

WINDOW_MS = 100
# A Perfetto slice's category and the start of its name, for a run of one of the workload's kernels.
KERNEL_SLICE = re.compile(rb"\xb2\x01\x03run\xba\x01.aclnn", re.DOTALL)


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
class Report:
    """Sums up a capture, and counts the kernels in the report's table of operators."""

    name = "cannstream report"
    in_place = False

    def command(self, capture, scratch):
        report = [*Installation().command, "report", capture, "--json"]
        return ["sh", "-c", 'exec "$@" >"$0"', scratch / "report.json", *report]

    def tasks(self, capture, scratch):
        captures = json.loads((scratch / "report.json").read_bytes())["captures"]
        return sum(operator["count"] for each in captures for operator in each["operators"])


@dataclass(frozen=True)
class Trace:
    """Draws a window of whole steps from the middle of a capture of `steps` steps."""

    steps: int
    name = "cannstream trace"
    in_place = False

    @property
    def steps_shown(self):
        return min(self.steps, WINDOW_MS // STEP_MS)

    def command(self, capture, scratch):
        window = "--start", f"{(self.steps - self.steps_shown) // 2 * STEP_MS}ms", "--length", f"{WINDOW_MS}ms"
        return [*Installation().command, "trace", capture, "--output", scratch / "window.pftrace", *window]

    def tasks(self, capture, scratch):
        """Every step runs the same kernels, so those in the window tell how many the capture has."""
        return len(KERNEL_SLICE.findall((scratch / "window.pftrace").read_bytes())) * self.steps // self.steps_shown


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


class ExportSummary(HostParse):
    """Counts the kernels in msprof's `op_summary`, which also lists collectives, and is split if it is long."""

    name = "msprof export summary"

    def tasks(self, capture, scratch):
        if not (paths := list(capture.glob("mindstudio_profiler_output/op_summary*.csv"))):
            raise BenchmarkError(f"{self.name} left no op_summary")
        kernels = 0
        for path in paths:
            with path.open(newline="") as file:
                kernels += sum(row["Task Type"] != "COMMUNICATION" for row in csv.DictReader(file))
        return kernels
