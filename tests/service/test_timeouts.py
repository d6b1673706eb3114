"""The service's own timeouts, on the manual clock."""

import asyncio
from contextlib import closing

import pytest

from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter, Origin
from cannstream.service import watchlist
from cannstream.service.replay import SINK_PATIENCE_SECONDS, unless_stalled
from cannstream.service.session import CLOCK_WAIT_SECONDS
from cannstream.sinks.base import ImmediateSink, SinkError
from support.manual_time import ManualDaemon, ManualTime


def launch(capture, number):
    capture.add(r.task_track(Origin().stamp + 100 * (number + 1), r.TaskType.KERNEL_AIVEC, number))
    capture.flush_names()
    return capture


def test_silence_counts_from_the_last_write_across_a_restart(tmp_path):
    with ManualDaemon(tmp_path) as daemon:
        launch(CaptureWriter(daemon.watched / "PROF"), 0)
        daemon.advance(400)
        daemon.stop()
        daemon.start().advance(195)
        assert daemon.states() == ["began"]
        daemon.advance(10)
        assert daemon.states() == ["began", "ended"]


def test_events_wait_a_while_for_start_info(tmp_path):
    with ManualDaemon(tmp_path) as daemon:
        launch(CaptureWriter(daemon.watched / "PROF", start_info=False), 0)
        daemon.advance(CLOCK_WAIT_SECONDS - 0.5)
        assert not daemon.sent()
        daemon.advance(1)
        assert daemon.states(clock="estimated") == ["began"]


def test_more_captures_than_may_be_open_are_all_read(tmp_path, monkeypatch):
    monkeypatch.setattr(watchlist, "MAX_OPEN", 2)
    with ManualDaemon(tmp_path) as daemon:
        captures = [CaptureWriter(daemon.watched / f"PROF_{number}") for number in range(5)]
        for number in range(2):
            for capture in captures:
                launch(capture, number)
            daemon.advance(15)
            assert len(daemon.settled("task")) == 5 * (number + 1)
            assert daemon.metric("captures", state="open") <= 2
            assert daemon.metric("captures") == 5


def test_replay_gives_up_only_on_a_sink_that_says_what_is_wrong():
    time, sink = ManualTime(), ImmediateSink(print)
    time.loop.call_later(100, setattr, sink.stats, "problem", "no broker")
    with closing(time.loop), pytest.raises(SinkError, match="no broker"):
        time.run(unless_stalled(asyncio.Event().wait, sink, time))
    assert time.now == pytest.approx(100 + SINK_PATIENCE_SECONDS, abs=2)
