"""A daemon that sends no tasks or runs works at another pace, and comes to the same conclusions."""

import pytest
from prometheus_client import generate_latest

from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter, Origin
from cannstream.engine.engine import Engine
from cannstream.engine.options import EventOptions
from cannstream.events.table import DEFAULT_TYPES
from cannstream.metrics.workload import Workload
from cannstream.service.options import DaemonOptions
from support.manual_time import ManualDaemon
from support.scrapes import samples
from support.training import write_job

SUMMARIES_ONLY = ("summary", "step", "finding", "capture", "heartbeat")


def followed(folder, types):
    """The settled events, and the metrics that tell of the job and not of the daemon."""
    with ManualDaemon(folder, events=EventOptions(node="node", types=types)) as daemon:
        write_job(daemon.watched / "PROF", 40, after_step=lambda _: daemon.advance(0.5))
        daemon.advance(5)
        names = tuple(spec.name for group in Workload().counters for spec in group.specs)
        scraped = samples(generate_latest(daemon.daemons[0].metrics.registry))
        wanted = (each for each in scraped if each.name.startswith((*names, "cannstream_step", "cannstream_findings")))
        return daemon.settled(), {(each.name, *sorted(each.labels.items())): each.value for each in wanted}


def test_summaries_steps_findings_and_metrics_are_the_same_without_tasks_and_runs(tmp_path):
    events, metrics = followed(tmp_path / "few", SUMMARIES_ONLY)
    all_events, all_metrics = followed(tmp_path / "all", DEFAULT_TYPES)
    assert {event["type"] for event in events} == {"summary", "step", "finding", "capture"}
    assert events == [event for event in all_events if event["type"] in SUMMARIES_ONLY]
    assert {f"cannstream_{name}_total" for name in ("tasks", "device_seconds", "collectives")} < {k[0] for k in metrics}
    assert metrics == pytest.approx(all_metrics, rel=1e-12)


def test_summaries_keep_up_with_a_log_that_grows_a_little_at_a_time(tmp_path):
    delays = []

    def after_step(step):
        daemon.advance(0.5)
        if step >= 12:
            written_ns = daemon.settled("step")[0]["time_ns"] + step * 500_000_000
            delays.append(written_ns - daemon.settled("summary")[-1]["end_ns"])

    with ManualDaemon(tmp_path, events=EventOptions(types=SUMMARIES_ONLY)) as daemon:
        write_job(daemon.watched / "PROF", 24, marks_from=0, after_step=after_step)
    assert max(delays) <= 2 * 10**9


@pytest.mark.parametrize(("types", "checkpoints"), [(SUMMARIES_ONLY, 3), (DEFAULT_TYPES, 11)])
def test_checkpoints_are_further_apart(tmp_path, monkeypatch, types, checkpoints):
    checkpoint, times = Engine.checkpoint, []
    with ManualDaemon(tmp_path, events=EventOptions(types=types)) as daemon:
        monkeypatch.setattr(Engine, "checkpoint", lambda *given: times.append(daemon.time.now) or checkpoint(*given))
        capture = CaptureWriter(daemon.watched / "PROF")
        for number in range(64):
            capture.add(r.task_track(Origin().stamp + 250_000_000 * number, r.TaskType.KERNEL_AIVEC, number))
            capture.flush_names()
            daemon.advance(0.25)
    assert len([time for time in times if 3.5 < time < 15.5]) in (checkpoints, checkpoints + (types is DEFAULT_TYPES))


@pytest.mark.parametrize(
    ("types", "given", "settle_ms"), [(SUMMARIES_ONLY, None, 250), (SUMMARIES_ONLY, 0, 0), (DEFAULT_TYPES, None, 25)]
)
def test_tasks_wait_longer_for_their_records_unless_the_user_has_chosen(tmp_path, types, given, settle_ms):
    assert DaemonOptions((), tmp_path, settle_ms=given).intervals(types).settle_ms == settle_ms
