"""Makes the stored files. Run it only on the release that they are named for.

PYTHONPATH=tests python -m release.store surface events upgrades
"""

import gzip
import re
import sys
import tempfile
import time
from pathlib import Path

import cannstream
from release.job import CHECKPOINT_STEP, KILL_STEP, NODE, TASKS_IN_A_STEP, steps_with_runs, write_job
from release.surface import PARTS, STORED
from support.daemon import Daemon

TYPES = "task,hccl_op,fusion_op,run,hccl_run,capture,step,finding,heartbeat,api"


def _lines(sentences):
    facts, subjects = {}, {}
    for sentence in dict.fromkeys(sentences):
        subject, fact = re.split(
            r" (?=(?:is|has|takes|repeats|requires|defaults|accepts|answers|may)\b)", sentence, maxsplit=1
        )
        facts.setdefault(subject, []).append(fact)
    for subject, own in facts.items():
        subjects.setdefault("; ".join(own), []).append(subject)
    return [f"{', '.join(alike)}: {shared}" for shared, alike in subjects.items()]


def surface(folder):
    sections = []
    for name, part in PARTS.items():
        (folder / name).mkdir()
        sections.append("\n".join([f"[{name}]", *_lines(part(folder / name))]))
    (STORED / "surface.txt").write_text("\n\n".join(sections) + "\n")


def events(folder):
    for encoding in ("json", "msgpack"):
        _events(folder / encoding, encoding)


def _events(folder, encoding):
    flags = ["--node", NODE, "--label", "job=demo", "--encoding", encoding, "--types", TYPES, "--silence-seconds", 4]
    with Daemon(folder, *flags) as daemon:

        def interrupt(step):
            # The pause brings heartbeats, then an `ended` that the next steps withdraw.
            if step == 20:
                daemon.until_delivered(2)
            if step == 23:
                _until_sent(daemon, hccl_op=48)
                daemon.stop()

        write_job(daemon.watched, steps=24, rank=1, odd_step=22)
        write_job(daemon.watched, interrupt, steps=24)
    _keep(daemon.out, f"events.{encoding}")


def upgrades(folder):
    for situation in ("stopped", "killed"):
        _upgrade(folder / situation, situation)


def _upgrade(folder, situation):
    (STORED / situation).mkdir(exist_ok=True)
    with Daemon(folder, "--node", NODE) as daemon:

        def until_sent(step):
            _until_sent(daemon, task=(step + 1) * TASKS_IN_A_STEP, run=steps_with_runs(step) * TASKS_IN_A_STEP)

        def interrupt(step):
            if step == CHECKPOINT_STEP:
                until_sent(step)
                daemon.stop() if situation == "stopped" else time.sleep(3)
                (checkpoint,) = daemon.state.glob("*.checkpoint")
                (STORED / situation / "checkpoint").write_bytes(checkpoint.read_bytes())
            if step == KILL_STEP and situation == "killed":
                # The checkpoint above stands for one whose successor the kill prevented.
                until_sent(step)
                daemon.kill()

        write_job(daemon.watched, interrupt)
    (STORED / situation / "revision").write_bytes((daemon.state / "revision").read_bytes())
    _keep(daemon.out, f"{situation}/events.json")


def _until_sent(daemon, **counts):
    def sent():
        types = [event.type for event in cannstream.read(daemon.out, settled=True)]
        assert {name: types.count(name) for name in counts} == counts

    daemon.eventually(sent, pause=0.05)


def _keep(path, name):
    (STORED / f"{name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))


if __name__ == "__main__":
    for what in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            {"surface": surface, "events": events, "upgrades": upgrades}[what](Path(scratch))
