"""What `top` shows of a daemon's metrics, as lines of plain text that fit the screen."""

from collections import defaultdict
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from cannstream.events.text import printable
from cannstream.views.scrape import RecentMetrics, sums

MOST_ROWS = 8
NONE = "-"
_NARROWEST_NAME = 12
_GAP = "  "


@dataclass(frozen=True, slots=True)
class _Section:
    """One table of the screen, before it is cut to fit."""

    # The first column names the row. A narrow screen loses the others from the right.
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    # Folder names differ at their ends.
    keep_end: bool = False


def frame(metrics: RecentMetrics, address: str, width: int, height: int | None) -> list[Text]:
    lines = [Text(printable(line), style) for line, style in _health(metrics, address)]
    captures = _captures(metrics)
    others = [_findings(metrics), _device_time(metrics), _launch_time(metrics), _collectives(metrics)]
    tables = [table for table in (captures, *others) if table.rows]
    if not captures.rows:
        lines += [Text(), Text("no captures yet")]
    shown = [len(table.rows) if table is captures else min(len(table.rows), MOST_ROWS) for table in tables]
    # The longest table gives way first.
    while height and shown and len(lines) + sum(shown) + 2 * len(shown) > height and max(shown) > 1:
        shown[max(range(len(shown)), key=lambda at: (shown[at], at))] -= 1
    for table, number in zip(tables, shown, strict=True):
        heading, *rows = _lay_out(table, number, width)
        lines += [Text(), Text(heading, "reverse"), *map(Text, rows)]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines[:height]


def _lay_out(table: _Section, number: int, width: int) -> list[str]:
    title = table.headings[0] + (f" ({number}/{len(table.rows)})" if number < len(table.rows) else "")
    rows = [(title, *table.headings[1:]), *(tuple(map(printable, row)) for row in table.rows[:number])]
    names, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))

    def room() -> int:
        return width - sum(widths) - len(_GAP) * len(widths)

    while widths and room() < min(names, _NARROWEST_NAME):
        widths.pop()
    names = max(1, min(names, room()))
    lines = []
    for at, (name, *cells) in enumerate(rows):
        if cell_len(name) > names:
            keep_end = table.keep_end and at > 0
            cut = set_cell_size(name[::-1] if keep_end else name, names - 1) + "…"
            name = cut[::-1] if keep_end else cut
        padded = (" " * (size - cell_len(cell)) + cell for cell, size in zip(cells, widths, strict=False))
        lines.append(_GAP.join([set_cell_size(name, names), *padded]))
    return lines


def _health(metrics: RecentMetrics, address: str) -> list[tuple[str, str]]:
    def now(name: str) -> float:
        return sums(metrics.now, name)[()]

    states = sums(metrics.now, "captures", "state")
    counts = ", ".join(f"{number:.0f} {state}" for (state,), number in states.items() if number) or "none"
    figures = [f"{_rate(metrics, sums(metrics.growth, 'sink_events_total')[()])} events/s"]
    figures.append(f"{_scaled(now('sink_pending_bytes'))}B pending")
    if "process_resident_memory_bytes" in metrics.now:
        figures.append(f"CPU {_share(sums(metrics.growth, 'process_cpu_seconds_total')[()], metrics.seconds)}")
        figures.append(f"memory {_scaled(now('process_resident_memory_bytes'))}B")
    troubles = [] if now("sink_up") else ["SINK STALLED"]
    for name in ("losses", "capture_errors", "checkpoint_errors", "sink_failures"):
        if number := now(f"{name}_total"):
            troubles.append(f"{name.replace('_', ' ')}: {number:,.0f}")
    state, style = ("ready", "bold") if now("ready") else ("NOT READY", "bold red")
    lines = [(f"{state} at {address}; captures: {counts}", style), (", ".join(figures), "")]
    return [*lines, (", ".join(troubles), "bold red")] if troubles else lines


def _captures(metrics: RecentMetrics) -> _Section:
    tasks = sums(metrics.growth, "tasks_total", "capture")
    lag, findings = (sums(metrics.now, name, "capture") for name in ("lag_seconds", "findings"))
    steps, stepping, busy, observed = (
        sums(metrics.bursts, name, "capture")
        for name in (
            "step_seconds_count",
            "step_seconds_sum",
            "device_busy_seconds_total",
            "device_observed_seconds_total",
        )
    )
    rows: list[tuple[str, ...]] = [
        (
            key[0],
            _rate(metrics, tasks[key]),
            _seconds(lag[key]) if key in lag else NONE,
            _seconds(stepping[key] / steps[key]) if steps[key] else NONE,
            _share(busy[key], observed[key]),
            f"{findings[key]:.0f}",
        )
        # Those in trouble first, then those at work, so that a short screen keeps them.
        for key in sorted(tasks.keys() | lag.keys(), key=lambda key: (not findings[key], not tasks[key], key))
    ]
    return _Section(("CAPTURE", "TASKS/S", "LAG", "STEP", "BUSY", "FINDINGS"), rows, keep_end=True)


def _findings(metrics: RecentMetrics) -> _Section:
    captures: defaultdict[str, list[float]] = defaultdict(list)
    for (rule, _), number in sorted(sums(metrics.now, "findings", "rule", "capture").items()):
        if number:
            captures[rule].append(number)
    rows: list[tuple[str, ...]] = [(rule, f"{sum(each):.0f}", str(len(each))) for rule, each in captures.items()]
    return _Section(("FINDING", "OPEN", "CAPTURES"), rows)


def _device_time(metrics: RecentMetrics) -> _Section:
    seconds = sums(metrics.bursts, "device_seconds_total", "op_type", "kind")
    total = sum(seconds.values())
    rows: list[tuple[str, ...]] = [(key[0], _share(seconds[key], total), key[1]) for key in _largest(seconds)]
    return _Section(("DEVICE TIME", "SHARE", "KIND"), rows)


def _launch_time(metrics: RecentMetrics) -> _Section:
    seconds, launches = (sums(metrics.growth, name, "op_type") for name in ("launch_seconds_total", "launches_total"))
    total = sum(seconds.values())
    rows: list[tuple[str, ...]] = [
        (key[0], _share(seconds[key], total), _rate(metrics, launches[key]), _seconds(seconds[key] / launches[key]))
        for key in _largest(seconds)
        if launches[key]
    ]
    return _Section(("LAUNCH TIME", "SHARE", "LAUNCHES/S", "MEAN"), rows)


def _collectives(metrics: RecentMetrics) -> _Section:
    counts, sizes = (
        sums(metrics.growth, name, "op_type", "group") for name in ("collectives_total", "collective_bytes_total")
    )
    rows: list[tuple[str, ...]] = [
        (" ".join(key), _rate(metrics, counts[key]), _rate(metrics, sizes[key]))
        for key in sorted(counts, key=lambda key: (-sizes[key], -counts[key], key))
    ]
    return _Section(("COLLECTIVE", "CALLS/S", "BYTES/S"), rows)


def _largest(values: dict[tuple[str, ...], float]) -> list[tuple[str, ...]]:
    return sorted((key for key in values if values[key] > 0), key=lambda key: (-values[key], key))


def _rate(metrics: RecentMetrics, growth: float) -> str:
    return _scaled(growth / metrics.seconds) if metrics.seconds else NONE


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else NONE


def _scaled(value: float) -> str:
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.1f}{prefix}"
    return f"{value:.1f}".removesuffix(".0")


def _seconds(value: float) -> str:
    if value >= 1 or value == 0:
        return f"{value:.1f} s"
    return f"{value * 1e3:.1f} ms" if value >= 1e-3 else f"{value * 1e6:.1f} us"
