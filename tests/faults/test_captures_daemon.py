"""Whole captures that misbehave under the real daemon."""

import os
import shutil
from pathlib import Path

import pytest

from cannstream.capture.folder import Folder
from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter, Origin
from support import floods
from support.daemon import Daemon
from support.manual_time import ManualDaemon

T = Origin().stamp


@pytest.fixture
def daemon(tmp_path):
    with ManualDaemon(tmp_path, silence_seconds=2) as daemon:
        yield daemon


def launch(capture, *numbers):
    capture.add(*(r.task_track(T + 100 * (number + 1), r.TaskType.KERNEL_AIVEC, number) for number in numbers))
    capture.flush_names()
    return capture


def events(daemon, name, event_type):
    return daemon.settled(event_type, capture=name)


def until_tasks(daemon, name, *numbers):
    daemon.advance(1.5)
    assert sorted(task["task_id"] for task in events(daemon, name, "task")) == list(numbers)


def until_ended(daemon, name, *clean):
    daemon.advance(4)
    assert [event["clean"] for event in daemon.settled(capture=name, state="ended")] == list(clean)


def test_a_deleted_capture_is_ended_and_let_go(daemon):
    capture = launch(CaptureWriter(daemon.watched / "deleted"), 0)
    until_tasks(daemon, "deleted", 0)
    shutil.rmtree(capture.path)
    until_ended(daemon, "deleted", False)
    held = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    assert not [path for path in held if path.startswith(str(capture.path))]


def test_a_renamed_capture_goes_on_under_its_first_name(daemon):
    capture = launch(CaptureWriter(daemon.watched / "before"), 0)
    until_tasks(daemon, "before", 0)
    moved = capture.path.rename(daemon.watched / "after")
    with (moved / "host/data/aging.compact.task_track.slice_0").open("ab") as file:
        file.write(r.task_track(T + 200, r.TaskType.KERNEL_AIVEC, 1).data)
    until_tasks(daemon, "before", 0, 1)
    assert not events(daemon, "after", "task")


def test_a_capture_made_again_under_the_same_name_is_read_from_its_start(daemon):
    capture = launch(CaptureWriter(daemon.watched / "again"), 5, 6)
    until_tasks(daemon, "again", 5, 6)
    shutil.rmtree(capture.path)
    launch(CaptureWriter(capture.path), 0, 1, 2)
    until_tasks(daemon, "again", 0, 1, 2, 5, 6)


def test_a_silent_capture_ends_and_wakes(daemon):
    capture = launch(CaptureWriter(daemon.watched / "silent"), 0)
    until_ended(daemon, "silent", False)
    launch(capture, 1).close()
    until_tasks(daemon, "silent", 0, 1)
    until_ended(daemon, "silent", True)


def test_aged_slices_show_in_the_metrics(daemon, tmp_path):
    with CaptureWriter(tmp_path / "aged", slice_bytes=64, storage_limit=256) as capture:
        launch(capture, *range(5))
    capture.path.rename(daemon.watched / "aged")
    until_ended(daemon, "aged", True)
    assert [event["reason"] for event in events(daemon, "aged", "capture") if event["state"] == "lost"] == ["deleted"]
    assert daemon.metric("losses_total", reason="deleted")


def test_links_fifos_and_bad_control_files_stop_no_other_capture(daemon, tmp_path):
    outside = launch(CaptureWriter(tmp_path / "outside"), 77).path
    (daemon.watched / "bad-link").symlink_to(outside)
    (daemon.watched / "bad-loop").symlink_to(daemon.watched)
    for number, part in enumerate(["host", "host/data", "host/info.json", "host/host_start.log"]):
        for kind in ("link", "fifo", "junk"):
            path = launch(CaptureWriter(tmp_path / "next"), 0).path
            (path / part).rename(tmp_path / f"{kind}{number}")
            if kind == "link":
                (path / part).symlink_to(outside / part)
            elif kind == "fifo":
                os.mkfifo(path / part)
            else:
                (path / part).write_bytes(b"[" * 100_000)
            path.rename(daemon.watched / f"bad-{kind}{number}")
    swapped = launch(CaptureWriter(daemon.watched / "swapped"), 0)
    until_tasks(daemon, "swapped", 0)
    (swapped.path / "host/data").rename(tmp_path / "former")
    (swapped.path / "host/data").symlink_to(outside / "host/data")
    launch(CaptureWriter(daemon.watched / "good"), 0).close()
    until_ended(daemon, "good", True)
    tasks = daemon.settled("task")
    assert not [task for task in tasks if task["task_id"] == 77 or task["capture"].startswith("bad")]
    until_tasks(daemon, "good", 0)


def test_a_device_is_not_opened():
    with Folder.open(Path("/dev")) as folder:
        assert folder.version("null") is None
        with pytest.raises(FileNotFoundError, match="not a plain file"):
            folder.read("null", 1)


def test_a_busy_capture_does_not_starve_another(tmp_path):
    with CaptureWriter(tmp_path / "busy") as busy:
        floods.launches(busy, 500_000)
    with Daemon(tmp_path) as daemon:
        busy.path.rename(daemon.watched / "busy")
        quiet = launch(CaptureWriter(tmp_path / "quiet"), 0)

        def has_sent(text):
            assert text in daemon.sent()

        daemon.eventually(lambda: has_sent(b'"busy"'), pause=0.01)
        quiet.path.rename(daemon.watched / "quiet")
        daemon.eventually(lambda: has_sent(b'"quiet"'))
        daemon.kill()
        assert daemon.sent().split(b'"quiet"')[0].count(b"\n") < 500_000
    daemon.out.unlink()
