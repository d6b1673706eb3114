"""`cannstream trace`: a time window as a Perfetto trace."""

import logging
import os
import re
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from cannstream.cli import common
from cannstream.cli.terminal import say
from cannstream.cli.values import file_path, sink_target
from cannstream.errors import CommandError
from cannstream.events.text import counted

log = logging.getLogger(__name__)

_UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}


def duration_ns(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]*)?|\.[0-9]+) *(ns|us|ms|s|m|h)?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a length of time, such as 2, 1.5s, 200ms or 3m")
    return int(Decimal(match[1]) * _UNITS[match[2] or "s"])


def timestamp_ns(text: str) -> int:
    text = text.strip().upper()
    if re.fullmatch(r"[0-9]{18,19}", text):
        return int(text)
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither Unix nanoseconds nor a time such as 2026-09-21T14:13:20Z") from None
    if parsed.tzinfo is None:
        raise ValueError(f"{text!r} has no time zone; end it with Z or an offset such as +08:00")
    # A datetime stops at microseconds.
    finer = re.search(r"[.,][0-9]{6}([0-9]{1,3})", text)
    microseconds = (parsed - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)
    return microseconds * 1000 + (int(finer[1].ljust(3, "0")) if finer else 0)


@click.command()
@click.argument("source", type=sink_target)
@click.option("-o", "--output", type=file_path, metavar="FILE", required=True, help="The trace to write.")
@click.option("--start", type=duration_ns, metavar="DURATION", help="Begin this long after the first event, as in 90s.")
@click.option("--start-at", type=timestamp_ns, metavar="TIME", help="Begin at Unix nanoseconds or an ISO 8601 time.")
@click.option("--length", type=duration_ns, metavar="DURATION", help="As in 200ms.  [default: to the end]")
@click.option(
    "--analyze/--no-analyze",
    default=None,
    help="Go through whole captures for their steps and findings.  [default: up to 64 MiB, or with no window]",
)
@common.kafka_settings
@common.general_settings
def trace(
    source: str,
    output: Path,
    start: int | None,
    start_at: int | None,
    length: int | None,
    analyze: bool | None,
    **values: Any,
) -> None:
    """Write a time window as a Perfetto trace.

    SOURCE is a folder of captures, a file of events, - for standard input, or kafka://HOST:PORT/TOPIC.
    """
    from cannstream.service.replay import search
    from cannstream.views.selection import EventSelection, TimeRange
    from cannstream.views.timeline import write_trace

    if start is not None and start_at is not None:
        raise click.UsageError("give --start or --start-at, not both")
    if length == 0:
        raise click.UsageError("--length must be more than 0")
    if os.path.exists(source) and output.exists() and output.samefile(source):
        raise click.UsageError("the trace would overwrite its source")
    # Checked now, since reading can take minutes.
    if output.is_dir() or not output.parent.is_dir():
        raise click.UsageError(f"cannot write {output}: give a file in a folder that exists")
    window = TimeRange(start or 0, length) if start_at is None else TimeRange(start_at, length, absolute=True)
    failure = None
    with closing(EventSelection(window)) as selection:
        if source != "-" and os.path.isdir(source):
            locations, problems = search([Path(source)])
            for problem in problems + selection.add_captures(locations, analyze=analyze):
                log.error("%s", problem)
                failure = CommandError("the trace lacks what could not be read")
        else:
            selection.add_events(source, common.kafka_options(values))
        if selection.unplaced:
            log.warning("left out %s with impossible times", counted(selection.unplaced, "event"))
        begin_ns, number = selection.select()
        with output.open("wb") as file:
            write_trace(selection.events(), begin_ns, file)
    say(f"wrote {counted(number, 'event')} from {begin_ns} on to {output}; open it at https://ui.perfetto.dev")
    if selection.lacks_analysis:
        say("steps and findings need a pass over the whole of each capture; add --analyze to draw them")
    if failure:
        raise failure
