"""What the daemon costs while no job writes."""

import os
import shutil
import time
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.daemons import cpu_seconds, resident_bytes, scratch_folder, series, started, until_sent
from benchmarks.node import Node, rewrite
from benchmarks.workload import Workload

OPEN_CAPTURES = 16


class Idle(NamedTuple):
    """What a daemon that has read all the captures itself then uses, with one scrape."""

    core_percent: float
    resident_bytes: int


def idle(broker, options):
    """An `Idle` for each installation. They run side by side on the same captures, since none keeps a core busy."""
    source = Workload("hccl-plain", 3).capture(options.cache)
    with scratch_folder(options) as scratch, ExitStack() as stack:
        for number in range(options.finished):
            target = scratch / "watched" / f"job{number}" / f"PROF_{number}"
            shutil.copytree(source, target, copy_function=os.link)
            rewrite(target / "host/info.json", pid=str(10_000 + number))
        for rank in Node(scratch / "watched/open", options, OPEN_CAPTURES).ranks:
            rank.write_round()
        daemons, capture_events = [], 2 * options.finished + OPEN_CAPTURES
        for side in options.installations:
            # The short expiry stands for the five minutes after which a finished capture's metrics go.
            arguments = "--watch", scratch / "watched", "--metrics-expiry-seconds", "1"
            sink = broker.url(broker.create_topic())
            daemons.append(stack.enter_context(started(side, scratch / side.name, *arguments, sink=sink)))
        for daemon in daemons:
            until_sent(daemon, "capture", capture_events, pause=1)
        before = None
        while before != (before := [series(daemon)['events_total{type="task"}'] for daemon in daemons]):
            # A capture is polled some 8 s after it finishes, which would count against the side that ends last.
            time.sleep(options.idle_seconds / 2)
        began, cpu_before = time.monotonic(), list(map(cpu_seconds, daemons))
        time.sleep(options.idle_seconds)
        results = []
        for daemon, before in zip(daemons, cpu_before, strict=True):
            # No open capture has ended meanwhile.
            until_sent(daemon, "capture", capture_events)
            percent = 100 * (cpu_seconds(daemon) - before) / (time.monotonic() - began)
            results.append(Idle(percent, resident_bytes(daemon)))
        return results
