"""How often a busy capture is read, and what a reading may publish."""

from collections import Counter
from itertools import pairwise

import pytest

from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter, Origin
from cannstream.engine.engine import Engine
from cannstream.engine.options import EventOptions
from cannstream.service.session import Session
from cannstream.service.watchlist import Watchlist
from support.manual_time import ManualDaemon
from support.training import write_job


def launch(capture, number):
    capture.add(r.task_track(Origin().stamp + 100 * (number + 1), r.TaskType.KERNEL_AIVEC, number))
    capture.flush_names()


def after_each_reading(monkeypatch, action):
    read = Engine.read

    def read_and_act(*arguments, **options):
        yield from read(*arguments, **options)
        action()

    monkeypatch.setattr(Engine, "read", read_and_act)


def polls_in_7_seconds(folder, monkeypatch, **options):
    with ManualDaemon(folder, **options) as daemon:
        capture, readings = CaptureWriter(daemon.watched / "PROF"), []
        after_each_reading(monkeypatch, lambda: readings.append(daemon.time.now))
        for number in range(40):
            launch(capture, number)
            daemon.advance(0.25)
        return len([time for time in readings if 2.25 < time < 9.25])


def test_analysis_brings_no_poll_forward(tmp_path, monkeypatch):
    assert polls_in_7_seconds(tmp_path, monkeypatch, poll_ms=500) == 14


@pytest.mark.parametrize(
    ("also", "poll_ms", "polls"),
    [("hccl_run", None, {7}), ("hccl_run", 130, {53, 54}), *((name, None, {53, 54}) for name in ("task", "hccl_op"))],
)
def test_polls_are_seldom_if_no_event_is_urgent_and_the_user_has_not_chosen(
    tmp_path, monkeypatch, also, poll_ms, polls
):
    events = EventOptions(types=("summary", "step", "finding", "capture", "heartbeat", also))
    assert polls_in_7_seconds(tmp_path, monkeypatch, events=events, poll_ms=poll_ms) in polls


def test_runs_bring_no_poll_forward(tmp_path, monkeypatch):
    with ManualDaemon(tmp_path, poll_ms=1000) as daemon:
        readings = []
        after_each_reading(monkeypatch, lambda: readings.append(daemon.time.now))
        write_job(daemon.watched / "PROF", after_step=lambda _: daemon.advance(0.5))
        assert daemon.settled("run")
        assert len([time for time in readings if 2.25 < time < 9.25]) == 7


def test_a_task_is_not_overdue_while_its_files_go_unread(tmp_path, monkeypatch):
    with ManualDaemon(tmp_path, poll_ms=1000, settle_ms=400) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        daemon.advance(1.9)
        launch(capture, 1_000)
        sent_at_readings = []

        def stall():
            sent_at_readings.append(len(daemon.settled("task")))
            daemon.time.now += 2

        after_each_reading(monkeypatch, stall)
        daemon.advance(8)
        assert sent_at_readings[:3] == [1, 1, 2]


def test_a_task_does_not_settle_while_its_files_go_unread(tmp_path, monkeypatch):
    with ManualDaemon(tmp_path, poll_ms=1000, settle_ms=400) as daemon:
        capture = CaptureWriter(daemon.watched / "PROF")
        launch(capture, 0)
        daemon.advance(1.9)
        launch(capture, 1_000)
        # As when other captures have long turns between this one's reading and its publishing.
        after_each_reading(monkeypatch, lambda: setattr(daemon.time, "now", daemon.time.now + 0.5))
        daemon.advance(0.8)
        assert len(daemon.settled("task")) == 1
        daemon.advance(1)
        assert len(daemon.settled("task")) == 2


def test_long_turns_hold_up_neither_housekeeping_nor_any_capture(tmp_path, monkeypatch):
    turn, update_metrics, turns, housekeeping = Session.turn, Watchlist.update_metrics, Counter(), []

    def long_turn(session):
        turn(session)
        turns[session] += 1
        daemon.time.now += 0.15

    with ManualDaemon(tmp_path) as daemon:
        for number in range(16):
            launch(CaptureWriter(daemon.watched / f"PROF_{number}"), 0)
        daemon.advance(1)
        monkeypatch.setattr(Session, "turn", long_turn)
        monkeypatch.setattr(
            Watchlist, "update_metrics", lambda own: housekeeping.append(daemon.time.now) or update_metrics(own)
        )
        daemon.advance(10)
    assert max(later - earlier for earlier, later in pairwise(housekeeping)) < 1
    assert len(turns) == 16
    assert max(turns.values()) - min(turns.values()) <= 1
