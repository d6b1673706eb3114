"""A window that is sought in captures holds what a whole replay has in it."""

import subprocess
import sys
from contextlib import closing

import orjson
import pytest
from click.testing import CliRunner

from cannstream.cli import commands
from cannstream.demo import records as r
from cannstream.demo.records import TaskType
from cannstream.demo.writer import CaptureWriter, Origin
from cannstream.errors import CommandError
from cannstream.service.excerpts import Excerpts
from cannstream.service.replay import search
from cannstream.views import selection
from cannstream.views.selection import DRAWN_TYPES, EventSelection, TimeRange, end_of
from support.engine import Collected, replayed
from support.shared import CASES, CORPUS, KIT, needs_shared
from support.traces import read_trace

T = Origin().stamp + 10**9
MS = 10**6
RECORDED = ("api", "task", "hccl_op", "run", "capture")


def extent(event):
    call = event.get("api", {})
    times = [event["time_ns"], end_of(event), call.get("begin_ns"), call.get("end_ns")]
    return min(filter(None, times)), max(filter(None, times))


def assert_windows_match(folder, shares=(0, 0.5, 0.97), length=0.03):
    """Windows begin at these shares of the events, and hold about `length` of them. Gives each one's events."""
    locations, _ = search([folder])
    whole = {event["id"]: event for each in locations for event in replayed(each.path, types=RECORDED).facts()}
    extents = {name: extent(event) for name, event in whole.items() if event["type"] != "capture"}
    firsts, windows = sorted(first for first, _ in extents.values()), []
    for share in shares:
        begin, end = (firsts[int(min(at, 1) * (len(firsts) - 1))] for at in (share, share + length))
        sought = Collected(types=RECORDED)
        with Excerpts(locations, sought.delivery) as excerpts:
            excerpts.send(begin, end + 1)
        assert (excerpts.failures, excerpts.covered[0]) == ([], firsts[0])
        outside = {name for name, (first, last) in extents.items() if first > end or last < begin}
        assert {event["id"]: event for event in sought.facts()} == {n: e for n, e in whole.items() if n not in outside}
        windows.append(sought)
    return windows


@needs_shared
@pytest.mark.parametrize("case", CASES)
def test_windows_of_the_corpus(case):
    assert_windows_match(CORPUS / case)


@needs_shared
@pytest.mark.parametrize("flags", ["--pp 1 --steps 2", "--pp 1 --serve --steps 3"])
def test_windows_of_a_job_of_several_ranks(tmp_path, flags):
    command = [sys.executable, KIT / "make_job.py", tmp_path / "job", "--tp", "2", "--dp", "1", *flags.split()]
    subprocess.run(command, check=True, capture_output=True)
    middle = assert_windows_match(tmp_path / "job")[1]
    assert len({run["capture"] for run in middle.settled("run", "task")}) == 2


def test_runs_keep_their_batch_when_the_wraps_lie_before_the_window(tmp_path):
    with CaptureWriter(tmp_path / "PROF") as capture:
        device = capture.device(slice_bytes=4 * 128, burst_bytes=1)
        for number, task in enumerate((1, 2, 0xFFF0, 0xFFFF) * 6):
            at = T + number * 10 * MS
            capture.add(r.task_track(at, TaskType.KERNEL_AIVEC, task, kernel=f"k{number}"))
            # The device is more than a batch behind, so time alone would mislead.
            device.add(r.run(at + 55 * MS, at + 56 * MS, task))
            if task == 0xFFFF:
                capture.add(r.task_track(at + 5, TaskType.FLIP_TASK, 0, batch=number // 4 + 1))
    [last] = assert_windows_match(capture.path, [0.97])
    assert [run["op_name"] for run in last.settled("run")] == ["k21", "k22", "k23"]


def test_what_crosses_the_ends_is_whole_and_nothing_else_is_sent(tmp_path):
    with CaptureWriter(tmp_path / "PROF") as capture:
        for number, (begin, end) in enumerate([(T, T + 9), (T + 100 * MS, T + 900 * MS)]):
            capture.add(r.span(r.LAUNCH, begin, end, "hcom_allReduce_"), r.span(r.MASTER, end - 5, end - 1, "Wait"))
            capture.add(r.task_track(end - 2, TaskType.NOTIFY_WAIT, number), r.hccl_op_info(end, "world", 8))
        capture.add(r.span(r.acl_call("aclrtMemcpy"), T + 50 * MS, T + 2000 * MS, thread=7))
        capture.add(r.task_track(T + 51 * MS, TaskType.MEMCPY_ASYNC, 0, stream=2, thread=7))
        capture.add(r.task_track(T + 500 * MS, TaskType.EVENT_RECORD, 0, stream=3, thread=8))
        capture.device().add(r.run(T + 20, T + 30, 0, stream=9), r.run(T + 10, T + 3000 * MS, 0))
    whole = replayed(capture.path).settled("task")
    at = next(task["time_ns"] for task in whole if task["thread_id"] == 8)
    sought = Collected(types=RECORDED)
    with Excerpts(search([capture.path])[0], sought.delivery) as excerpts:
        excerpts.send(at, at + 1)
    assert sought.settled("task") == whole[1:]
    assert [call["name"] for call in sought.settled("api")] == ["aclrtMemcpy", "hcom_allReduce_"]
    assert [op["seq"] for op in sought.settled("hccl_op")] == [1]
    assert [run["task"] for run in sought.settled("run")] == [whole[0]["id"]]


@needs_shared
def test_a_window_of_a_folder_has_the_steps_and_findings_of_its_events(tmp_path):
    locations, _ = search([CORPUS / "made-static-graph"])
    events = replayed(locations[0].path, types=DRAWN_TYPES).events
    (tmp_path / "events").write_bytes(b"".join(orjson.dumps(event) + b"\n" for event in events))
    origin = min(extent(event)[0] for event in events if event["type"] == "api")
    step = [event for event in events if event["type"] == "step"][-1]
    window = TimeRange(step["time_ns"] - origin + 1, step["duration_ns"])
    with closing(EventSelection(window)) as sought, closing(EventSelection(window)) as read:
        sought.add_captures(locations, analyze=None)
        read.add_events(str(tmp_path / "events"), None)
        assert sought.select() == read.select()
        ours, theirs = ([event["id"] for _, event in each.events()] for each in (sought, read))
    assert step["id"] in ours
    assert ours == theirs


@pytest.fixture
def marked_steps(tmp_path):
    with CaptureWriter(tmp_path / "job/PROF") as capture:
        for step in range(4):
            capture.add(r.task_track(T + step * MS, TaskType.MODEL_EXECUTE, step))
            capture.add(r.span(r.MODEL_EXECUTE, T + step * MS - 1, T + step * MS + 9, 1, request=step + 1))
    return capture.path


@pytest.mark.parametrize(
    ("flags", "steps", "is_told"),
    [("", 3, False), ("--length 1ms", 0, True), ("--length 1ms --analyze", 1, False), ("--no-analyze", 0, False)],
)
def test_large_captures_are_analyzed_on_request(marked_steps, tmp_path, monkeypatch, in_process, flags, steps, is_told):
    monkeypatch.setattr(selection, "MOST_ANALYZED_BYTES", 100)
    result = CliRunner().invoke(commands, ["trace", str(marked_steps), "-o", str(tmp_path / "out"), *flags.split()])
    drawn = [each for each in read_trace((tmp_path / "out").read_bytes()) if each.track == "steps"]
    assert (result.exit_code, len(drawn), "--analyze" in result.output) == (0, steps, is_told)


def test_a_capture_that_cannot_be_read_costs_only_itself(marked_steps, tmp_path, in_process):
    with CaptureWriter(tmp_path / "job/BROKEN") as broken:
        broken.add(r.task_track(T - 50 * MS, TaskType.EVENT_RECORD, 0))
    (broken.path / "host/host_start.log").write_text("")
    arguments = ["trace", str(tmp_path / "job"), "-o", str(tmp_path / "out"), "--length", "1us"]
    with pytest.raises(CommandError, match="lacks what could not be read"):
        CliRunner().invoke(commands, arguments, catch_exceptions=False)
    assert [each.name for each in read_trace((tmp_path / "out").read_bytes()) if each.category == "model"] == [
        "ModelExecute"
    ]
