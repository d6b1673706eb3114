"""Whatever goes wrong within one capture, and wherever, the others go on."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from cannstream.capture.discovery import Location
from cannstream.capture.folder import Folder
from cannstream.capture.info import CaptureError
from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter, Origin, Process
from cannstream.doctor import captures as doctor
from cannstream.engine.engine import Engine
from cannstream.engine.event_writer import EventWriter
from cannstream.engine.options import EventOptions
from cannstream.errors import CommandError
from cannstream.metrics.progress import Counters
from cannstream.service import allocation, replay, session, watchlist
from cannstream.sinks.base import ImmediateSink, SinkError
from cannstream.state import checkpoint
from cannstream.state.saver import CheckpointSaver
from support.command import environment, winners
from support.engine import replayed
from support.manual_time import ManualDaemon, ManualTime

T = Origin().stamp
ERRORS = [MemoryError, RecursionError, KeyError, OSError]
NESTED = "[" * 1000 + "]" * 1000


def launch(capture, number):
    at = T + 100 * (number + 1)
    capture.add(r.task_track(at + 2, r.TaskType.KERNEL_AIVEC, number), r.span(r.LAUNCH, at, at + 5, "Add"))
    capture.flush_names()
    return capture


def begin(folder):
    """The bad one comes first, wherever captures are taken in order."""
    return [launch(CaptureWriter(folder / name, Process(name=name)), 0) for name in ("BAD", "GOOD")]


def is_bad(value):
    match value:
        case Folder():
            return "BAD" in Path(f"/proc/self/fd/{value._descriptor}").readlink().parts
        case Engine():
            return value._info.process == "BAD"
        case Location() | checkpoint.Checkpoint():
            return value.name == "BAD"


def sabotage(monkeypatch, owner, name, error):
    """Make a function fail whenever it is given the bad capture. Returns a list that grows each time."""
    real, failures = getattr(owner, name), []

    def failing(*arguments, **options):
        if any(map(is_bad, arguments)):
            failures.append(name)
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)
    return failures


def held_under(folder):
    return [path for link in Path("/proc/self/fd").iterdir() if folder in (path := link.resolve()).parents]


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Folder, "subfolders"),
        (Location, "open_host"),
        *((watchlist, name) for name in ("read_info", "read_clock", "identified", "signature")),
        *((session, name) for name in ("Engine", "signature", "read_end_ns")),
        *((Engine, name) for name in ("start", "read", "advance", "end", "checkpoint", "close")),
        *((Engine, name) for name in ("from_the_start", "backlog_bytes")),
        (checkpoint, "dump"),
        (CheckpointSaver, "save_tombstone"),
    ],
)
def test_the_daemon_goes_on(tmp_path, monkeypatch, owner, name, error):
    failures = sabotage(monkeypatch, owner, name, error)
    with ManualDaemon(tmp_path, silence_seconds=4) as daemon:
        bad, good = begin(daemon.watched)
        daemon.advance(2)
        os.truncate(bad.path / "host/data/aging.compact.task_track.slice_0", 0)
        daemon.advance(8)
        daemon.stop()
        launch(bad, 1)
        daemon.start().advance(2)
        shutil.rmtree(bad.path)
        launch(good, 1).close()
        daemon.advance(12)
        assert daemon.settled(capture="GOOD") == replayed(good.path, types=daemon.event_options.types).settled()
        assert failures
        assert not held_under(bad.path)


@pytest.mark.parametrize("error", ERRORS)
def test_a_capture_that_failed_is_counted_and_tried_again(tmp_path, monkeypatch, error):
    with ManualDaemon(tmp_path) as daemon:
        bad, _ = begin(daemon.watched)
        with monkeypatch.context() as patch:
            sabotage(patch, watchlist, "read_info", error)
            daemon.advance(5)
        assert [daemon.metric("captures", state=state) for state in ("open", "unreadable")] == [1, 1]
        bad.close()
        daemon.advance(5)
        assert daemon.settled(capture="BAD") == replayed(bad.path, types=daemon.event_options.types).settled()
        assert (daemon.metric("capture_errors_total"), daemon.metric("captures", state="unreadable")) == (1, 0)


@pytest.mark.parametrize("error", ERRORS)
def test_one_that_cannot_be_forgotten_does_not_keep_the_others(tmp_path, monkeypatch, error):
    with ManualDaemon(tmp_path) as daemon:
        captures = begin(daemon.watched)
        daemon.advance(2)
        sabotage(monkeypatch, EventWriter, "__init__", error)
        for capture in captures:
            capture.path.rename(tmp_path / capture.path.name)
        daemon.advance(12)
        assert daemon.states(capture="GOOD") == ["began", "ended", "lost"]
        assert (len(daemon.checkpoints()), daemon.metric("checkpoint_errors_total")) == (1, 1)


@pytest.mark.parametrize("error", ERRORS)
def test_one_that_cannot_be_saved_at_the_stop_does_not_cost_the_others_their_checkpoints(tmp_path, monkeypatch, error):
    with ManualDaemon(tmp_path, drain_seconds=0) as daemon:
        begin(daemon.watched)
        daemon.advance(0.5)
        sabotage(monkeypatch, Engine, "checkpoint", error)
        daemon.stop()
        assert [checkpoint.load(file.read_bytes()).name for file in daemon.checkpoints()] == ["GOOD"]


def test_a_sink_that_fails_for_good_is_not_blamed_on_a_capture(tmp_path, monkeypatch):
    sabotage(monkeypatch, Engine, "advance", SinkError)
    with ManualDaemon(tmp_path) as daemon:
        begin(daemon.watched)
        with pytest.raises(SinkError):
            daemon.advance(2)


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Folder, "subfolders"),
        *((replay, name) for name in ("read_info", "identified", "Engine")),
        *((Engine, name) for name in ("read", "advance", "backlog_bytes", "end", "close")),
    ],
)
def test_replay_goes_on(tmp_path, monkeypatch, owner, name, error):
    _, good = begin(tmp_path)
    expected, events, time = replayed(good.path, types=EventOptions().types).settled(), [], ManualTime()
    monkeypatch.setattr(allocation, "tune", lambda: None)
    sabotage(monkeypatch, owner, name, error)
    sink = ImmediateSink(lambda chunk: events.extend(chunk.events))
    with pytest.raises(CommandError, match=r"cannot read .*BAD"):
        time.run(replay.replay([tmp_path], EventOptions(node="node"), sink, Counters(), lambda _: None))
    time.loop.close()
    assert [event for event in winners(b"\n".join(events)) if event["capture"] == "GOOD"] == expected


def test_replay_in_workers_goes_on(tmp_path):
    for name in ("BAD", "GOOD_1", "GOOD_2"):
        launch(CaptureWriter(tmp_path / name), 0)
    program = (
        "from cannstream.service import replay; from cannstream.cli import main; real = replay.identified\n"
        "replay.identified = lambda at, *rest: bytes(2**62) if at.name == 'BAD' else real(at, *rest); main()"
    )
    command = [sys.executable, "-c", program, "replay", tmp_path, "--workers", "2"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr.endswith("BAD: MemoryError\n")) == (1, True), done.stderr
    assert sorted(event["capture"] for event in winners(done.stdout) if event["type"] == "task") == ["GOOD_1", "GOOD_2"]


@pytest.mark.parametrize("error", [MemoryError, RecursionError, KeyError])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(Folder, "subfolders"), *((doctor, name) for name in ("read_info", "list_slices", "device_numbers", "ownership"))],
)
def test_the_doctor_goes_on(tmp_path, monkeypatch, owner, name, error):
    begin(tmp_path)
    sabotage(monkeypatch, owner, name, error)
    results = {result.text: result.details for result in doctor.check_captures([tmp_path], EventOptions())}
    (line,) = results["folders that give no events as they are: 1"]
    assert line.startswith(f"{tmp_path}/BAD: {error.__name__}")
    assert "1 readable: 1 at level 1" in results


def with_one_value_nested(value):
    """The JSON text of `value`, once for each value in it, with that one replaced."""
    yield NESTED
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            marked = value.copy()
            marked[key] = "@"
            yield from (json.dumps(marked).replace('"@"', text) for text in with_one_value_nested(value[key]))


def test_no_value_of_a_control_file_can_be_nested_too_deep(tmp_path):
    with launch(CaptureWriter(tmp_path / "PROF"), 0) as capture:
        capture.device().add(r.run(T + 200, T + 230, 0))
    files = [file for file in capture.path.glob("*/*") if file.is_file() and file.read_bytes().startswith(b"{")]
    assert len(files) == 8
    for file in files:
        sound = file.read_text()
        for text in with_one_value_nested(json.loads(sound)):
            file.write_text(text)
            with suppress(CaptureError):
                assert len(replayed(capture.path).settled("task")) == 1
        file.write_text(sound)
    (capture.path / "host/info.json").write_text(f'{{"pid": {NESTED}, "CPU": [{{"Frequency": ""}}]}}')
    assert "pid" not in replayed(capture.path).settled("capture", state="began")[0]
