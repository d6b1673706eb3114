"""`cannstream replay`: finished captures to the sink."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import uvloop

from cannstream.cli import common
from cannstream.cli.terminal import say, summary
from cannstream.cli.values import FilePath
from cannstream.metrics.progress import Totals


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=FilePath())
@common.sink_setting("-")
@common.event_settings
@common.workers_setting
@common.kafka_settings
@common.general_settings
def replay(paths: tuple[Path, ...], **values: Any) -> None:
    """Send the events of finished captures.

    Reads every capture at or under each PATH, and exits. A file sink is emptied first.
    """
    if values["workers"] > 1:
        _replay_in_workers(paths, values)
        return
    try:
        uvloop.run(_replay(paths, values))
    except asyncio.CancelledError:
        raise click.Abort from None


async def _replay(paths: tuple[Path, ...], values: dict[str, Any]) -> None:
    import cannstream.service.replay as pipeline

    began = time.monotonic()
    # Before the sink is opened, so that a mistyped path does not empty the output file.
    pipeline.find(paths)
    sink = common.chosen_sink(values, append=False)
    totals = Totals()
    try:
        with _progress(totals, values["sink"]) as on_progress:
            work = asyncio.create_task(pipeline.replay(paths, common.event_options(values), sink, totals, on_progress))
            common.on_stop_signal(work.cancel)
            await work
    finally:
        say(summary(totals, time.monotonic() - began))


def _replay_in_workers(paths: tuple[Path, ...], values: dict[str, Any]) -> None:
    from cannstream.service import worker_commands as commands
    from cannstream.service.replay import find

    began, totals = time.monotonic(), Totals()
    find(paths)
    options, sink = common.event_options(values), common.chosen_sink(values, append=False)
    progress = _progress(totals, values["sink"])
    try:
        if not commands.replay(values["workers"], paths, options, sink, totals=totals, progress=progress):
            raise click.Abort
    finally:
        say(summary(totals, time.monotonic() - began))


@contextmanager
def _progress(totals: Totals, sink: str) -> Iterator[Callable[[float], None]]:
    events_on_screen = sink == "-" and sys.stdout.isatty()
    if events_on_screen or not sys.stderr.isatty():
        yield lambda fraction: None
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("reading", total=1)
        yield lambda fraction: bar.update(task, completed=fraction, description=f"{totals.events.total():,} events")
