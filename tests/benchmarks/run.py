"""Times cannstream and a peer, in turn, on the same synthetic capture.

    python tests/benchmarks/run.py --host-parse 'CMD {}'

CMD is msprof's C++ host parse, and {} stands for a capture's folder. Run it on a quiet Linux machine.
"""

import argparse
import os
import platform
import re
import shlex
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.contenders import HostParse, Replay
from benchmarks.measure import BenchmarkError, Usage, measure
from benchmarks.workload import CACHE, Workload


@dataclass(frozen=True)
class Row:
    name: str
    workload: Workload
    ours: Replay
    peer: HostParse


def rows(options):
    train, host_parse = Workload("train", options.steps), HostParse(options.host_parse)
    return [
        Row("Replay of host files to a JSON file", train, Replay(), host_parse),
    ]


def race(row, options):
    """Each side's median usage, and the number of tasks that both found."""
    source = row.workload.capture(options.cache)
    usages, counts = {row.peer: [], row.ours: []}, set()
    for number in range(1, options.runs + 1):
        for side, seen in usages.items():
            # Beside the cache, since the usual temporary folder may be in memory.
            with tempfile.TemporaryDirectory(dir=options.cache) as scratch:
                capture = Path(shutil.copytree(source, Path(scratch, source.name)))
                os.sync()  # Writing back the copy is no part of either side's work.
                seen.append(measure(side.command(capture)))
                tasks = side.tasks(capture)
            print(f"run {number}: {side.name}, {seen[-1].wall_seconds:.2f} s, {tasks:,} tasks", file=sys.stderr)
            if tasks < (least := row.workload.least_tasks(source)):
                raise BenchmarkError(f"{side.name} wrote {tasks:,} tasks, and the capture has at least {least:,}")
            counts.add(tasks)
            if len(counts) > 1:
                raise BenchmarkError(f"the runs disagree on the number of tasks: {sorted(counts)}")
    return {side: Usage(*map(statistics.median, zip(*seen, strict=True))) for side, seen in usages.items()}, tasks


def report(row, medians, tasks):
    print(f"\n{row.name} ({row.workload}, {tasks:,} tasks)")
    print(f"{'':20}{'wall s':>10}{'CPU s':>10}{'peak MB':>10}")
    for side, usage in medians.items():
        print(f"{side.name:20}{usage.wall_seconds:10.2f}{usage.cpu_seconds:10.2f}{usage.peak_bytes / 1e6:10.0f}")
    ratios = (peer / ours for peer, ours in zip(medians[row.peer], medians[row.ours], strict=True))
    print(f"{'peer / cannstream':20}" + "".join(f"{ratio:10.2f}" for ratio in ratios))


def hardware():
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    processor = f"{model[1] if model else 'unnamed processor'} ({platform.machine()})"
    cores = len(os.sched_getaffinity(0))
    return f"{processor}, {cores} cores, {memory / 2**30:.0f} GiB, Python {platform.python_version()}"


def peer_command(text):
    if "{}" not in text:
        raise argparse.ArgumentTypeError("it needs {} where the capture's folder goes")
    return tuple(shlex.split(text))


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--host-parse", type=peer_command, required=True, metavar="'CMD {}'", help="the peer")
    parser.add_argument("--steps", type=positive, default=1680, help="training steps (%(default)s: a million tasks)")
    parser.add_argument("--runs", type=positive, default=5, help="of each side (%(default)s)")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where captures are kept (%(default)s)")
    options = parser.parse_args()
    print(f"{hardware()}\nMedians of {options.runs} runs; load average {os.getloadavg()[0]:.1f} at the start")
    try:
        for row in rows(options):
            report(row, *race(row, options))
    except (BenchmarkError, OSError) as error:
        sys.exit(f"benchmark: {error}")


if __name__ == "__main__":
    main()
