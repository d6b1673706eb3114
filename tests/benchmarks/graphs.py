"""Measures `cannstream advise` on generated dumps: its memory on large files, and how its time grows with a graph.

    python tests/benchmarks/graphs.py

It needs 1 GB of room in the temporary folder. Run it on a quiet Linux machine.
The exit status is 1 if a row could not be measured. A missed target shows only in the tables.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.measure import BenchmarkError, measure
from benchmarks.run import hardware

SHAPES = ("chain", "ladder", "fan", "transformer", "branches", "execute_launches", "execute_branches")
MOST_BYTES = 500e6
# For ten times the nodes. It leaves room for n log n and for the processor's caches; a quadratic step nears 100.
MOST_RATIO = 15
# The last makes weights that are just small enough to keep, so that the budget for them runs out.
SPELLED_WEIGHT_BYTES = {"one weight": None, "weights of 500 kB": 500_000, "weights of 11 kB": 11_000}


def advise(folder, shape, size, runs=1, suffix=".txt"):
    """The fastest run's usage, and the file's size. Another process writes the dump, so that this one stays small."""
    stage = "ExeGraphBeforeOptimize" if str(shape).startswith("execute") else "Build"
    path = folder / f"ge_proto_00000001_graph_1_{stage}{suffix}"
    measure([sys.executable, Path(__file__).with_name("graph_shapes.py"), shape, size, path])
    command = [Path(sys.executable).with_name("cannstream"), "advise", path]
    usage, file_bytes = min((measure(command) for _ in range(runs)), key=lambda u: u.cpu_seconds), path.stat().st_size
    path.unlink()
    return usage, file_bytes


def payload_rows(folder, options):
    yield "Dump", "Nodes", "File", "Time", "Peak memory", f"Under {MOST_BYTES / 1e6:.0f} MB"
    yield ("---",) * 6
    total = round(options.megabytes * 1e6)
    for name, suffix in (("Text", ".txt"), ("JSON", ".json")):
        for weights, each in SPELLED_WEIGHT_BYTES.items():
            count = max(1, total // (each or total))
            usage, size = advise(folder, count, total, suffix=suffix)
            figures = f"{size / 1e6:,.0f} MB", f"{usage.wall_seconds:.1f} s", f"{usage.peak_bytes / 1e6:.0f} MB"
            yield f"{name}, {weights}", f"{2 * count + 2:,}", *figures, "yes" if usage.peak_bytes < MOST_BYTES else "no"


def growth_rows(folder, options):
    small, large = options.nodes // 10, options.nodes
    yield "Shape", f"{small:,} nodes", f"{large:,} nodes", "Ratio", "Peak memory", f"Ratio under {MOST_RATIO}"
    yield ("---",) * 6
    start_up = advise(folder, "chain", 2, options.runs)[0].cpu_seconds
    for shape in (shape for shape in SHAPES if shape in options.only):
        few, many = (advise(folder, shape, nodes, options.runs)[0] for nodes in (small, large))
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
    print(f"{hardware()}. The shapes' times are CPU time, less the start-up.")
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
