"""Kills the daemon and a real broker at random while a capture is written, and then judges what is on the topic.

    PYTHONPATH=tests python -m faults.chaos SOURCE EXPECTED [--kills 200] [--broker-kills 10] [--speed X] [--seed N]

SOURCE holds one finished capture, and EXPECTED is what msprof made of it. The seed fixes the order of the kills, the
pauses between them and where writes are torn. What each process is doing when it dies is up to the scheduler.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from support.corpus import replayed, settled
from support.daemon import Daemon
from support.kafka import Broker
from support.shared import CHECKED_TYPES, KIT, play


@dataclass
class Report:
    daemon_kills: int = 0
    broker_kills: int = 0
    kills_while_writing: int = 0
    # Kills before which the topic had grown since the kill before.
    kills_while_flowing: int = 0
    # The settled events of `replay`, of every type, and how the topic's differ from them.
    events: int = 0
    lost: int = 0
    extra: int = 0
    different: int = 0
    messages: int = 0
    # Messages that say what the last one with their id said, `rev` aside.
    repeated: int = 0
    tracebacks: int = 0
    check_status: int | None = None
    check_said: str = ""

    @property
    def passed(self):
        return self.check_status == 0 and not (self.lost or self.extra or self.different or self.tracebacks)


def run(folder, source, expected, *, kills, broker_kills, speed, seed, skew_ms=400):
    report, rng = Report(), random.Random(seed)
    broker_turns = set(rng.sample(range(1, kills), broker_kills))
    with Broker(folder / "kafka") as broker, ThreadPoolExecutor(1) as background:
        topic = broker.create_topic()
        flags = ["--torn", "--skew-ms", str(skew_ms), "--speed", str(speed), "--seed", str(seed)]
        with Daemon(folder, sink=broker.url(topic)) as daemon, play(source, daemon.watched, *flags) as player:
            try:
                daemon.eventually(lambda: _assert_flows(broker, topic))
                stored, restart = 0, None
                for turn in range(kills):
                    # Most lives are too short for a checkpoint, and some hold a few.
                    time.sleep(rng.uniform(0.1, 0.9) if rng.random() < 0.75 else rng.uniform(1.2, 2.5))
                    assert daemon.running, daemon.log()[-3000:]
                    before, stored = stored, broker.stored_bytes(topic)
                    report.kills_while_flowing += stored > before
                    report.kills_while_writing += player.poll() is None
                    if turn not in broker_turns:
                        daemon.restart()
                        report.daemon_kills += 1
                    if restart:
                        restart.result()
                    if turn in broker_turns:
                        broker.kill()
                        report.broker_kills += 1
                        restart = background.submit(broker.start)
                        # Half of the outages are outlasted by one daemon, and in the rest it is killed too.
                        if rng.random() < 0.5:
                            restart.result()
                if restart:
                    restart.result()
                assert player.wait() == 0
            finally:
                player.kill()
            daemon.until_delivered()
            report.tracebacks = daemon.log().count("Traceback")
        _judge(report, broker.lines(topic), source, expected)
    return report


def _assert_flows(broker, topic):
    assert broker.stored_bytes(topic), "nothing has reached the topic"


def _judge(report, lines, source, expected):
    command = [sys.executable, KIT / "check.py", expected, "--types", CHECKED_TYPES]
    checked = subprocess.run(command, input=lines, capture_output=True, check=False)
    report.check_status, report.check_said = checked.returncode, (checked.stdout + checked.stderr).decode().strip()
    got, want = settled(lines), settled(replayed(source))
    report.events, report.lost, report.extra = len(want), len(want.keys() - got.keys()), len(got.keys() - want.keys())
    report.different = sum(got[key] != want[key] for key in got.keys() & want.keys())
    last_said = {}
    for event in map(json.loads, lines.splitlines()):
        del event["rev"]
        said = hash(repr(event))
        report.messages += 1
        report.repeated += last_said.get(event["id"]) == said
        last_said[event["id"]] = said


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("expected", type=Path)
    parser.add_argument("--kills", type=int, default=200, help="in all")
    parser.add_argument("--broker-kills", type=int, default=10, help="how many of them are of the broker")
    parser.add_argument("--speed", type=float, default=0.05, help="slow enough that the writing outlasts the kills")
    parser.add_argument("--skew-ms", type=int, default=400, help="each file lags by up to this much")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder to work in, which is kept with its logs")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory(prefix="chaos-") as scratch:
        report = run(options.pop("keep") or Path(scratch), **options)
    print(json.dumps(asdict(report), indent=2))
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
