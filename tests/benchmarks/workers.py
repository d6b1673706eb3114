"""One worker against two, on a node's finished captures."""

import sys

from benchmarks.daemons import catch_up, scratch_folder
from benchmarks.installation import in_turn
from benchmarks.node import Node


def workers(options):
    """The times of each run by installation and number of workers, and the number of tasks."""
    usages = {(side, count): [] for count in (1, 2) for side in options.installations}
    with scratch_folder(options) as scratch:
        node = Node(scratch / "jobs", options)
        for rank in node.ranks:
            for _ in range(node.rounds_in(2 * options.seconds)):
                rank.write_round()
        node.close()
        tasks = node.tasks()
        for number, (side, count) in in_turn(usages, options.runs):
            folder = scratch / f"{number}-{side.name}-{count}"
            used = catch_up(side, folder, node.folder, tasks, "--workers", count, sink="/dev/null", pause=0.1)
            usages[side, count].append(used)
            print(f"run {number}: {side.name} --workers {count}, {used.wall_seconds:.2f} s", file=sys.stderr)
    return usages, tasks
