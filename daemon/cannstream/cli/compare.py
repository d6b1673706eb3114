"""`cannstream compare`: what changed between two runs."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from cannstream.cli import common
from cannstream.cli.report import check_page
from cannstream.cli.terminal import say
from cannstream.cli.values import Number, file_path, sink_target
from cannstream.errors import CommandError


@click.command()
@click.argument("before", type=sink_target)
@click.argument("after", type=sink_target)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, in place of the text.")
@click.option("--html", type=file_path, metavar="FILE", help="Also write a page that works offline.")
@click.option(
    "--fail-above",
    type=Number(float, 0, 1_000_000),
    metavar="PERCENT",
    help="Exit with status 1 if a step became slower by more than this, and beyond noise.",
)
@common.kafka_settings
@common.general_settings
def compare(before: str, after: str, as_json: bool, html: Path | None, fail_above: float | None, **values: Any) -> None:
    """Say what changed between two runs, largest first.

    BEFORE and AFTER are each a folder of captures, a file of events, - for standard input, or kafka://HOST:PORT/TOPIC.
    """
    from cannstream.report.compare.ranks import TYPES, gather
    from cannstream.report.compare.result import build_comparison
    from cannstream.report.compare.text import print_comparison
    from cannstream.report.sources import settled_events

    if before == after == "-":
        raise click.UsageError("only one of BEFORE and AFTER can be standard input")
    # Checked now, since reading can take minutes.
    if html:
        check_page(html, (before, after))
    runs, problems = [], list[str]()
    for source in (before, after):
        known = len(problems)
        runs.append(gather(settled_events([source], common.kafka_options(values), TYPES, problems)))
        if not runs[-1].captures:
            name = "standard input" if source == "-" else source
            raise CommandError(next(iter(problems[known:]), f"{name} has no summary, step or capture events"))
    comparison = build_comparison(*runs)
    comparison["notes"] += [f"Left out: {problem}." for problem in problems]
    # The page comes first, since a reader that closes the pipe ends the command.
    if html:
        from cannstream.report.page import comparison_page

        html.write_text(comparison_page(comparison), "utf-8", "backslashreplace")
    if as_json:
        print(json.dumps(comparison))
    else:
        print_comparison(comparison, sys.stdout)
    sys.stdout.flush()
    if fail_above is not None:
        _judge(comparison, fail_above)
    if problems:
        raise CommandError("the comparison lacks what could not be read")


def _judge(comparison: dict[str, Any], limit: float) -> None:
    percent = comparison["slowdown_percent"]
    what = "a step" if all(comparison["step_ns"].values()) else "the kernels"
    if percent is None:
        raise CommandError("--fail-above needs steps or device logs in both runs")
    if percent > limit:
        raise CommandError(f"{what} became {percent:g}% slower, which is beyond noise and above the {limit:g}% allowed")
    say(f"{what} did not become more than {limit:g}% slower beyond noise")
