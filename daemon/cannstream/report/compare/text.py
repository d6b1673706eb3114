"""A comparison for a terminal."""

from typing import TextIO

from cannstream.events.table import Fields
from cannstream.report.headlines import duration
from cannstream.report.text import Screen

SHOWN_CHANGES = 20


def print_comparison(comparison: Fields, file: TextIO) -> None:
    screen, changes = Screen(file), comparison["changes"][:SHOWN_CHANGES]
    for headline in comparison["headlines"]:
        screen.paragraph(headline, "* ")
    if changes:
        screen.heading(f"Changes (for one {comparison['per']} of one rank)")
        screen.table(("What", "Before", "After", "Change", ""), [_row(change) for change in changes])
        if more := len(comparison["changes"]) - len(changes):
            screen.paragraph(f"--json lists {more:,} more.", "  ")
    described = [change for change in changes if change["before_ns"] and change["after_ns"]]
    if described:
        screen.line()
    for change in described:
        screen.paragraph(f"{change['label']}: {change['detail']}.", "  ")
    if comparison["notes"]:
        screen.heading("Notes")
    for note in comparison["notes"]:
        screen.paragraph(note, "* ")


def _row(change: Fields) -> tuple[str, ...]:
    before_ns, after_ns = change["before_ns"], change["after_ns"]
    growth = ("+" if after_ns > before_ns else "-") + duration(abs(after_ns - before_ns))
    share = "new" if not before_ns else f"{after_ns / before_ns - 1:+,.0%}" if after_ns else "gone"
    return change["label"], duration(before_ns), duration(after_ns), growth, share
