"""A short run of the fuzzer, in a process of its own because of its caps, and what longer runs have found."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import cannstream
from cannstream.capture.dictionaries import Bookmark
from cannstream.capture.follow import Cursor
from cannstream.capture.info import Clock
from cannstream.state import checkpoint
from cannstream.state.checkpoint import Checkpoint, Publishing, Reading, Redo

HERE = Path(__file__).parent
READING = Reading(Clock(1, 1, 1.0))


@pytest.mark.parametrize(
    ("targets", "cases"),
    [(("records", "dictionaries", "controls"), 200), (("captures", "counters"), 3), (("checkpoints",), 25)],
)
def test_a_short_run_finds_nothing(targets, cases):
    command = [sys.executable, HERE / "fuzzer.py", f"--cases={cases}", *(f"--target={name}" for name in targets)]
    path = os.pathsep.join(map(str, (HERE.parent, Path(cannstream.__file__).parents[1])))
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert run.stdout.splitlines() == [f"{name}: {cases} cases, 0 failed" for name in targets], run.stderr


@pytest.mark.parametrize(
    "part",
    [
        {"reading": replace(READING, streams={"aging.compact.nothing": (Cursor(0, 0), [])})},
        {"reading": replace(READING, streams={"aging.api_event.data": (Cursor(0, 2**62), [])})},
        {"reading": replace(READING, bookmarks={"../x": Bookmark()})},
        {"reading": Reading(Clock(1, 1, float("nan")))},
        {"publishing": Publishing(marks=[])},
        {"publishing": Publishing(watermark=2**64 - 1)},
        {"publishing": Publishing(redo=[Redo(-5, 3, False)])},
    ],
)
def test_a_checkpoint_with_a_good_checksum_and_impossible_values_is_refused(part):
    sound = Checkpoint("PROF", "id", "controls", READING)
    assert checkpoint.load(checkpoint.dump(sound)) == sound
    with pytest.raises(checkpoint.CheckpointError, match="no capture can give"):
        checkpoint.load(checkpoint.dump(replace(sound, **part)))
