"""`cannstream run`: the daemon."""

import asyncio
import logging
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import platformdirs
import uvloop

from cannstream.cli import common
from cannstream.cli.settings import gather, setting, together
from cannstream.cli.terminal import summary
from cannstream.cli.values import FilePath, Number
from cannstream.errors import CommandError
from cannstream.service.options import DaemonOptions

if TYPE_CHECKING:
    from cannstream.state.folder import StateFolder

log = logging.getLogger(__name__)

_DEFAULTS = DaemonOptions(watch=(), state_dir=Path())
_YEAR_SECONDS = 365 * 86_400

# `doctor` takes these too.
settings = together(
    setting(
        "--watch",
        type=FilePath(),
        metavar="DIR",
        multiple=True,
        required=True,
        help="A folder under which jobs write captures, at any depth. Repeats.",
    ),
    setting(
        "--state-dir",
        type=FilePath(),
        metavar="DIR",
        default=lambda: platformdirs.user_state_path("cannstream"),
        show_default="the user's state folder",
        help="Where checkpoints are kept. One daemon to a folder.",
    ),
    common.listen_setting("127.0.0.1:9478"),
    common.sink_setting("-"),
    common.event_settings,
    setting(
        "--settle-ms",
        type=Number(int, 0, 60_000),
        default=_DEFAULTS.settle_ms,
        help="How long a task waits for the records that describe it.",
    ),
    setting(
        "--poll-ms",
        type=Number(int, 10, 1000),
        default=_DEFAULTS.poll_ms,
        help="How long passes between looks at a busy capture.",
    ),
    setting(
        "--silence-seconds",
        type=Number(float, 0.1, _YEAR_SECONDS),
        default=_DEFAULTS.silence_seconds,
        help="How long a capture with no end marker may be silent before it counts as ended.",
    ),
    setting(
        "--metrics-expiry-seconds",
        type=Number(float, 0, _YEAR_SECONDS),
        default=_DEFAULTS.metrics_expiry_seconds,
        help="How long a finished capture's metrics stay.",
    ),
    setting(
        "--drain-seconds",
        type=Number(float, 0, 3600),
        default=_DEFAULTS.drain_seconds,
        help="How long a stop waits for the sink.",
    ),
    common.workers_setting,
    common.kafka_settings,
    common.general_settings,
)


@click.command()
@settings
def run(**values: Any) -> None:
    """Follow captures while jobs write them.

    Runs until SIGTERM or SIGINT, and goes on from its checkpoints at the next start. A file sink is appended to.
    """
    if values["workers"] > 1:
        _run_workers(values)
    else:
        uvloop.run(_run(values))


async def _run(values: dict[str, Any]) -> None:
    stop = asyncio.Event()
    common.on_stop_signal(stop.set)

    from cannstream.service.daemon import Daemon

    began = time.monotonic()
    options = gather(DaemonOptions, values)
    state = _take_folders(options)
    sink = common.chosen_sink(values, append=True)
    daemon = Daemon(options, common.event_options(values), sink, state=state)
    with common.listening(values["listen"], daemon, sink):
        await daemon.run(stop)
    log.info("stopped after %s", summary(daemon.totals, time.monotonic() - began))


def _run_workers(values: dict[str, Any]) -> None:
    from cannstream.metrics.server import serve_registry
    from cannstream.service import worker_commands as commands

    began, listen = time.monotonic(), values["listen"]
    options = gather(DaemonOptions, values)
    state = _take_folders(options)
    totals = commands.run(
        values["workers"],
        options,
        common.event_options(values),
        common.chosen_sink(values, append=True),
        state=state,
        listening=lambda *served: common.announced(listen, serve_registry(listen.host, listen.port, *served)),
    )
    log.info("stopped after %s", summary(totals, time.monotonic() - began))


def _take_folders(options: DaemonOptions) -> "StateFolder":
    """Comes first, so that a mistyped path or a second daemon touches no sink and no port."""
    from cannstream.state.folder import StateFolder

    for folder in options.watch:
        try:
            os.scandir(folder).close()
        except OSError as error:
            raise CommandError(f"cannot watch {folder}: {error.strerror}") from None
    return StateFolder(options.state_dir)
