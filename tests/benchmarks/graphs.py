"""Measures `cannstream advise` on generated dumps: its memory on large files, and how its time grows with a graph.

    python tests/benchmarks/graphs.py

It needs 1 GB of room in the temporary folder. Run it on a quiet Linux machine.
The exit status is 1 if a row could not be measured. A missed target shows only in the tables.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.measure import BenchmarkError, measure
from benchmarks.run import hardware

SHAPES = ("chain", "ladder", "fan", "transformer", "branches", "execute_launches", "execute_branches")
MOST_BYTES = 500e6
# For ten times the nodes. It leaves room for n log n and for the processor's caches; a quadratic step nears 100.
MOST_RATIO = 15
# The last makes weights that are just small enough to keep, so that the budget for them runs out.
SPELLED_WEIGHT_BYTES = {"one weight": None, "weights of 33 kB": 33_333, "weights of 11 kB": 11_000}
READ = "import pathlib, sys, cannstream.graphs.reading as r; r.read_dump(pathlib.Path(sys.argv[1]))"
ADVISE = Path(sys.executable).with_name("cannstream"), "advise"


@contextmanager
def dump(folder, shape, size, suffix=".txt"):
    """Another process writes it, so that this one stays small."""
    stage = "ExeGraphBeforeOptimize" if str(shape).startswith("execute") else "Build"
    path = folder / f"ge_proto_{size:08}_graph_1_{stage}{suffix}"
    measure([sys.executable, Path(__file__).with_name("graph_shapes.py"), shape, size, path])
    yield path
    path.unlink()


def fastest(folder, shape, sizes, runs):
    """For a graph of next to nothing, then for each size. They take turns, to share any busy moment."""
    with ExitStack() as stack:
        paths = [stack.enter_context(dump(folder, *case)) for case in [("chain", 2), *((shape, n) for n in sizes)]]
        rounds = [[measure([*ADVISE, path]) for path in paths] for _ in range(runs)]
    return [min(usages, key=lambda usage: usage.cpu_seconds) for usages in zip(*rounds, strict=True)]


def payload_rows(folder, options):
    yield "Dump", "Nodes", "File", "Reading alone", "`advise`", f"`advise` under {MOST_BYTES / 1e6:.0f} MB"
    yield ("---",) * 6
    total = round(options.megabytes * 1e6)
    for name, suffix in (("Text", ".txt"), ("JSON", ".json")):
        for weights, each in SPELLED_WEIGHT_BYTES.items():
            count = max(1, total // (each or total))
            with dump(folder, count, total, suffix) as path:
                size = f"{path.stat().st_size / 1e6:,.0f} MB"
                usages = measure([sys.executable, "-c", READ, path]), measure([*ADVISE, path])
            figures = (f"{usage.cpu_seconds:.1f} s, {usage.peak_bytes / 1e6:.0f} MB" for usage in usages)
            holds = "yes" if usages[1].peak_bytes < MOST_BYTES else "no"
            yield f"{name}, {weights}", f"{2 * count + 2:,}", size, *figures, holds


def growth_rows(folder, options):
    small, large = options.nodes // 10, options.nodes
    yield "Shape", f"{small:,} nodes", f"{large:,} nodes", "Ratio", "Peak memory", f"Ratio under {MOST_RATIO}"
    yield ("---",) * 6
    for shape in (shape for shape in SHAPES if shape in options.only):
        empty, few, many = fastest(folder, shape, (small, large), options.runs)
        start_up = empty.cpu_seconds
        short, long = few.cpu_seconds - start_up, many.cpu_seconds - start_up
        # Less than this is lost in the scatter of the start-up.
        is_clear = short > start_up / 10
        ratio, holds = (f"{long / short:.1f}", "yes" if long / short < MOST_RATIO else "no") if is_clear else "??"
        yield shape, f"{short:.2f} s", f"{long:.2f} s", ratio, f"{many.peak_bytes / 1e6:.0f} MB", holds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=1000, help="of payloads in each large dump")
    parser.add_argument("--nodes", type=int, default=30_000, help="in the larger graph; the smaller has a tenth")
    parser.add_argument("--runs", type=int, default=3, help="of each graph; the fastest counts")
    parser.add_argument("--only", nargs="+", choices=("payloads", *SHAPES), default=("payloads", *SHAPES))
    options = parser.parse_args()
    tables = [payload_rows] * ("payloads" in options.only) + [growth_rows] * bool({*options.only} & {*SHAPES})
    print(f"{hardware()}. Times are CPU time; for the shapes, less the start-up. Memory is the peak.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rows in tables:
                print()
                for row in rows(Path(folder), options):
                    print(f"| {' | '.join(row)} |", flush=True)
        except BenchmarkError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
