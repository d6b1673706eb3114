"""Filters and sampling send exactly the part that was asked for, whatever comes late and wherever the daemon dies."""

import json
import os
import random
import shutil
from fnmatch import fnmatchcase

import pytest

from cannstream.engine import sampling
from support.command import cannstream
from support.engine import Live, replayed
from support.ranks import make
from support.shared import CORPUS, needs_shared
from support.tangles import START, arrive, write_tangle

BULK = ("task", "run", "api")
OTHERS = ("hccl_op", "hccl_run", "fusion_op", "capture", "step", "summary", "finding")
TYPES = ("task", "run", *OTHERS)


def capture_in(folder):
    return min(folder.rglob("host/info.json")).parents[1]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    path = capture_in(make(tmp_path_factory.mktemp("train") / "job", ranks=1, steps=19))
    return path, replayed(path, types=TYPES)


def ids(events):
    return {event["id"] for event in events}


def in_steps(whole, chosen):
    """The ids of the tasks launched in the chosen steps, and of their runs."""
    spans = [(step["time_ns"], step["end_ns"]) for step in whole.settled("step") if "index" in step and chosen(step)]
    tasks = ids(task for task in whole.settled("task") if any(a <= task["time_ns"] < b for a, b in spans))
    return tasks | ids(run for run in whole.settled("run") if run.get("task") in tasks)


@needs_shared
def test_filters_send_the_matching_tasks_with_their_runs_and_all_else(train):
    path, whole = train
    cut = replayed(path, types=TYPES, only_kinds=("compute",), only_operators=("matmul*", "nothing"))
    tasks = [
        task
        for task in whole.settled("task", kind="compute")
        if any(fnmatchcase(task["compute"].get(name, "").lower(), "matmul*") for name in ("op_name", "op_type"))
    ]
    assert cut.settled("task") == tasks != []
    wanted = ids(tasks)
    assert cut.settled("run") == [run for run in whole.settled("run") if run.get("task") in wanted] != []
    assert cut.settled(*OTHERS) == whole.settled(*OTHERS)
    assert not cut.counters.retractions["task"]


@needs_shared
def test_devices():
    path = capture_in(CORPUS / "made-train")
    whole = replayed(path)
    [device] = {task["device_id"] for task in whole.settled("task")}
    assert replayed(path, only_devices=(device,)).settled() == whole.settled()
    assert replayed(path, only_devices=(device + 1,)).settled() == whole.settled("api", *OTHERS)


@needs_shared
def test_only_the_named_rank_sends_tasks(tmp_path):
    job = make(tmp_path / "job", ranks=2, steps=2)
    assert "records no rank" in cannstream("replay", job, "--only-ranks", 1).stderr
    for rank, info in enumerate(sorted(job.rglob("host/info.json"))):
        info.write_text(json.dumps(json.loads(info.read_text()) | {"rank_id": rank}))
    done = cannstream("replay", job, "--only-ranks", " 1, 7,")
    events = [json.loads(line) for line in done.stdout.splitlines()]
    ranks = {event["capture"]: event["rank"] for event in events if event.get("state") == "began"}
    assert {ranks[event["capture"]] for event in events if event["type"] in BULK} == {1}
    assert {ranks[event["capture"]] for event in events if event["type"] == "hccl_op"} == {0, 1}
    refused = cannstream("replay", job, "--only-ranks", "1,x")
    assert refused.returncode == 2
    assert "'x' is not a whole number" in refused.stderr


@needs_shared
def test_sampled_steps_are_whole_through_small_windows_and_crashes(train):
    (path, whole), rng = train, random.Random(0)
    tasks = whole.settled("task")
    steps = [step for step in whole.settled("step") if "index" in step]
    # Windows that end among a step's opening launches are the hard case.
    ends = sorted(step["time_ns"] + rng.choice([1_000, 30_000]) for step in steps)
    with Live(path, sample_steps=3, types=("task", "run", "step")) as live:
        for end in ends:
            for _ in live.steps(live.engine.clock.stamp_at(end)):
                if rng.random() < 0.05:
                    live.save()
            live.save()
            if rng.random() < 0.3:
                live.crash()
        live.end()
    sent = ids(live.settled("task", "run"))
    assert in_steps(whole, lambda step: step["index"] % 3 == 0) <= sent
    late_others = in_steps(whole, lambda step: step["index"] % 3 and step["index"] > 12)
    assert len(late_others & sent) < len(late_others) / 50
    assert live.settled("step") == whole.settled("step")
    assert live.observed["task"] == len(tasks)


@needs_shared
def test_a_replay_sends_no_other_step_and_forgets_safely(train, monkeypatch):
    path, whole = train
    sent = ids(replayed(path, types=TYPES, sample_steps=4).settled("task", "run"))
    chosen = in_steps(whole, lambda step: step["index"] % 4 == 0)
    assert in_steps(whole, lambda step: True) & sent == chosen != set()
    monkeypatch.setattr(sampling, "MAX_EDGES", 2)
    assert chosen <= ids(replayed(path, types=TYPES, sample_steps=4).settled("task", "run"))


@needs_shared
@pytest.mark.parametrize("case", ["made-static-graph", "made-acl-graph"])
def test_a_graphs_runs_are_sampled_by_their_own_time_and_keep_their_tasks(case):
    path = capture_in(CORPUS / case)
    whole, cut = replayed(path), replayed(path, sample_steps=2)
    graph = ids(task for task in whole.settled("task") if "model_id" in task)
    runs = [run for run in cut.settled("run") if run.get("task") in graph]
    assert 0 < len(runs) < sum(run.get("task") in graph for run in whole.settled("run"))
    assert {run["task"] for run in runs} <= ids(cut.settled("task"))


@pytest.mark.parametrize(("seed", "kind"), [(0, "host"), (1, "compute"), (3, "host"), (4, "compute")])
def test_tasks_that_come_to_match_or_cease_to(tmp_path, seed, kind):
    rng, source, target = random.Random(seed), tmp_path / "source" / "PROF", tmp_path / "live" / "PROF"
    length = write_tangle(source, rng)
    arrivals = arrive(source, target, rng)
    next(arrivals)
    with Live(target, only_kinds=(kind,)) as live:
        live.step()
        live.save()
        for _ in arrivals:
            live.step(START + rng.randrange(length + 50))
            if rng.random() < 0.5:
                live.save()
            if rng.random() < 0.2:
                live.crash()
        live.end()
    assert live.settled("task") == replayed(source).settled("task", kind=kind)


@needs_shared
def test_a_task_that_ceased_to_match_while_the_daemon_was_dead_is_retracted(tmp_path):
    source, target = capture_in(CORPUS / "made-train"), tmp_path / "PROF"
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*api_event*", "*node_basic_info*", "device_*"))
    with Live(target, only_kinds=("host",), types=("task", "step")) as live:
        live.step(0)
        live.save()
        live.step()
        before = ids(live.settled("task"))
        shutil.copytree(source / "host" / "data", target / "host" / "data", dirs_exist_ok=True, copy_function=add_file)
        live.crash()
        live.end()
    assert ids(live.settled("task")) == ids(replayed(target).settled("task", kind="host"))
    assert before - ids(live.settled("task"))


def add_file(source, target):
    if not os.path.exists(target):
        shutil.copyfile(source, target)
