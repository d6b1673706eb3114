"""A report for a terminal. Names come from jobs, so they are escaped, measured in cells, and never read as markup."""

from collections.abc import Sequence
from statistics import median
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from cannstream.events.table import Fields
from cannstream.events.text import counted, printable
from cannstream.report.headlines import duration, name_of, peer_of, percent, slowest_pairs, whole_ns

WIDTH = 80
SHOWN_ROWS = 10
SHOWN_PAIRS = 3
# Of more ranks than this, only the extremes and the median are shown.
SHOWN_RANKS = 16
_BAR_CELLS = 20
_EVEN = 0.95
_PARTS = {
    "compute_ns": "Computing",
    "exposed_communication_ns": "Exposed communication",
    "idle_ns": "Idle",
}
_RANK_COLUMNS = {
    "duration_ns": "Step",
    "compute_ns": "Computing",
    "communication_ns": "Comm.",
    "exposed_communication_ns": "Exposed",
    "idle_ns": "Idle",
}

Row = Sequence[str]


class Screen:
    """Writes paragraphs and tables that fit `WIDTH`, in colour only on a terminal."""

    def __init__(self, file: TextIO) -> None:
        self._console = Console(file=file, width=WIDTH, force_terminal=file.isatty())
        self._block = "█" if self._console.encoding.startswith("utf") else "#"

    def line(self, text: str = "", style: str = "") -> None:
        self._console.print(Text(text.rstrip(), style), soft_wrap=True)

    def paragraph(self, text: str, mark: str = "", style: str = "") -> None:
        for at, line in enumerate(Text(self._safe(text)).wrap(self._console, WIDTH - len(mark), overflow="fold")):
            self.line((" " * len(mark) if at else mark) + line.plain, style)

    def heading(self, text: str) -> None:
        self.line()
        self.paragraph(text, style="bold cyan")

    def bar(self, part: float, whole: float) -> str:
        return self._block * round(_BAR_CELLS * min(max(part / (whole or 1), 0), 1))

    def table(self, header: Row, rows: Sequence[Row], left: Sequence[int] = (0,)) -> None:
        """Columns with nothing in them are left out. The widest are shortened until all fit."""
        used = [at for at in range(len(header)) if any(row[at] for row in rows)]
        cells = [{at: self._safe(row[at]) for at in used} for row in (header, *rows)]
        widths = {at: min(max(cell_len(row[at]) for row in cells), WIDTH) for at in used}
        while sum(widths.values()) + 2 * len(used) > WIDTH:
            widths[max(used, key=widths.__getitem__)] -= 1
        for number, row in enumerate(cells):
            line = "".join(f"  {_fitted(row[at], widths[at], at in left)}" for at in used)
            self.line(line, "" if number else "bold")

    def _safe(self, text: str) -> str:
        encoding = self._console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _fitted(text: str, width: int, is_left: bool) -> str:
    if cell_len(text) > width:
        # Long names tend to differ at their ends, so the middle goes.
        tail = set_cell_size(text[::-1], width // 3)[::-1].lstrip()
        text = set_cell_size(text, width - 3 - cell_len(tail)).rstrip() + "..." + tail
    padding = " " * (width - cell_len(text))
    return text + padding if is_left else padding + text


def print_report(report: Fields, file: TextIO) -> None:
    screen = Screen(file)
    screen.paragraph(_title(report), style="bold")
    if report["headlines"]:
        screen.line()
    for headline in report["headlines"]:
        screen.paragraph(headline, "* ")
    for section in (_time, _operators, _host, _ranks, _links):
        section(screen, report)
    if report["notes"]:
        screen.heading("Notes")
    for note in report["notes"]:
        screen.paragraph(note, "* ", "yellow")


def _title(report: Fields) -> str:
    captures, jobs = report["captures"], report["jobs"]
    if not captures:
        return f"Report on {counted(len(report['findings']), 'finding')}"
    title = f"Report on {captures[0]['capture'] if len(captures) == 1 else counted(len(captures), 'capture')}"
    if len(jobs) > 1:
        return f"{title} of {len(jobs):,} jobs"
    job, steps = jobs[0]["job"], jobs[0]["steps"]
    return title + (f" of job {job}" if job else "") + (f", {counted(steps, 'step')}" if steps else "")


def _time(screen: Screen, report: Fields) -> None:
    if len(report["jobs"]) > 1:
        screen.heading("Jobs (a typical step of each)")
        rows = [(job["job"] or "no job label", f"{job['captures']:,}", *_times(job["step"])) for job in report["jobs"]]
        screen.table(("Job", "Captures", *_RANK_COLUMNS.values()), rows)
    elif report["jobs"] and whole_ns(time := (job := report["jobs"][0])["step"] or job["time"]):
        whole = whole_ns(time)
        screen.heading("A typical step" if job["step"] else "Device time")
        rows = [
            (label, duration(time[name]), percent(time[name], whole), screen.bar(time[name], whole))
            for name, label in _PARTS.items()
        ]
        screen.table(("Part", "Time", "Share", ""), rows, left=(0, 3))


def _times(time: Fields | None) -> list[str]:
    if not time:
        return [""] * len(_RANK_COLUMNS)
    known = time.keys() if whole_ns(time) else ("duration_ns",)
    return [duration(time[name]) if name in known else "" for name in _RANK_COLUMNS]


def _totals(screen: Screen, title: str, header: Row, totals: Sequence[Fields], name: str) -> None:
    if not totals:
        return
    all_ns, rest = sum(each["total_ns"] for each in totals), totals[SHOWN_ROWS:]
    if len(rest) > 1:
        others = {key: sum(each[key] for each in rest) for key in ("count", "total_ns")}
        totals = [*totals[:SHOWN_ROWS], others | {name: f"({len(rest):,} more)"}]
    rows = [
        (
            *(each[name], f"{each['count']:,}", duration(each["total_ns"]), percent(each["total_ns"], all_ns)),
            *(duration(each["total_ns"] / (each["count"] or 1)), each.get("bound") or ""),
        )
        for each in totals
    ]
    screen.heading(title)
    screen.table((*header, "Total", "Share", "Mean", "Bound by"), rows, left=(0, 5))


def _operators(screen: Screen, report: Fields) -> None:
    over = " (over all captures)" * (len(report["captures"]) > 1)
    _totals(screen, f"Operators{over}", ("Operator", "Runs"), report["operators"], "op_type")
    _totals(screen, "Collectives (with their waits)", ("Collective", "Runs"), report["collectives"], "op_type")


def _host(screen: Screen, report: Fields) -> None:
    if launches := report["launches"]:
        total, rest = sum(each["count"] for each in launches), launches[SHOWN_ROWS:]
        counts = [(each["op_type"], each["count"]) for each in launches[:SHOWN_ROWS]]
        counts += [(f"({len(rest):,} more)", sum(each["count"] for each in rest))] * bool(rest)
        screen.heading("Kernel launches on the host")
        screen.table(("Operator", "Launches", "Share"), [(name, f"{n:,}", percent(n, total)) for name, n in counts])
    _totals(screen, "ACL calls on the host", ("Call", "Calls"), report["host_calls"], "name")


def _ranks(screen: Screen, report: Fields) -> None:
    for job in report["jobs"][:SHOWN_ROWS]:
        # A rank with no whole step cannot stand beside those that have one, so then all show their whole time.
        ranks = _devices([capture for capture in report["captures"] if capture["job"] == job["job"]])
        by_step = all(each["step"] for _, each in ranks)
        times = [
            (name, each["step"] if by_step else each["time"] | {"duration_ns": whole_ns(each["time"])})
            for name, each in ranks
        ]
        if len(times) < 2:
            continue
        of_job = f" of {job['job'] or 'no job'}" * (len(report["jobs"]) > 1)
        screen.heading(f"Ranks{of_job} ({'a typical step' if by_step else 'the whole time'} of each)")
        first, *others = _RANK_COLUMNS.values()
        header = ("", first if by_step else "Whole", *others)
        if len(times) <= SHOWN_RANKS:
            screen.table(header, [(name, *_times(time)) for name, time in times])
        else:
            screen.table(header, _extremes(times))


def _devices(captures: Sequence[Fields]) -> list[tuple[str, Fields]]:
    """A row for each device or, if there is none, for each host that has steps."""
    names = [name_of(capture) for capture in captures]
    if len(set(names)) < len(names):
        names = [capture["capture"] for capture in captures]
    devices = [
        (name + f", device {device['device_id']}" * (len(capture["devices"]) > 1), device)
        for name, capture in zip(names, captures, strict=True)
        for device in capture["devices"]
    ]
    return devices or [(name, capture) for name, capture in zip(names, captures, strict=True) if capture["step"]]


def _extremes(times: Sequence[tuple[str, Fields]]) -> list[Row]:
    rows: list[Row] = [
        (f"median of {len(times):,}", *_times({key: median(time[key] for _, time in times) for key in _RANK_COLUMNS}))
    ]
    columns = {"compute_ns": "computing", "exposed_communication_ns": "exposed", "idle_ns": "idle"}
    for key, label in (columns if whole_ns(times[0][1]) else {"duration_ns": "time"}).items():
        ordered = sorted(times, key=lambda each: each[1][key])
        for word, (name, time) in (("most", ordered[-1]), ("least", ordered[0])):
            rows.append((f"{word} {label}: {name}", *_times(time)))
    return rows


def _size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


def _links(screen: Screen, report: Fields) -> None:
    if not report["links"]:
        return
    screen.heading("Links (speed is judged by transfers of 1 MiB or more)")
    rows: list[Row] = [
        (
            *(kind["link"] or "unknown", f"{kind['count']:,}", _size(kind["bytes"]), duration(kind["transfer_ns"])),
            "too small" if kind["gb_per_s"] is None else f"{kind['gb_per_s']:,.1f}",
        )
        for kind in report["links"]
    ]
    screen.table(("Link", "Transfers", "Moved", "Time", "GB/s"), rows)
    if len(pairs := slowest_pairs(report)) > 1 and pairs[0][0] > _EVEN:
        screen.paragraph(f"No pair of ranks is over {1 - _EVEN:.0%} slower than the median of its kind of link.", "  ")
    elif len(pairs) > 1:
        several = len(report["jobs"]) > 1
        rows = [
            (
                *((capture["job"] or "") * several, f"{name_of(capture)} with {peer_of(link)}", link["link"]),
                *(f"{link['gb_per_s']:,.1f}", f"{share:.0%}"),
            )
            for share, capture, link in pairs[:SHOWN_PAIRS]
        ]
        screen.line()
        screen.table(("Job", "Slowest pairs", "Link", "GB/s", "Of the median"), rows, left=(0, 1, 2))
