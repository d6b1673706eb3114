"""Today's daemon takes over a capture from the checkpoint and the events that 0.1.0 left part-way through it."""

import gzip
import hashlib
import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from cannstream.demo.writer import Origin, Process
from release.job import CHECKPOINT_STEP, NODE, STEPS, TASKS_IN_A_STEP, step_begins, steps_with_runs, write_job
from release.surface import STORED, released
from support.command import cannstream, winners
from support.daemon import Daemon

SENT_UNTIL = {
    "task": Origin().wall_ns(step_begins(CHECKPOINT_STEP + 1)),
    "run": Origin().wall_ns(step_begins(steps_with_runs(CHECKPOINT_STEP))),
}
FIELDS = {fact.split()[0] for fact in released("events")}
# What tells a fact from the others of its type.
CONTENT = {
    "step": ("time_ns", "end_ns"),
    "hccl_op": ("time_ns", "group", "seq", "count"),
    "hccl_run": ("time_ns", "duration_ns", "group", "seq"),
    "task": ("time_ns", "kind", "stream_id", "task_id"),
    "run": ("time_ns", "duration_ns", "kind", "op_name", "stream_id", "task_id"),
}

# Killed, it had sent more than its checkpoint says.
SITUATIONS = ("stopped", "killed")


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    result = cannstream("replay", write_job(tmp_path_factory.mktemp("whole")), "--node", NODE)
    assert result.returncode == 0, result.stderr
    events = winners(result.stdout)
    counts = Counter(event["type"] for event in events)
    assert counts["task"] == counts["run"] == STEPS * TASKS_IN_A_STEP
    assert counts["hccl_op"] == counts["hccl_run"] == STEPS
    assert counts["step"] >= STEPS - 2 and counts["finding"]
    return events


def checkpoint_name(capture):
    host = capture / "host"
    folder, log = host.stat(), (host / "host_start.log").stat()
    facts = (Process().hostname, Process().pid, Origin().stamp, folder.st_ino, log.st_mtime_ns)
    return hashlib.blake2b("\0".join(map(str, facts)).encode(), digest_size=8).hexdigest() + ".checkpoint"


def upgrade(folder, situation, aged):
    """The events that stand once today's daemon has finished the capture. It must go on from the checkpoint."""
    daemon = Daemon(folder, "--node", NODE)

    def delete_full_slices(step):
        if aged and step == CHECKPOINT_STEP // 2:
            markers = list(daemon.watched.glob("*/host/data/aging.*.done"))
            assert markers
            for marker in markers:
                marker.with_suffix("").unlink()
                marker.unlink()

    capture = write_job(daemon.watched, delete_full_slices)
    daemon.state.mkdir()
    shutil.copy(STORED / situation / "checkpoint", daemon.state / checkpoint_name(capture))
    shutil.copy(STORED / situation / "revision", daemon.state)
    old = gzip.decompress((STORED / situation / "events.json.gz").read_bytes())
    daemon.out.write_bytes(old)
    with daemon:
        daemon.until_delivered()
        assert daemon.metric("checkpoint_errors_total") == 0
        daemon.stop()

    assert daemon.sent().startswith(old)
    new = map(json.loads, daemon.sent()[len(old) :].splitlines())
    assert [event for event in new if event["time_ns"] < SENT_UNTIL.get(event["type"], 0)] == []
    return winners(daemon.sent())


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """All at once, since each mostly waits for its capture to count as ended."""
    cases = [(situation, aged) for situation in SITUATIONS for aged in (False, True)]
    with ThreadPoolExecutor(len(cases)) as pool:
        futures = {case: pool.submit(upgrade, tmp_path_factory.mktemp("upgrade"), *case) for case in cases}
    return lambda situation, aged=False: futures[situation, aged].result()


def as_released(path, value):
    """Without the fields added since, which the old events cannot have."""
    if isinstance(value, list):
        return [as_released(f"{path}[]", item) for item in value]
    if isinstance(value, dict) and (own := [name for name in value if f"{path}.{name}" in FIELDS]):
        return {name: as_released(f"{path}.{name}", value[name]) for name in own}
    return value


@pytest.mark.parametrize("situation", SITUATIONS)
def test_old_and_new_events_settle_to_a_replay(situation, replayed, upgraded):
    def comparable(events):
        return [as_released(event["type"], event) for event in events if event["type"] in FIELDS]

    assert comparable(upgraded(situation)) == comparable(replayed)


@pytest.mark.parametrize("situation", SITUATIONS)
def test_each_fact_stands_once_though_the_first_slices_are_gone(situation, replayed, upgraded):
    def facts(events):
        known = (event for event in events if event["type"] in CONTENT)
        return Counter((event["type"], *map(event.get, CONTENT[event["type"]])) for event in known)

    assert set(facts(replayed).values()) == {1}
    assert facts(upgraded(situation, aged=True)) == facts(replayed)
