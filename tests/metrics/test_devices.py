import random

import numpy as np
import pytest
from cannstream.metrics.devices import Cover
from prometheus_client import generate_latest

from cannstream.metrics import devices
from cannstream.metrics.progress import Counters
from cannstream.metrics.registry import Metrics
from cannstream.sinks.base import SinkStats
from support.scrapes import runs, series

S = 10**9
ADD = {"kind": "compute", "op_type": "Add"}
SEND = {"kind": "hccl", "op_name": "Memcpy"}
FIGURES = ("observed", "busy", "idle", "communication", "exposed_communication")


@pytest.fixture
def metrics():
    return Metrics(Counters(), SinkStats(), {})


def figures(metrics, *rows):
    metrics.open_capture("id", "job").observe(runs(*((begin * S, end * S, task) for begin, end, task in rows)))
    return [
        series(generate_latest(metrics.registry), f"device_{name}_seconds_total", "device")["0"] for name in FIGURES
    ]


def test_streams_overlap_and_waits_and_placeholders_are_no_work(metrics):
    assert figures(
        metrics,
        (10, 14, ADD),
        (12, 15, ADD),
        (13, 17, SEND),
        (17, 19, {"kind": "hccl", "op_name": "Notify_Wait", "task_type": "FFTS_PLUS"}),
        (13, 20, {"kind": "host", "task_type": "FFTS_PLUS", "covers_contexts": 1}),
        (10, 30, {"kind": "host", "task_type": "EVENT_WAIT"}),
    ) == [20, 7, 13, 6, 4]
    by_operator = series(generate_latest(metrics.registry), "device_seconds_total", "kind", "op_type")
    assert by_operator == {("compute", "Add"): 7, ("hccl", "unknown"): 4}


def test_a_counter_stands_still_when_a_long_run_covers_what_was_idle(metrics):
    assert figures(metrics, (10, 11, ADD), (15, 16, ADD))[:3] == [6, 2, 4]
    assert figures(metrics, (10, 17, ADD))[:3] == [7, 7, 4]
    assert figures(metrics, (27, 28, ADD))[:3] == [18, 8, 10]


@pytest.mark.parametrize("seed", range(20))
def test_a_cover_is_the_union_wherever_batches_end(seed):
    rng, cover, covered = random.Random(seed), Cover(), set()
    ends = np.array(sorted(rng.choices(range(200, 3000), k=150)))
    begins = ends - np.array([rng.choice([0, 1, 5, 5, 9, 150]) for _ in ends])
    for rows in np.split(np.arange(150), sorted(rng.choices(range(150), k=30))):
        cover.add(begins[rows], ends[rows])
        covered.update(*map(range, begins[rows], ends[rows]))
        assert cover.length == len(covered)


def test_a_run_that_reaches_past_the_kept_edges_is_nearly_exact():
    cover, begins = Cover(), np.arange(5 * devices.MAX_POINTS) * 10
    for part in np.split(begins, 40):
        cover.add(part, part + 5)
    cover.add(np.array([100_000]), begins[-1:] + 10)
    assert cover.length == pytest.approx(50_000 + begins[-1] + 10 - 100_000, abs=10)


def test_steps_are_counted_and_findings_while_they_are_open(metrics):
    capture = metrics.open_capture("id", "job")
    capture.observe_output("step", "a", {"source": "unknown"}, is_revision=False)
    capture.observe_output("step", "a", {"duration_ns": S // 4}, is_revision=False)
    for name, state in (("A", "open"), ("B", "open"), ("B", "open"), ("C", "open"), ("A", "cleared")):
        capture.observe_output(
            "finding", name, {"rule": "r", "state": state, "evidence": {"op_type": name}}, is_revision=False
        )
    buckets = series(generate_latest(metrics.registry), "step_seconds_bucket", "le")
    assert (buckets["0.2"], buckets["0.3"], buckets["+Inf"]) == (0, 1, 1)
    assert series(generate_latest(metrics.registry), "findings", "rule") == {"r": 2}
