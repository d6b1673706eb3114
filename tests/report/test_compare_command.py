"""`cannstream compare` on simulated jobs and real captures."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from cannstream.cli import commands
from support.command import cannstream, started
from support.shared import CORPUS, KIT, needs_shared

pytestmark = [needs_shared, pytest.mark.usefixtures("in_process")]

SERVER = "--serve --tp 2 --steps 12"
EXPERTS = "--moe --tp 1 --pp 2 --dp 1 --steps 4"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")

    def make(flags):
        if not (out := folder / flags.replace(" ", "")).exists():
            subprocess.run([sys.executable, KIT / "make_job.py", out, *flags.split()], check=True)
        return out

    return make


def comparison(*arguments):
    result = CliRunner().invoke(commands, ["compare", "--json", *map(str, arguments)], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.mark.parametrize(("layout", "op_type"), [(SERVER, "PagedAttention"), (EXPERTS, "SwiGlu")])
def test_among_varying_loads_only_the_slower_operator_is_found(made, layout, op_type):
    [change] = comparison(made(layout), made(f"{layout} --seed 2 --slower {op_type}:1.15"))["changes"]
    assert change["op_type"] == op_type
    assert change["after_ns"] / change["before_ns"] == pytest.approx(1.15, rel=0.02)


def test_a_slower_step_fails_only_above_the_limit(made, tmp_path):
    before, after = made(SERVER), made(f"{SERVER} --seed 2 --fault slow-host:1:0")
    events = cannstream("replay", after, "--types", "summary,step").stdout
    failed = cannstream("compare", before, "-", "--fail-above", 50, "--html", tmp_path / "page.html", input=events)
    [line] = failed.stderr.splitlines()
    assert failed.returncode == 1
    assert "above the 50% allowed" in line
    assert "idle time on rank 1" in failed.stdout
    assert "Idle time on rank 1" in (tmp_path / "page.html").read_text()
    assert comparison(before, after, "--fail-above", 500)["slowdown_percent"] > 50


def test_a_host_that_launches_in_bursts_is_no_faster_for_lacking_device_logs(made, tmp_path):
    cannstream("replay", made(SERVER), "--types", "step", "--sink", tmp_path / "steps")
    found = comparison(tmp_path / "steps", made(SERVER))
    assert found["slowdown_percent"] == 0
    assert found["step_ns"]["before"] == pytest.approx(found["step_ns"]["after"], rel=0.1)


def test_the_page_is_written_though_nobody_reads_the_text(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with started("compare", *[CORPUS / "real-910b-eye"] * 2, "--html", tmp_path / "page.html", stdout=writer) as job:
        os.close(writer)
        job.wait(60)
    assert "No operator or link changed" in (tmp_path / "page.html").read_text()


def test_a_real_capture_is_compared_call_by_call():
    found = comparison(*[CORPUS / "real-910b-torch-add"] * 2, "--fail-above", 0)
    assert (found["changes"], found["per"], found["step_ns"]) == ([], "capture", {"before": None, "after": None})


@pytest.mark.parametrize(("after", "status", "words"), [("/dev/null", 1, "has no summary"), ("-", 2, "only one of")])
def test_bad_sources_get_one_line(after, status, words):
    result = cannstream("compare", "-", after, input="")
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (status, "")
    assert words in line
