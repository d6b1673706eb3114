"""Starts the daemon, and reads what it has done and used."""

import os
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import BenchmarkError
from support.daemon import Daemon

PATIENCE_SECONDS = 240


@contextmanager
def scratch_folder(options):
    options.cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.cache) as folder:
        yield Path(folder)


@contextmanager
def started(folder, *arguments, sink):
    def ready():
        assert daemon.probe("/readyz")[0] == 200

    with Daemon(folder, *arguments, sink=sink) as daemon:
        daemon.eventually(ready, pause=0.1)
        yield daemon
        daemon.stop()


def cpu_seconds(daemon):
    """Of all its threads and workers."""
    workers = re.findall(r"worker \d+ is process (\d+)", daemon.log())
    ticks = 0
    for pid in (daemon.process.pid, *workers):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


def resident_bytes(daemon):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) * 1024


def series(daemon):
    found = re.findall(r"^cannstream_((?:events_total|sink_pending)\S*) (\S+)$", daemon.scrape().decode(), re.MULTILINE)
    return {name: float(value) for name, value in found}


def until_sent(daemon, event_type, count, pause=0.25):
    def sent():
        now = series(daemon)
        made = now.get(f'events_total{{type="{event_type}"}}', 0)
        assert made >= count, f"it sent {made:,.0f} of {count:,} {event_type} events"
        assert not now["sink_pending_bytes"], "the sink has not acknowledged all"
        return made

    if (made := daemon.eventually(sent, PATIENCE_SECONDS, pause)) != count:
        raise BenchmarkError(f"the daemon sent {made:,.0f} {event_type} events, and there are {count:,}")


def catch_up(folder, captures, tasks, *arguments, sink, pause=0.25):
    """Wall and CPU seconds from when a ready daemon is given finished captures until it has delivered their tasks."""
    with started(folder, *arguments, sink=sink) as daemon:
        began, cpu_before = time.monotonic(), cpu_seconds(daemon)
        lent = captures.rename(daemon.watched / captures.name)
        until_sent(daemon, "task", tasks, pause)
        used = time.monotonic() - began, cpu_seconds(daemon) - cpu_before
    lent.rename(captures)
    return used
