"""The simulated job's device logs and faults, read straight from its files."""

import struct
from collections import defaultdict

import pytest

from cannstream.demo.eager import COMPUTE_STREAM, HCCL_STREAM, STEP_NS
from cannstream.demo.job import BURST_BYTES, InjectedFault, Job
from support.command import cannstream, winners

RANKS = 3


def simulate(folder, fault=None, steps=4):
    job = Job(folder, RANKS, device_logs=True, fault=fault)
    job.stop(job.origin.stamp + steps * STEP_NS)


def runs(folder, device, stream):
    """The stamps of each task of a stream: its start and, if it has one, its end."""
    (log,) = folder.glob(f"*/device_{device}/data/stars_soc.data.{device}.slice_0")
    edges = defaultdict(list)
    for head, _, on_stream, task, stamp in struct.iter_unpack("<4HQ48x", log.read_bytes()):
        if on_stream == stream and head in (0, 1):
            edges[task].append(stamp)
    return list(edges.values())


def test_streams_run_in_order_and_collectives_wait_for_the_last_rank(tmp_path):
    simulate(tmp_path, InjectedFault("slow", 1, first_step=0), steps=3)
    for stream in (COMPUTE_STREAM, HCCL_STREAM):
        stamps = [stamp for run in runs(tmp_path, 0, stream) for stamp in run]
        assert len(stamps) > 200
        assert stamps == sorted(stamps)
    # A collective begins with an event wait, a notify record and a notify wait, and has seven tasks in all.
    early, late = (runs(tmp_path, device, HCCL_STREAM)[7 + 2] for device in (0, 1))
    assert late[0] - early[0] > 5_000_000
    assert early[1] == late[1]


def test_logs_come_in_bursts_and_the_rest_at_the_stop(tmp_path):
    job = Job(tmp_path, 2, device_logs=True)
    sizes = []
    for step in range(1, 9):
        job.advance(job.origin.stamp + step * STEP_NS)
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("*/device_0/data/stars_soc*")))
    assert set(sizes) == {0, BURST_BYTES}
    job.stop(job.origin.stamp + 8 * STEP_NS)
    assert next(tmp_path.glob("*/device_0/data/stars_soc*.slice_0")).stat().st_size > BURST_BYTES


def test_counters_tell_what_bounds_the_kernels(tmp_path):
    simulate(tmp_path, steps=1)
    ran = winners(cannstream("replay", tmp_path, "--types", "run").stdout)
    bounds = {(run["task_type"], run["bound"]) for run in ran if "counters" in run}
    assert bounds == {("KERNEL_AICORE", "cube"), ("KERNEL_AIVEC", "memory")}


def test_a_hang_leaves_the_peers_in_a_wait_that_never_ends(tmp_path):
    simulate(tmp_path, InjectedFault("hang", 2, first_step=1), steps=8)
    assert [len(runs(tmp_path, device, HCCL_STREAM)[-1]) for device in range(RANKS)] == [1, 1, 2]


@pytest.mark.parametrize(("kind", "differences"), [(None, 0), ("mismatch", 2)])
def test_a_mismatch_changes_one_count_in_each_step(tmp_path, kind, differences):
    simulate(tmp_path, kind and InjectedFault(kind, 1, first_step=2))
    launched = winners(cannstream("replay", tmp_path, "--types", "hccl_op").stdout)
    counts = [[each["count"] for each in launched if each["rank"] == rank] for rank in range(RANKS)]
    assert len(counts[0]) == 48
    assert counts[0] == counts[2]
    assert sum(ours != theirs for ours, theirs in zip(counts[0], counts[1], strict=True)) == differences


def test_an_idle_device_is_mostly_idle_and_a_healthy_one_is_not(tmp_path):
    simulate(tmp_path, InjectedFault("idle", 0, first_step=0), steps=2)
    busy = []
    for device in (0, 1):
        ran = [run for run in runs(tmp_path, device, COMPUTE_STREAM) if len(run) == 2]
        busy.append(sum(end - begin for begin, end in ran) / (ran[-1][1] - ran[0][0]))
    assert busy[0] < 0.5 < 0.95 < busy[1]
