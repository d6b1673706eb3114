"""A capture's labels on its events and metrics, through the real commands."""

import json
import re
import shutil
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from cannstream.capture.labels import PathPattern
from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter, Origin, Process
from cannstream.engine.options import EventOptions
from cannstream.events.types import job_of
from cannstream.metrics.progress import Counters
from cannstream.metrics.registry import Metrics
from cannstream.sinks.base import SinkStats
from support.command import cannstream, winners
from support.daemon import Daemon
from support.manual_time import ManualDaemon
from support.monitoring import needs_prometheus, promtool
from support.scrapes import samples

T = Origin().stamp
PATTERN = ("--path-pattern", "{namespace}/{job}/{pod_name}")
AWKWARD = 'a"b\\c{d}'


def capture_in(folder, pid):
    folder.mkdir(parents=True)
    capture = CaptureWriter(folder / "PROF", Process(pid, hostname="container"))
    capture.add(r.task_track(T + 2, r.TaskType.KERNEL_AIVEC, 0), r.span(r.LAUNCH, T + 1, T + 5, "Add"))
    capture.flush_names()
    return capture


@pytest.mark.parametrize("workers", [1, 2])
def test_events_and_series_have_them_and_replay_agrees(tmp_path, workers):
    arguments = (*PATTERN, "--label", "zone=west", "--node", "machine")
    daemon = Daemon(tmp_path, *arguments, "--workers", workers)
    for pid, namespace in enumerate(("team", AWKWARD)):
        capture = capture_in(daemon.watched / namespace / "llama/pod-0", pid)
        (capture.path.parent / "cannstream.labels").write_text(f"rank={pid}\nnamespace=forged\nzone=east")
        capture.close()
    with daemon:
        daemon.until_delivered(2)
        series = [sample for sample in samples(daemon.scrape()) if "capture" in sample.labels]
    events = winners(daemon.sent())
    shared = {"pod_name": "pod-0", "zone": "west"}
    for rank, namespace in enumerate(("team", AWKWARD)):
        own = shared | {"namespace": namespace, "rank": str(rank)}
        mine = [event for event in events if event["labels"] == own | {"job": "llama"}]
        assert len(mine) == len(events) / 2 and {event["node"] for event in mine} == {"machine"}
        assert [event["rank"] for event in mine if event.get("state") == "began"] == [rank]
        mine = [
            sample for sample in series if (own | {"job_id": f"{namespace}/llama"}).items() <= sample.labels.items()
        ]
        assert len(mine) == len(series) / 2
        assert [sample.value for sample in mine if sample.name == "cannstream_tasks_total"] == [1]
    assert winners(cannstream("replay", daemon.watched, *arguments).stdout) == events
    assert "sets 'namespace', which a job may not set here" in daemon.log()


def test_the_end_of_a_capture_that_went_while_the_daemon_was_down_has_them(tmp_path):
    with ManualDaemon(tmp_path, events=EventOptions(path_patterns=(PathPattern(PATTERN[1]),))) as daemon:
        capture_in(daemon.watched / "team/llama/pod-0", 1)
        daemon.advance(1)
        (began,) = daemon.settled(state="began")
        daemon.stop()
        shutil.rmtree(daemon.watched / "team")
        daemon.start().advance(12)
        assert daemon.settled(state="ended")[0]["labels"] == began["labels"] != {}


def test_the_operators_job_id_stands_and_makes_no_series_twice():
    shared, own = Metrics(Counters(), SinkStats(), {"job_id": "7"}), Metrics(Counters(), SinkStats(), {})
    for metrics, labels in ((shared, {}), (own, {"job_id": "7"})):
        for job in "ab":
            metrics.open_capture(job, "PROF", labels | {"job": job})
        lags = [
            sample.labels
            for sample in samples(generate_latest(metrics.registry))
            if sample.name == "cannstream_lag_seconds"
        ]
        assert lags == [{"capture": "PROF", "job_id": "7"}]


def test_namespaces_keep_jobs_apart():
    jobs = [{"job": "a"}, {"job": "a", "namespace": "x"}, {"job": "a", "namespace": "y"}, {"namespace": "x"}]
    assert list(map(job_of, jobs)) == ["a", "x/a", "y/a", ""]


@pytest.mark.parametrize(
    ("flag", "value", "said"),
    [
        ("--path-pattern", "{capture}", "taken by the metrics"),
        ("--path-pattern", "{Job}", "write {job}"),
        ("--path-pattern", "{pod-name}", "ASCII letters"),
        ("--labels-file-keys", "job,le", "taken by the metrics"),
    ],
)
def test_a_wrong_setting_is_refused(tmp_path, flag, value, said):
    result = cannstream("replay", tmp_path, flag, value)
    assert (result.returncode, said in result.stderr) == (2, True)


@needs_prometheus
def test_the_manuals_query_joins_with_npu_exporter(tmp_path):
    [query] = re.findall(r"```promql\n(.*?)```", (Path(__file__).parents[2] / "docs/labels.md").read_text(), re.DOTALL)
    pod = 'namespace="team",pod_name="p"'
    series = {
        f'npu_chip_info_utilization{{id="0",{pod}}}': "40",
        f'npu_chip_info_utilization{{id="1",{pod}}}': "60",
        'npu_chip_info_utilization{id="2",namespace="other",pod_name="p"}': "99",
        **{f'cannstream_lag_seconds{{capture="{rank}",job_id="team/a",{pod}}}': "0" for rank in (0, 1)},
    }
    test = {
        "input_series": [{"series": name, "values": value} for name, value in series.items()],
        "promql_expr_test": [{"expr": query, "exp_samples": [{"labels": '{job_id="team/a"}', "value": 50}]}],
    }
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": [{"interval": "1m", **test}]}))
    promtool("test", "rules", tmp_path / "test.yaml")
