"""What the daemon does with captures and files that change under it."""

import json
import os
import shutil

from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter, Origin
from support.command import winners
from support.daemon import Daemon
from support.manual_time import ManualDaemon

T = Origin().stamp


def launch(capture, number, *, span=True):
    at = T + 100 * (number + 1)
    capture.add(r.task_track(at + 2, r.TaskType.KERNEL_AIVEC, number), r.node_basic_info(at + 1, "Add", "Add"))
    if span:
        capture.add(r.span(r.LAUNCH, at, at + 5, "Add"))
    capture.flush_names()


def tasks_soon(daemon, count):
    daemon.advance(2)
    tasks = daemon.settled("task")
    assert len(tasks) == count
    return tasks


def test_a_rotated_file_is_followed_by_a_new_one(tmp_path):
    def has_only(task_id):
        assert [event["task_id"] for event in winners(daemon.sent()) if event["type"] == "task"] == [task_id]

    with Daemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        daemon.eventually(lambda: has_only(0))
        daemon.out.rename(tmp_path / "rotated")
        launch(capture, 1)
        daemon.eventually(lambda: has_only(1))


def test_a_control_file_that_changes_revises_tasks_and_counts_none_twice(tmp_path):
    with ManualDaemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        tasks_soon(daemon, 1)
        os.utime(capture.path / "host/info.json")
        (capture.path / "host/sample.json").write_text(json.dumps({"profLevel": "l0"}))
        assert tasks_soon(daemon, 1)[0]["compute"]["block_num"] == 0
        assert daemon.metric("tasks_total") == 1


def test_a_detail_whose_span_is_a_little_late_is_no_orphan(tmp_path):
    with ManualDaemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0, span=False)
        launch(capture, 1, span=False)
        daemon.advance(1)
        assert len(daemon.settled("task")) == 2
        capture.add(r.span(r.LAUNCH, T + 100, T + 105, "Add"))
        capture.close()
        daemon.advance(5)
        assert daemon.states() == ["began", "ended"]
        assert daemon.metric("orphan_records_total") == 1


def test_a_capture_deleted_while_the_daemon_is_down_is_ended_and_forgotten(tmp_path):
    with ManualDaemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        tasks_soon(daemon, 1)
        daemon.stop()
        assert daemon.checkpoints()
        shutil.rmtree(capture.path)
        daemon.start().advance(9)
        assert daemon.states() == ["began"]
        daemon.advance(3)
        assert daemon.states() == ["began", "ended", "lost"]
        assert not daemon.checkpoints()


def test_zeros_that_are_filled_in_after_the_end_are_read(tmp_path):
    with CaptureWriter(tmp_path / "PROF", slice_bytes=640) as capture:
        for number in range(20):
            launch(capture, number)
    first = capture.path / "host/data/aging.compact.task_track.slice_0"
    whole = first.read_bytes()
    first.write_bytes(whole[:128] + bytes(128) + whole[256:])
    with ManualDaemon(tmp_path) as daemon:
        capture.path.rename(daemon.watched / "PROF")
        daemon.advance(5)
        assert daemon.states() == ["began", "ended", "lost"]
        with (daemon.watched / first.relative_to(tmp_path)).open("r+b") as file:
            file.write(whole)
        daemon.advance(5)
        tasks_soon(daemon, 20)
        assert daemon.states() == ["began", "ended"]


def test_a_capture_deleted_before_its_end_reports_that_records_may_be_lost(tmp_path):
    with ManualDaemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        tasks_soon(daemon, 1)
        shutil.rmtree(capture.path)
        daemon.advance(1)
        assert daemon.states() == ["began", "ended", "lost"]


def test_runs_are_sent_without_an_end_marker(tmp_path):
    with ManualDaemon(tmp_path) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        (task,) = tasks_soon(daemon, 1)
        capture.device().add(r.run(T + 200, T + 230, 0))
        capture.device().flush()
        daemon.advance(3)
        assert [event["task"] for event in daemon.settled("run")] == [task["id"]]
