"""What the daemon costs while no job writes."""

import os
import shutil
import time

from benchmarks.daemons import cpu_seconds, resident_bytes, scratch_folder, series, started, until_sent
from benchmarks.node import Node, rewrite
from benchmarks.workload import Workload

OPEN_CAPTURES = 16


def idle(broker, options):
    """Percent of a core and resident bytes, over one scrape, of the daemon that read all the captures itself."""
    source, seconds = Workload("hccl-plain", 3).capture(options.cache), options.seconds * 4 / 3
    with scratch_folder(options) as scratch:
        for number in range(options.finished):
            target = scratch / "watched" / f"job{number}" / f"PROF_{number}"
            shutil.copytree(source, target, copy_function=os.link)
            rewrite(target / "host/info.json", pid=str(10_000 + number))
        for rank in Node(scratch / "watched/open", options, OPEN_CAPTURES).ranks:
            rank.write_round()
        # The short expiry stands for the five minutes after which a finished capture's metrics go.
        with started(scratch, "--metrics-expiry-seconds", "1", sink=broker.url(broker.create_topic())) as daemon:
            capture_events = 2 * options.finished + OPEN_CAPTURES
            until_sent(daemon, "capture", capture_events, pause=1)
            before = None
            while before != (before := series(daemon)['events_total{type="task"}']):
                time.sleep(seconds / 4)
            began, cpu_before = time.monotonic(), cpu_seconds(daemon)
            time.sleep(seconds)
            # No open capture has ended meanwhile.
            until_sent(daemon, "capture", capture_events)
            return 100 * (cpu_seconds(daemon) - cpu_before) / (time.monotonic() - began), resident_bytes(daemon)
