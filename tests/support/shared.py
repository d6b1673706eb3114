"""The reference captures and their tools, which live beside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
CORPUS = SHARED / "corpus"
KIT = SHARED / "kit"
CASES = sorted(path.parent.name for path in CORPUS.glob("*/expected.jsonl.gz"))
CHECKED_TYPES = "task,hccl_op,fusion_op,run"

needs_shared = pytest.mark.skipif(not CASES, reason="the reference captures are not in ../shared")


def check(case, json_lines, types=CHECKED_TYPES):
    """Compare events with what msprof made of the case."""
    command = [sys.executable, KIT / "check.py", CORPUS / case / "expected.jsonl.gz", "--types", types]
    return subprocess.run(command, input=json_lines, capture_output=True, check=False)


def assert_matches(case, json_lines, types=CHECKED_TYPES):
    result = check(case, json_lines, types)
    assert result.returncode == 0, f"{case}: {(result.stdout + result.stderr).decode()}"


def play(source, out, *flags):
    """Start writing the captures under `source` into `out`, as the collector would."""
    return subprocess.Popen([sys.executable, KIT / "play.py", source, out, *flags], stdout=subprocess.DEVNULL)
