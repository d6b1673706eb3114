"""Jobs of several ranks as events, and the innocent things that can happen to one of their ranks."""

import json
import random
import subprocess
import sys
from collections import Counter

from cannstream.cluster.core import Cluster
from support.command import cannstream
from support.shared import KIT

SECOND = 10**9


def make(folder, seed=1, fault=None, ranks=8, steps=16):
    """Captures of a simulated training job. A hung job leaves no end markers."""
    flags = ["--ranks", ranks, "--steps", steps, "--seed", seed, *(["--fault", fault] if fault else [])]
    command = [sys.executable, KIT / "make_capture.py", "train", folder, *flags]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    if fault and fault.startswith("hang"):
        for marker in list(folder.rglob("end_info*")):
            marker.unlink()
    return folder


def replayed(folder):
    result = cannstream("replay", folder, "--types", "hccl_op,hccl_run,capture")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def judged(events):
    cluster = Cluster()
    for event in events:
        cluster.feed(event, 0)
    findings = cluster.finish(0)
    assert cluster.figures.collectives and not cluster.figures.skipped
    return findings


def named(findings):
    return sorted((finding["rule"], *finding["ranks"]) for finding in findings)


def launches(events):
    return [event for event in events if event["type"] == "hccl_op"]


def renumbered(events):
    counts = Counter()
    for event in events:
        if event["type"] == "hccl_op":
            key = event["capture"], event["group"]
            event = event | {"seq": counts[key]}
            counts[key] += 1
        yield event


def unmarked(events):
    return [event | {"clean": False} if event.get("state") == "ended" else event for event in events]


def split(events, rank):
    """One rank's collectives, its `began` and `ended`, and all other events."""
    own = [event for event in launches(events) if event["rank"] == rank]
    capture = own[0]["capture"]
    began, ended = (event for event in events if event["capture"] == capture and event["type"] == "capture")
    return own, began, ended, [event for event in events if event["capture"] != capture]


def began_later(events, rank, rng):
    own, began, ended, others = split(unmarked(events), rank)
    return [*others, began, *renumbered(own[rng.randrange(1, len(own) * 3 // 4) :]), ended]


def ended_cleanly(events, rank, rng):
    own, began, ended, others = split(events, rank)
    return [*unmarked(others), began, *own[: -rng.randrange(1, 40)], ended | {"clean": True}]


def daemon_down(events, rank, rng):
    own, began, _, others = split(events, rank)
    return [*unmarked(others), began, *own[: -rng.randrange(1, 40)]]


def daemon_behind(events, rank, rng):
    own, began, _, others = split(events, rank)
    sent = own[: -rng.randrange(1, 40)]
    beat = heartbeat(sent, quiet_seconds=3600, caught_up=False)
    return [*unmarked(others), began, *sent, beat]


def heartbeat(own, quiet_seconds, caught_up=True):
    common = {name: own[-1][name] for name in ("v", "node", "capture", "time_ns")}
    return common | {
        "type": "heartbeat",
        "id": own[0]["id"].partition("-")[0] + "-heartbeat",
        "rev": 1 + int(quiet_seconds * 1e6),
        "caught_up": caught_up,
        "quiet_ns": int(quiet_seconds * SECOND),
        "last_seqs": {event["group"]: event["seq"] for event in own},
    }


def clock_off(events, rank, rng):
    """By a constant, with a drift of 500 ppm, and set once by 20 ms."""
    own, began, ended, others = split(events, rank)
    offset = int(rng.choice([-1, 1]) * 10 ** rng.uniform(6, 11))
    set_at = rng.choice(own)["time_ns"]

    def moved(at):
        return at + offset + (at - began["time_ns"]) // 2000 + 20_000_000 * (at > set_at)

    return [*others, *(event | {"time_ns": moved(event["time_ns"])} for event in (began, *own, ended))]


def began_later_with_clock_off(events, rank, rng):
    return clock_off(began_later(events, rank, rng), rank, rng)


def data_lost(events, rank, rng):
    own, began, ended, others = split(unmarked(events), rank)
    start = rng.randrange(1, len(own))
    gone = own[start : start + rng.randrange(1, 60)]
    lost = began | {"id": began["id"] + "-lost", "state": "lost", "reason": "deleted"}
    if rng.random() < 0.7:
        lost |= {"time_ns": gone[0]["time_ns"], "end_ns": gone[-1]["time_ns"]}
    return [*others, began, lost, *renumbered(own[:start] + own[start + len(gone) :]), ended]


def send_and_receive(events, rank, rng):
    """Two ranks also pass data between them, and the receiver is left waiting."""
    ranks = launches(events)[0]["rank_size"]
    for who, name in ((rank, "hcom_receive_"), ((rank + 1) % ranks, "hcom_send_")):
        own, began, ended, others = split(unmarked(events), who)
        mixed = []
        for event in own[:-1] if who == rank else own:
            mixed.append(event)
            if rng.random() < 0.3 or event is own[-2]:
                pair = {"id": event["id"] + "p", "name": name, "op_type": name, "time_ns": event["time_ns"] + 1000}
                mixed.append(event | pair)
        events = [*others, began, *renumbered(mixed), ended]
    return events


def another_job(events, **changes):
    """The same group names, with other counts."""
    return [
        event
        | {"id": "b" + event["id"], "capture": event["capture"] + "B"}
        | ({"count": event["count"] * 2} if "count" in event else {})
        | changes
        for event in events
    ]


def two_labelled_jobs(events, rank, rng):
    """Each is profiled on ranks that the other is not, so that together they look like one whole group."""
    own, began, ended, others = split(events, rank)
    return [
        *(event | {"labels": {"job": "a"}} for event in others),
        *another_job([began, *own, ended], labels={"job": "b"}),
    ]


def two_unlabelled_jobs(events, rank, rng):
    own, began, ended, _ = split(events, rank)
    second = another_job(rng.choice([events, [began, *own, ended]]), **rng.choice([{}, {"node": "elsewhere"}]))
    later = rng.choice([0, 5 * SECOND, 3600 * SECOND])
    return [*events, *(event | {"time_ns": event["time_ns"] + later} for event in second)]


def repeated_and_revised(events, rank, rng):
    """In any order, with earlier revisions that were wrong, and collectives that were withdrawn."""
    own = split(events, rank)[0]
    wrong = [event | {"rev": 1, "count": 7, "seq": event["seq"] + rng.randrange(2)} for event in rng.sample(own, 10)]
    extra = own[-1] | {"id": own[-1]["id"] + "x", "seq": own[-1]["seq"] + 1, "rev": 1}
    withdrawal = {name: extra[name] for name in ("v", "type", "id", "node", "capture", "time_ns")}
    mixed = [*unmarked(events), *rng.sample(own, 20), *wrong, extra, withdrawal | {"rev": 2, "retracted": True}]
    rng.shuffle(mixed)
    return mixed


INNOCENT = (
    began_later,
    ended_cleanly,
    daemon_behind,
    daemon_down,
    clock_off,
    began_later_with_clock_off,
    data_lost,
    send_and_receive,
    two_labelled_jobs,
    two_unlabelled_jobs,
    repeated_and_revised,
)


def befallen(case, events, seed):
    """Each device time stays with its launch, wherever the case moves that."""
    times = {(event["capture"], event["launch_ns"]): event for event in events if event["type"] == "hccl_run"}
    carried = [
        event | {"timed": times.get((event["capture"], event["time_ns"]))} if event["type"] == "hccl_op" else event
        for event in events
        if event["type"] != "hccl_run"
    ]
    outcome = []
    for event in case(carried, seed % launches(events)[0]["rank_size"], random.Random(seed)):
        outcome.append({name: value for name, value in event.items() if name != "timed"})
        if timed := event.get("timed"):
            same = {name: event[name] for name in ("node", "capture", "labels", "seq") if name in event}
            outcome.append(timed | same | {"id": event["id"] + "-run", "launch_ns": event["time_ns"]})
    return outcome
