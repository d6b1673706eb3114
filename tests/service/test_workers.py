"""`--workers`, through the real commands."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from cannstream import read
from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter, Origin
from cannstream.metrics.merge import Merger
from cannstream.service.assignment import CaptureAssigner
from support.command import cannstream, started, wait_for, winners
from support.corpus import assert_same, replayed, settled
from support.daemon import Daemon
from support.manual_time import ManualDaemon
from support.scrapes import samples

T = Origin().stamp


def begin(folder, count):
    return [CaptureWriter(folder / f"PROF_{number}") for number in range(count)]


def launch(captures, numbers):
    for capture in captures:
        for number in numbers:
            at = T + 100 * (number + 1)
            capture.add(r.task_track(at + 2, r.TaskType.KERNEL_AIVEC, number), r.node_basic_info(at + 1, "Add", "Add"))
            capture.add(r.span(r.LAUNCH, at, at + 5, "Add"))
        capture.flush_names()


def end(captures):
    for capture in captures:
        capture.close(T + 1_000_000)


def until_tasks(daemon, count):
    def sent():
        assert sum(event["type"] == "task" for event in winners(daemon.sent())) == count

    daemon.eventually(sent, pause=0.1)


def workers(daemon, count):
    return [int(pid) for pid in re.findall(r"worker \d+ is process (\d+)", daemon.log())[-count:]]


def captures_open_in(pid):
    return {name for link in Path(f"/proc/{pid}/fd").iterdir() for name in re.findall(r"PROF_\d", str(link.resolve()))}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_captures_are_spread_evenly_behind_one_scrape_and_outlive_changes_of_the_count(tmp_path):
    daemon = Daemon(tmp_path, "--workers", 2)
    captures = begin(daemon.watched, 8)
    launch(captures, range(5))
    with daemon:
        until_tasks(daemon, 40)
        first, second = map(captures_open_in, workers(daemon, 2))
        assert (len(first), len(second), len(first | second)) == (4, 4, 8)
        series = Counter((sample.name, *sorted(sample.labels.items())) for sample in samples(daemon.scrape()))
        assert set(series.values()) == {1}
        figures = [daemon.metric(name) for name in ("tasks_total", "captures", "sink_up", "build_info")]
        assert figures == [40, 8, 1, 1]
        daemon.eventually(lambda: assert_ready(daemon))
        assert daemon.metric("ready") == 1

        daemon.out.rename(rotated := tmp_path / "rotated")
        launch(captures, range(5, 10))
        until_tasks(daemon, 40)
        daemon.stop()
        assert re.search(r"stopped after .*\b80 task", daemon.log())

        # As if the clock had stepped back by an hour since the second worker last sent.
        ahead = time.time_ns() // 1000 + 3600 * 10**6
        (daemon.state / "revision.1").write_text(str(ahead))
        before = len(daemon.sent())
        for count, numbers in ((1, range(10, 15)), (3, range(15, 20))):
            daemon.arguments[-1] = count
            launch(captures, numbers)
            daemon.start()
            until_tasks(daemon, 8 * (numbers.stop - 5))
            if count == 3:
                end(captures)
                daemon.until_delivered(8)
            daemon.stop()
    assert min(json.loads(line)["rev"] for line in daemon.sent()[before:].splitlines()) > ahead
    assert_same(settled(rotated.read_bytes() + daemon.sent()), settled(replayed(daemon.watched)))


def assert_ready(daemon):
    assert daemon.probe("/readyz") == (200, "ok\n")


def test_only_captures_that_are_gone_are_forgotten(tmp_path):
    with ManualDaemon(tmp_path, workers=2) as daemon:
        launch(begin(daemon.watched, 4), range(3))
        daemon.advance(2)
        assert len(daemon.settled("task")) == 12
        daemon.stop()
        shutil.rmtree(daemon.watched / "PROF_0")
        daemon.start().advance(1)
        for number in (1, 2):
            (daemon.watched / f"PROF_{number}").rename(daemon.watched / f"moved_{number}")
        daemon.advance(15)
        assert daemon.metric("captures") == daemon.metric("captures", state="open") == 3
        daemon.stop()
    assert len(daemon.checkpoints()) == 3
    events = list(map(json.loads, daemon.sent().splitlines()))
    assert [event["capture"] for event in events if event.get("state") == "ended"] == ["PROF_0"]
    assert {event["capture"] for event in events} == {f"PROF_{number}" for number in range(4)}


def test_a_silent_worker_is_told_of_and_keeps_its_figures(tmp_path):
    daemon = Daemon(tmp_path, "--workers", 2)
    launch(begin(daemon.watched, 4), range(3))
    with daemon:
        until_tasks(daemon, 12)
        daemon.eventually(lambda: assert_ready(daemon))
        records, stuck = daemon.metric("records_read_total"), workers(daemon, 2)[1]
        os.kill(stuck, signal.SIGSTOP)
        # This scrape waits for the worker in vain, while the silence grows.
        assert daemon.metric("records_read_total") == records
        wait_for(lambda: "worker 1 has not been heard from" in daemon.probe("/readyz")[1])
        assert (daemon.metric("ready"), daemon.metric("records_read_total")) == (0, records)
        os.kill(stuck, signal.SIGCONT)
        daemon.eventually(lambda: assert_ready(daemon))
        daemon.stop()


def test_a_killed_worker_stops_the_daemon_and_a_killed_parent_leaves_no_worker(tmp_path):
    daemon = Daemon(tmp_path, "--workers", 2, "--drain-seconds", 1)
    captures = begin(daemon.watched, 4)
    launch(captures, range(300))
    with daemon:
        wait_for(daemon.sent)
        killed, other = workers(daemon, 2)
        os.kill(killed, signal.SIGKILL)
        assert daemon.process.wait(30) == 1
        assert f"worker 0 (process {killed}) was killed by signal 9" in daemon.log().splitlines()[-1]
        assert not is_running(other)

        end(captures)
        daemon.start()
        daemon.until_delivered(4)
        daemon.kill()
        wait_for(lambda: not any(map(is_running, workers(daemon, 2))), 10)
    assert_same(settled(daemon.out.read_bytes()), settled(replayed(daemon.watched)))


def test_replay_through_a_pipe_gives_whole_events_and_names_what_it_could_not_read(tmp_path):
    captures = begin(tmp_path, 5)
    launch(captures, range(1000))
    end(captures)
    (tmp_path / "PROF_1/host/info.json").write_text("{")
    one, three = (cannstream("replay", tmp_path, "--workers", count) for count in (1, 3))
    assert settled(three.stdout) == settled(one.stdout)
    assert len(three.stdout.splitlines()) == len(one.stdout.splitlines()) > 4000
    assert (three.returncode, three.stderr.splitlines()[-1]) == (1, one.stderr.splitlines()[-1])
    assert "4,000 task" in three.stderr


def test_nothing_is_written_after_the_half_event_of_a_killed_worker(tmp_path):
    captures = begin(tmp_path, 2)
    launch(captures, range(2000))
    end(captures)
    with started("replay", tmp_path, "--workers", 2, stdout=subprocess.PIPE) as process:
        pids = [int(process.stderr.readline().split()[-1]) for _ in captures]
        # Tasks come in a write that is far larger than the pipe, so their worker is in the middle of it.
        writer = next(event["capture"] for event in map(json.loads, process.stdout) if event["type"] == "task")
        os.kill(pids[int(writer[-1])], signal.SIGKILL)
        *whole, torn = process.stdout.read().split("\n")
        assert process.wait(30) == 1
    assert {json.loads(line)["capture"] for line in whole} == {writer}
    assert torn.count('{"v":') <= 1


def test_each_worker_has_its_own_producer(kafka, tmp_path):
    topic = kafka.create_topic(partitions=3)
    with Daemon(tmp_path, "--workers", 2, sink=kafka.url(topic)) as daemon:
        captures = begin(daemon.watched, 4)
        launch(captures, range(50))
        end(captures)
        daemon.until_delivered(4)
        daemon.eventually(lambda: assert_ready(daemon))
        daemon.stop()
    got = {event.id for event in read(kafka.url(topic), settled=True) if event.type == "task"}
    assert got == {key for key, event in settled(replayed(daemon.watched)).items() if event["type"] == "task"}
    assert len(got) == 200


def test_finished_captures_do_not_count_as_load():
    assigner = CaptureAssigner(2)
    owners = []
    for number in range(8):
        assigner.owner(f"old {number}", False)
        owners.append(assigner.owner(f"new {number}", True))
    assert Counter(owners) == {0: 4, 1: 4}
    for number in [number for number, owner in enumerate(owners) if owner == 1]:
        assigner.set_busy(f"new {number}", False)
    assert [assigner.owner(f"later {number}", True) for number in range(4)] == [1] * 4


def test_a_shared_counter_does_not_fall_when_one_worker_drops_it():
    def scrape(tasks, lag):
        counter = CounterMetricFamily("cannstream_tasks", "", labels=["capture"])
        gauge = GaugeMetricFamily("cannstream_lag_seconds", "", labels=["capture"])
        counter.add_metric(["other"], tasks)
        gauge.add_metric(["other"], lag)
        return [counter, gauge]

    merger = Merger()
    rounds = ([scrape(5, 1), scrape(7, 3)], [scrape(6, 1), []], [scrape(6, 1), scrape(2, 0)])
    merged = [[family.samples[0].value for family in merger.merge(scrapes)] for scrapes in rounds]
    assert merged == [[12, 3], [13, 1], [15, 1]]


def test_a_capture_that_replaces_another_stays_with_its_worker():
    assigner = CaptureAssigner(2)
    first = assigner.owner("old", True)
    assigner.gone("old")
    assert assigner.owner("new", True, "old") == first
    assert assigner.owner("beside", True, "unknown") != first
