"""What `cannstream.read(..., settled=True)` costs on a file of JSON lines, here and in a baseline."""

import os
import tempfile
from itertools import islice
from pathlib import Path

from benchmarks.comparison import TIMES, Target, compared
from benchmarks.installation import in_turn
from benchmarks.measure import BenchmarkError, measure
from benchmarks.workload import Workload

TIMES_AS_FAST = 5
# The smaller file is this many times as short.
SHORTER = 4
MAX_GROWTH = 1.1
READ = """
import cannstream, sys
count, event = 0, None
for count, event in enumerate(cannstream.read(sys.argv[1], settled=True), 1):
    pass
with open(sys.argv[2], "w") as result:
    print(count, event, file=result)
"""


def reading(side, path):
    """What it used, the number of events, and the last of them."""
    result = path.with_suffix(".result")
    usage = measure([*side.python, "-c", READ, path, result])
    count, last = result.read_text().split(" ", 1)
    return usage, int(count), last


def settled_rows(options):
    ours, baseline = options.installations
    capture = Workload("train", options.steps).capture(options.cache)
    with tempfile.TemporaryDirectory(dir=options.cache) as scratch:
        whole, part = Path(scratch, "whole.jsonl"), Path(scratch, "part.jsonl")
        measure([*ours.command, "replay", capture, "--types", "task", "--sink", whole])
        os.sync()  # Writing the file back is no part of either side's work.
        usages, results = {ours: [], baseline: []}, set()
        for _, side in in_turn(options.installations, options.runs):
            usage, tasks, last = reading(side, whole)
            usages[side].append(usage)
            results.add((tasks, last))
        if len(results) > 1 or tasks < Workload.least_tasks(capture):
            raise BenchmarkError(f"settled readings disagree, or lack events: {sorted(results)}")
        with whole.open("rb") as lines, part.open("wb") as fewer:
            fewer.writelines(islice(lines, tasks // SHORTER))
        small_usages, (few, *_), _ = zip(*(reading(ours, part) for _ in range(options.runs)), strict=True)

    work = f"`settled=True` ({tasks:,} tasks)"
    yield from compared(work, usages.values(), TIMES, dict.fromkeys(TIMES, Target(1 / TIMES_AS_FAST)))
    work = f"{work}; the baseline is this installation on {few:,} tasks"
    memory = {"MB": lambda used: used.peak_bytes / 1e6}
    yield from compared(work, [usages[ours], small_usages], memory, {"MB": Target(MAX_GROWTH)})
