"""Steps, findings and collective times settle as `replay` gives them, however late, lost or wrong the records are."""

import random
import shutil
import struct
from collections import Counter
from functools import partial

import pytest

from cannstream.demo import records as r
from cannstream.demo.records import TaskType
from cannstream.demo.writer import CaptureWriter
from cannstream.engine import range_queue
from cannstream.state import journal
from support.engine import CONCLUSIONS, Live, replayed
from support.tangles import arrive
from support.training import MS, START, S, write_job

TRACKS = "host/data/aging.compact.task_track.slice_0"


def add_strays(file, offset, ahead):
    """Append copies of the last two records, with the stamp at this offset in each moved ahead."""
    strays = bytearray(file.read_bytes()[-128:])
    for at in (offset, 64 + offset):
        struct.pack_into("<q", strays, at, struct.unpack_from("<q", strays, at)[0] + ahead)
    with file.open("ab") as out:
        out.write(strays)


def follow(source, target, rng, crashes):
    arrivals = arrive(source, target, rng, pieces=60)
    next(arrivals)
    with Live(target) as live:
        live.ticks = partial(rng.choice, [0, 1, 2, 2])
        for _ in arrivals:
            for _ in live.steps() if rng.random() < 0.4 else ():
                if rng.random() < 3 * crashes:
                    live.save()
                if rng.random() < crashes:
                    live.crash()
                    break
            if rng.random() < 0.3:
                live.save()
        live.end()
    return live


@pytest.mark.parametrize("seed", range(16))
def test_files_that_lag_each_other_and_crashes_change_nothing(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(range_queue, "MAX_QUEUED_ROWS", rng.choice([10, 10**6]))
    source = write_job(tmp_path / "source/PROF", 30, marks_from=rng.choice([None, None, 0, 12]))
    live = follow(source, tmp_path / "live/PROF", rng, crashes=seed % 2 * 0.02)
    expected = replayed(source)
    assert {event["type"] for event in expected.facts()} >= set(CONCLUSIONS)
    assert live.facts() == expected.facts()
    assert live.counters.capture_errors == 0


def test_analyzers_wait_a_tick_so_that_a_record_that_is_a_little_late_revises_no_step(tmp_path):
    path = write_job(tmp_path / "PROF", marks_from=0)
    spans = path / "host/data/unaging.api_event.data.slice_0"
    whole = spans.read_bytes()
    spans.write_bytes(b"")
    with Live(path) as live:
        live.ticks = lambda: 1
        live.step()
        assert live.settled("task") and not live.settled(*CONCLUSIONS)
        spans.write_bytes(whole)
        live.step()
        live.step()
        assert len(live.settled("step", source="marks")) == 19
    assert live.counters.revisions["task"] > 0 == live.counters.revisions["step"] + live.counters.retractions["step"]


def test_steps_that_a_crashed_process_sent_from_first_drafts_are_retracted(tmp_path):
    path = write_job(tmp_path / "PROF", marks_from=0)
    spans = path / "host/data/unaging.api_event.data.slice_0"
    whole = spans.read_bytes()
    spans.write_bytes(b"")
    with Live(path) as live:
        live.step()
        assert live.settled("step", source="pattern")
        live.crash()
        spans.write_bytes(whole)
        live.end()
    assert live.settled("step") == live.settled("step", source="marks") == replayed(path).settled("step")


def test_a_capture_that_wakes_after_its_end_goes_on_as_if_it_had_not_ended(tmp_path):
    path, lives = tmp_path / "PROF", []

    def after_step(step):
        if step == 0:
            lives.append(Live(path))
        if step in (1, 4, 9):
            lives[0].end()

    write_job(path, after_step=after_step)
    with lives[0] as live:
        live.end()
    assert live.facts() == replayed(path).facts()


def test_a_capture_that_is_read_again_counts_nothing_twice(tmp_path):
    path = write_job(tmp_path / "PROF")
    with Live(path) as live:
        live.end()
        observed, events = live.observed.copy(), live.counters.events.copy()
        (path / TRACKS).write_bytes((path / TRACKS).read_bytes()[:-64])
        live.end()
    assert live.rereads == 1 and observed["step"] == 19 and observed["hccl_run"] == observed["hccl_op"] == 40
    assert live.observed - observed == live.counters.events - events == Counter(capture=1)


@pytest.mark.parametrize("keeps_journal", [True, False])
def test_reading_again_after_the_first_slices_aged_away_overwrites_no_other_step(tmp_path, keeps_journal):
    path = write_job(tmp_path / "PROF", 40, slice_bytes=6400)
    with Live(path) as live:
        first_checkpoint = live.saved
        live.end()
        before = {step["id"]: (step["time_ns"], step["end_ns"]) for step in live.settled("step")}
        for old in path.glob("host/data/aging.compact.task_track.slice_[01]*"):
            old.unlink()
        live.saved = first_checkpoint
        live.crash(keeps_journal=keeps_journal)
        sent = len(live.events)
        live.end()
    assert len(before) == 39 and sum(event["type"] == "step" for event in live.events[sent:]) > 20
    assert {step["id"]: (step["time_ns"], step["end_ns"]) for step in live.settled("step")} == before


def test_collectives_are_timed_though_their_slices_aged_away_before_the_device_log_came(tmp_path):
    source = write_job(tmp_path / "source/PROF", 40, slice_bytes=6400)
    path = shutil.copytree(source, tmp_path / "live/PROF", ignore=shutil.ignore_patterns("stars_soc*"))
    with Live(path) as live:
        live.step()
        live.save()
        for old in path.glob("host/data/aging.api_event.data.slice_[01]*"):
            old.unlink()
        live.crash()
        shutil.copytree(source / "device_0", path / "device_0", dirs_exist_ok=True)
        live.end()
    assert live.settled("hccl_run", "step") == replayed(source).settled("hccl_run", "step")
    assert not live.losses()


def test_no_step_spans_slices_that_were_deleted_before_they_were_analyzed(tmp_path):
    path = write_job(tmp_path / "PROF", 40, marks_from=0, slice_bytes=6400)
    with Live(path) as live:
        live.step(START + 2 * S)
        live.ticks = lambda: 0
        live.step()
        live.save()
        for old in path.glob("host/data/aging.compact.task_track.slice_[012]*"):
            old.unlink()
        live.crash()
        live.end()
    lengths = [step["duration_ns"] for step in live.settled("step")]
    assert set(lengths) == {500 * MS} and 15 < len(lengths) < 39
    assert ["before they were analyzed" in loss["detail"] for loss in live.losses()] == [True]


def test_a_stray_run_does_not_have_the_runs_after_it_sent_again_and_again(tmp_path):
    path, lives, log = tmp_path / "PROF", [], "device_0/data/stars_soc.data.0.slice_0"

    def after_step(step):
        if step == 0:
            add_strays(path / log, 8, 1800 * S)
            lives.append(Live(path))
        lives[0].step()

    write_job(path, 40, after_step=after_step)
    with lives[0] as live:
        assert live.counters.revisions["run"] < 50 < live.counters.events["run"]


def test_old_records_that_follow_a_pause_make_no_strays(tmp_path):
    def losses_after(*spans):
        capture.add(*(r.span(r.acl_call("aclrtFree"), START + begin, START + end) for begin, end in spans))
        capture.flush_names()
        return len(replayed(capture.path).losses())

    with CaptureWriter(tmp_path / "PROF") as capture:
        assert losses_after(*((S * number, S * number + 5) for number in range(1, 40)), (40 * S, 60 * S)) == 0
        assert losses_after((10, 20)) == 0
        assert losses_after((39 * S + 10, 39 * S + 20)) == 1
        capture.close(START + 61 * S)
        assert not replayed(capture.path).losses()


def test_a_journal_keeps_its_latest_ids_and_passes_over_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BYTES", 200)
    kept = journal.Journal(tmp_path / "journals/host")
    for position in range(100):
        kept.add(position, position + 1, [(f"step-{position}", "step", position)])
    with (tmp_path / "journals/host").open("ab") as file:
        file.write(b'\n[100,101,[["ste\xff')
    kept.add(101, 102, [("last", "step", 7)])
    emitted, forgotten_until = kept.read()
    assert list(emitted) == [*(f"step-{position}" for position in range(forgotten_until, 100)), "last"]
    assert 80 < forgotten_until < 95


@pytest.mark.parametrize("ahead", [60 * S, 1800 * S, 365 * 86400 * S])
@pytest.mark.parametrize("is_last_at_first", [False, True])
@pytest.mark.parametrize(
    ("file", "offset"),
    [
        (TRACKS, 16),
        ("host/data/aging.compact.node_basic_info.slice_0", 16),
        ("device_0/data/stars_soc.data.0.slice_0", 8),
    ],
)
def test_a_stamp_far_in_the_future_is_reported_and_ends_nothing(tmp_path, file, offset, ahead, is_last_at_first):
    path, lives = tmp_path / "PROF", []

    def after_step(step):
        if step == 4:
            add_strays(path / file, offset, ahead)
        if step == 0:
            lives.append(Live(path))
        if step != 4 or is_last_at_first:
            lives[0].step()
            lives[0].save()
        if step == 12:
            lives[0].crash()

    write_job(path, after_step=after_step)
    with lives[0] as live:
        assert len(live.losses()) == 1 and len(live.settled("step")) == 19
        assert live.engine.watermark < START + 11 * S
        live.end()
    clean = replayed(write_job(tmp_path / "clean/PROF"))
    assert live.facts() == replayed(path).facts()
    assert live.settled(*CONCLUSIONS) == clean.settled(*CONCLUSIONS)
    assert [(loss["reason"], "future" in loss["detail"]) for loss in live.losses()] == [("damaged", True)]


def test_a_stray_that_is_the_last_of_its_file_is_reported_by_the_end_marker(tmp_path):
    with CaptureWriter(tmp_path / "PROF") as capture:
        capture.add(*(r.task_track(START + task, TaskType.EVENT_RECORD, task) for task in range(30)))
        capture.add(r.task_track(START + 86400 * S, TaskType.EVENT_RECORD, 30))
    events = replayed(capture.path)
    assert (len(events.settled("task")), len(events.losses())) == (31, 1)


def test_a_few_records_after_a_long_pause_are_no_strays(tmp_path):
    with CaptureWriter(tmp_path / "PROF") as capture, Live(capture.path) as live:
        for task in range(20):
            capture.add(r.task_track(START + task + (task > 16) * task * 3600 * S, TaskType.EVENT_RECORD, task))
            capture.flush_names()
            live.step()
            assert len(live.settled("task")) == task + 1
        assert not live.losses() and not replayed(capture.path).losses()
