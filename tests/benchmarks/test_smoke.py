"""The benchmark still runs, and refuses a peer that did not do the work. No figure is judged here."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.shared import needs_shared

pytestmark = needs_shared

# What msprof finds in `train --steps 1`.
TASKS = 600
STAND_IN = """
import pathlib, sqlite3, sys
capture, tasks = pathlib.Path(sys.argv[1]), int(sys.argv[2])
assert [path.name for path in capture.iterdir()] == ["host"]
(capture / "host/sqlite").mkdir()  # Fails unless the copy is clean.
with sqlite3.connect(capture / "host/sqlite/runtime.db") as database:
    database.execute("CREATE TABLE HostTask (task_id)")
    database.executemany("INSERT INTO HostTask VALUES (?)", zip(range(tasks)))
"""


def benchmark(cache, script, tasks=0):
    peer = shlex.join([sys.executable, "-c", script, "{}", str(tasks)])
    options = ["--host-parse", peer, "--steps", "1", "--runs", "2", "--cache", cache]
    command = [sys.executable, Path(__file__).with_name("run.py"), *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=90)


def test_it_runs_both_sides_in_turn_and_reports(tmp_path):
    result = benchmark(tmp_path, STAND_IN, TASKS)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"run \d: ([\w ]+),", result.stderr) == ["msprof host parse", "cannstream"] * 2
    assert f"{TASKS} tasks" in result.stdout
    assert " cores, " in result.stdout
    for label in ("msprof host parse", "cannstream", "peer / cannstream"):
        assert re.search(rf"^{label}( +[\d.]+){{3}}$", result.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("script", "tasks", "said"),
    [
        ("raise SystemExit(3)", 0, "exited with status 3"),
        ("pass", 0, "left no tasks"),
        (STAND_IN, 5, "wrote 5 tasks"),
        (STAND_IN, TASKS - 1, "disagree"),
    ],
    ids=["fails", "idles", "stops-early", "drops-one"],
)
def test_no_figures_unless_the_peer_did_the_work(tmp_path, script, tasks, said):
    result = benchmark(tmp_path, script, tasks)
    assert result.returncode == 1
    assert said in result.stderr
    assert "peer / cannstream" not in result.stdout
