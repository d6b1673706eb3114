"""One worker against two, on a node's finished captures."""

import statistics
import sys

from benchmarks.daemons import catch_up, scratch_folder
from benchmarks.node import Node


def workers(options):
    """The median seconds of each, and the number of tasks."""
    seconds = {1: [], 2: []}
    with scratch_folder(options) as scratch:
        node = Node(scratch / "jobs", options)
        for rank in node.ranks:
            for _ in range(node.rounds_in(2 * options.seconds)):
                rank.write_round()
        node.close()
        tasks = node.tasks()
        for number in range(1, options.runs + 1):
            for count, seen in seconds.items():
                folder = scratch / f"{number}-{count}"
                wall, _ = catch_up(folder, node.folder, tasks, "--workers", count, sink="/dev/null", pause=0.1)
                seen.append(wall)
                print(f"run {number}: --workers {count}, {wall:.2f} s, {tasks:,} tasks", file=sys.stderr)
    return *map(statistics.median, seconds.values()), tasks
