"""What the daemon does with captures and files that change under it."""

import json
import os
import shutil
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter, Origin
from support.command import winners
from support.daemon import Daemon

T = Origin().stamp


def launch(capture, number, *, span=True):
    at = T + 100 * (number + 1)
    capture.add(r.task_track(at + 2, r.TaskType.KERNEL_AIVEC, number), r.node_basic_info(at + 1, "Add", "Add"))
    if span:
        capture.add(r.span(r.LAUNCH, at, at + 5, "Add"))
    capture.flush_names()


def total(daemon, name, **labels):
    families = text_string_to_metric_families(urlopen(f"{daemon.url}/metrics").read().decode())
    samples = (sample for family in families for sample in family.samples if sample.name == f"cannstream_{name}")
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def until_tasks(daemon, count):
    def sent():
        tasks = [event for event in winners(daemon.sent()) if event["type"] == "task"]
        assert len(tasks) == count
        return tasks

    return daemon.eventually(sent)


def until_states(daemon, *states):
    def said():
        assert sorted(event["state"] for event in winners(daemon.sent()) if event["type"] == "capture") == sorted(
            states
        )

    daemon.eventually(said)


def test_a_rotated_file_is_followed_by_a_new_one(tmp_path):
    with Daemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        until_tasks(daemon, 1)
        daemon.out.rename(tmp_path / "rotated")
        launch(capture, 1)
        assert until_tasks(daemon, 1)[0]["task_id"] == 1


def test_a_control_file_that_changes_revises_tasks_and_counts_none_twice(tmp_path):
    with Daemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        until_tasks(daemon, 1)
        os.utime(capture.path / "host/info.json")
        (capture.path / "host/sample.json").write_text(json.dumps({"profLevel": "l0"}))

        def revised():
            assert until_tasks(daemon, 1)[0]["compute"]["block_num"] == 0

        daemon.eventually(revised)
        assert total(daemon, "tasks_total") == 1


def test_a_detail_whose_span_is_a_little_late_is_no_orphan(tmp_path):
    with Daemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0, span=False)
        launch(capture, 1, span=False)
        daemon.eventually(lambda: until_tasks(daemon, 2), pause=0.02)
        capture.add(r.span(r.LAUNCH, T + 100, T + 105, "Add"))
        capture.close()
        until_states(daemon, "began", "ended")
        assert total(daemon, "orphan_records_total") == 1


def test_a_capture_deleted_while_the_daemon_is_down_is_ended_and_forgotten(tmp_path):
    with Daemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        until_tasks(daemon, 1)
        daemon.stop()
        assert list(daemon.state.glob("*.checkpoint"))
        shutil.rmtree(capture.path)
        daemon.start()
        until_states(daemon, "began", "lost", "ended")

        def forgotten():
            assert not list(daemon.state.glob("*.checkpoint"))

        daemon.eventually(forgotten)


def test_zeros_that_are_filled_in_after_the_end_are_read(tmp_path):
    with CaptureWriter(tmp_path / "PROF", slice_bytes=640) as capture:
        for number in range(20):
            launch(capture, number)
    first = capture.path / "host/data/aging.compact.task_track.slice_0"
    whole = first.read_bytes()
    first.write_bytes(whole[:128] + bytes(128) + whole[256:])
    with Daemon(tmp_path) as daemon:
        capture.path.rename(daemon.watched / "PROF")
        until_states(daemon, "began", "lost", "ended")
        with (daemon.watched / first.relative_to(tmp_path)).open("r+b") as file:
            file.write(whole)
        until_tasks(daemon, 20)
        until_states(daemon, "began", "ended")


def test_a_capture_deleted_before_its_end_reports_that_records_may_be_lost(tmp_path):
    with Daemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        until_tasks(daemon, 1)
        shutil.rmtree(capture.path)
        until_states(daemon, "began", "lost", "ended")


def test_runs_are_sent_without_an_end_marker(tmp_path):
    with Daemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        (task,) = until_tasks(daemon, 1)
        capture.device().add(r.run(T + 200, T + 230, 0))
        capture.device().flush()

        def linked():
            assert [event["task"] for event in winners(daemon.sent()) if event["type"] == "run"] == [task["id"]]

        daemon.eventually(linked)
