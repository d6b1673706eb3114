"""The rows of the table again, as what each costs in this installation and in a baseline.

Measurements of the daemon are imported late, since a replay's peak memory starts at this process's.
"""

import statistics
from typing import NamedTuple

from benchmarks.contenders import Replay
from benchmarks.installation import in_turn
from benchmarks.race import race
from benchmarks.rows import API_TYPES
from benchmarks.workload import Workload

MAX_RATIO = 1.05
HEADINGS = "Work", "Cost", "cannstream", "Baseline", "Ratio", "Ratio in each run", f"At most {MAX_RATIO}"


class Comparison(NamedTuple):
    """One cost of one kind of work on both sides. A ratio above 1 means that the baseline did better."""

    work: str
    cost: str
    ours: str
    baseline: str
    ratio: str
    ratios: str
    holds: bool


def compared(work, runs, costs):
    """`runs` has our results and then the baseline's, and `costs` names the functions that give a result's costs."""
    for name, cost in costs.items():
        ours, baseline = ([cost(result) for result in side] for side in runs)
        medians = statistics.median(ours), statistics.median(baseline)
        ratio = medians[0] / medians[1]
        ratios = " ".join(f"{one / other:.2f}" for one, other in zip(ours, baseline, strict=True))
        yield Comparison(work, name, *(f"{each:,.2f}" for each in medians), f"{ratio:.3f}", ratios, ratio <= MAX_RATIO)


TIMES = {"wall s": lambda usage: usage.wall_seconds, "CPU s": lambda usage: usage.cpu_seconds}


def replays(options, _):
    train = Workload("train", options.steps)
    known = {
        "host": ("Replay of host files", train, (), ()),
        "api": ("Replay with `api` events", train, ("--types", API_TYPES), ("api",)),
        "varied": (
            "Replay where no two launches share a shape",
            Workload("train", options.steps, ("--varied",)),
            (),
            (),
        ),
        "device": ("Replay with device logs", Workload("train", options.steps, device_logs=True), (), ("run",)),
    }
    for work, workload, flags, also in (row for name, row in known.items() if name in options.only):
        sides = [Replay(side.name, flags, also, side) for side in options.installations]
        usages, tasks = race(workload, dict.fromkeys(sides, options.runs), options.cache)
        costs = TIMES | {"MB": lambda usage: usage.peak_bytes / 1e6}
        yield from compared(f"{work} ({tasks:,} tasks)", usages.values(), costs)


def two_workers(options, _):
    from benchmarks.node import RANKS
    from benchmarks.workers import workers

    usages, tasks = workers(options)
    for count in (1, 2):
        runs = [usages[side, count] for side in options.installations]
        yield from compared(f"`--workers {count}` on {RANKS} captures ({tasks:,} tasks)", runs, TIMES)


def into_kafka(options, kafka):
    from benchmarks.live import live
    from benchmarks.node import BURST_FACTOR, RANKS

    rate, burst = options.rate, round(options.rate * BURST_FACTOR)

    def runs(*load, backlog=False):
        results = {side: [] for side in options.installations}
        for _, side in in_turn(options.installations, options.runs):
            results[side].append(live(kafka(), options, side, *load, backlog=backlog))
        return results.values()

    cpu, node = "CPU s for a million tasks", f"Live, {RANKS} captures, {rate:,} tasks/s"
    costs = {cpu: lambda got: 1e6 / got.tasks_a_cpu_second, "p99 ms": lambda got: got.p99_ms}
    yield from compared(node, one_worker := runs(RANKS, rate, backlog="live" in options.only), costs)
    if "live" in options.only:
        backlog = {cpu: lambda got: 1e6 / got.backlog_tasks_a_cpu_second}
        yield from compared(f"Live, {RANKS} captures with a backlog", one_worker, backlog)
        yield from compared(f"Live, 1 capture, {burst:,} tasks/s", runs(1, burst), costs)
        yield from compared(f"{node}, `--poll-ms 500`", runs(RANKS, rate, "--poll-ms", "500"), costs)
    if "latency" in options.only:
        yield from compared(f"{node}, `--workers 2`", runs(RANKS, rate, "--workers", "2"), costs)


def at_rest(options, kafka):
    from benchmarks.idle import OPEN_CAPTURES, idle

    work = f"Idle, {OPEN_CAPTURES} open captures and {options.finished:,} finished (one run, side by side)"
    costs = {"% of a core": lambda got: got.core_percent, "MB": lambda got: got.resident_bytes / 1e6}
    yield from compared(work, [[got] for got in idle(kafka(), options)], costs)


# As `MEASUREMENTS`. None needs a peer.
COMPARISONS = {
    replays: (("host", "api", "varied", "device"), None),
    two_workers: (("workers",), None),
    into_kafka: (("live", "latency"), None),
    at_rest: (("idle",), None),
}
