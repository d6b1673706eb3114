"""What a daemon in a process of its own finds, and does, after kill -9."""

import json
import resource

import pytest

from cannstream.demo.eager import STEP_NS
from cannstream.demo.job import Job
from cannstream.state import checkpoint
from support.command import cannstream
from support.corpus import assert_all_match, assert_same, copy_cases, replayed, settled
from support.daemon import Daemon
from support.shared import CASES, needs_shared


def until_saved(daemon, captures=1, past=0):
    """Wait until each capture has a checkpoint that says all up to a later stamp than `past` was delivered."""

    def saved():
        found = [checkpoint.load(path.read_bytes()) for path in daemon.state.glob("*.checkpoint")]
        assert sum(one.publishing.watermark > past for one in found) == captures

    daemon.eventually(saved, pause=0.1)


def after_steps(job, steps):
    return job.origin.stamp + int(steps * STEP_NS)


def test_a_restart_repeats_only_what_came_after_the_checkpoint_and_mends_a_torn_line(tmp_path):
    with Daemon(tmp_path) as daemon:
        job = Job(daemon.watched, 2)
        job.advance(after_steps(job, 20.2))
        until_saved(daemon, 2, past=after_steps(job, 20))
        job.advance(after_steps(job, 21.2))
        daemon.kill()
        before = daemon.sent()
        with daemon.out.open("ab") as out:
            out.write(before[:50])
        job.stop(after_steps(job, 23))
        daemon.start().until_delivered(2)

    written = daemon.out.read_bytes()
    assert written.startswith(before)
    assert_same(settled(written), settled(replayed(daemon.watched)))
    earlier, later = settled(before), [json.loads(line) for line in written[len(before) :].splitlines()]
    assert sum(event["id"] in earlier for event in later) < len(earlier) / 10
    assert min(event["rev"] for event in later) > max(json.loads(line)["rev"] for line in before.splitlines())
    assert min(event["seq"] for event in later if event["type"] == "hccl_op" and "seq" in event) > 0


@needs_shared
def test_open_spans_names_batch_ids_and_seq_outlast_kills_in_the_middle_of_every_file(tmp_path):
    cases = [case for case in CASES if case.startswith("made-")]
    daemon = Daemon(tmp_path)
    want = settled(replayed(copy_cases(daemon.watched, cases)))
    slices = {path: path.read_bytes() for path in daemon.watched.glob("*/*/host/data/*.slice_*[0-9]")}
    markers = [*daemon.watched.glob("*/*/host/data/*.done"), *daemon.watched.glob("*/*/*/end_info*")]
    last = {path: path.read_bytes() for path in markers}
    for path in [*slices, *last]:
        path.unlink()

    def write_up_to(share):
        for path, data in slices.items():
            with path.open("ab") as file:
                file.write(data[file.tell() : int(len(data) * share)])

    def all_saved_anew(former):
        now = {path: checkpoint.load(path.read_bytes()) for path in daemon.state.glob("*.checkpoint")}
        assert len(now) == len(cases)
        assert all(saved.publishing.watermark and saved != former.get(path) for path, saved in now.items())
        return now

    with daemon:
        saved = {}
        for share in (0.37, 0.71):
            write_up_to(share)
            saved = daemon.eventually(lambda former=saved: all_saved_anew(former))
            daemon.restart()
        write_up_to(1)
        for path, data in last.items():
            path.write_bytes(data)
        daemon.until_delivered(len(cases))

    assert_same(settled(daemon.sent()), want)
    assert_all_match(daemon.sent(), cases)


def test_an_empty_zeroed_or_cut_checkpoint_costs_a_warning_and_a_reread(tmp_path):
    damages = [lambda data: b"", lambda data: bytes(len(data)), lambda data: data[: len(data) // 2]]
    with Daemon(tmp_path) as daemon:
        job = Job(daemon.watched, len(damages))
        job.advance(after_steps(job, 2.2))
        until_saved(daemon, len(damages), past=after_steps(job, 2))
        daemon.kill()
        paths = list(daemon.state.glob("*.checkpoint"))
        for path, damage in zip(paths, damages, strict=True):
            path.write_bytes(damage(path.read_bytes()))
        (daemon.state / "revision").write_bytes(bytes(17))
        before = daemon.sent()
        job.stop(after_steps(job, 3))
        daemon.start().until_delivered(len(damages))
        assert daemon.metric("checkpoint_errors_total") == len(damages)
        assert daemon.probe("/readyz")[0] == 200

    assert [daemon.log().count(f"cannot use checkpoint {path}") for path in paths] == [1] * len(damages)
    want = settled(replayed(daemon.watched))
    assert_same(settled(daemon.sent()), want)
    assert_same(settled(daemon.sent()[len(before) :]), want)


def forbid_writing():
    """Unlike a folder's mode, this holds for root too."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


@pytest.mark.parametrize(
    ("state", "before_start", "words"),
    [("file/state", None, "cannot use the state folder"), ("state", forbid_writing, "cannot write to the state")],
    ids=["cannot-be-made", "cannot-be-written"],
)
def test_an_unwritable_state_folder_fails_at_start(tmp_path, state, before_start, words):
    (tmp_path / "file").touch()
    folders = ["--watch", tmp_path, "--state-dir", tmp_path / state]
    result = cannstream("run", *folders, "--listen", "127.0.0.1:0", preexec_fn=before_start)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert words in line and str(tmp_path / state) in line and "--state-dir" in line


def test_a_second_daemon_fails_at_start_and_leaves_the_first_alone(tmp_path):
    with Daemon(tmp_path) as daemon:
        result = cannstream("run", *daemon.arguments)
        [line] = result.stderr.splitlines()
        assert result.returncode == 1
        assert f"another cannstream daemon is using the state folder {daemon.state}" in line
        job = Job(daemon.watched, 1)
        job.stop(after_steps(job, 1))
        daemon.until_delivered()
    assert_same(settled(daemon.sent()), settled(replayed(daemon.watched)))
