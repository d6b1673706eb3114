"""Runs commands in turn on one capture."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.installation import in_turn
from benchmarks.measure import BenchmarkError, measure
from benchmarks.workload import KERNELS_A_STEP


def race(workload, runs, cache, unit="tasks"):
    """`runs` says how often each side runs. Gives each side's usages, and how many tasks or kernels all found."""
    source = workload.capture(cache)
    least = {"tasks": workload.least_tasks(source), "kernels": workload.steps * KERNELS_A_STEP}[unit]
    usages, counts = {side: [] for side in runs}, set()
    for number, side in in_turn(runs, max(runs.values())):
        if number <= runs[side]:
            # Beside the cache, since the usual temporary folder may be in memory.
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                scratch = Path(folder)
                capture = shutil.copytree(source, scratch / source.name) if side.in_place else _read_once(source)
                os.sync()  # Writing back the copy is no part of either side's work.
                usages[side].append(usage := measure(side.command(capture, scratch)))
                tasks = side.tasks(capture, scratch)
            figures = f"{usage.wall_seconds:.2f} s, {usage.cpu_seconds:.2f} CPU s, {usage.peak_bytes / 1e6:.0f} MB"
            print(f"run {number}: {side.name}, {figures}, {tasks:,} {unit}", file=sys.stderr)
            if tasks < least:
                raise BenchmarkError(f"{side.name} wrote {tasks:,} {unit}, and the capture has at least {least:,}")
            counts.add(tasks)
            if len(counts) > 1:
                raise BenchmarkError(f"the runs disagree on the number of {unit}: {sorted(counts)}")
    return usages, tasks


def _read_once(capture):
    """Puts it in the page cache, where a fresh copy is too."""
    for path in capture.glob("*/data/*"):
        path.read_bytes()
    return capture
