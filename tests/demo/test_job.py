from collections import Counter

from cannstream.demo import eager
from cannstream.demo.eager import STEP_NS
from cannstream.demo.job import Job
from cannstream.demo.model import STEP, Collective, Kernel
from support.command import cannstream, winners


def simulate(folder, ranks, steps, **options):
    job = Job(folder, ranks, **options)
    job.stop(job.origin.stamp + steps * STEP_NS)


def test_the_events_are_what_the_model_did(tmp_path):
    simulate(tmp_path, ranks=3, steps=2, slice_bytes=20_000)
    result = cannstream("replay", tmp_path)
    assert ";" not in result.stderr, "the summary has remarks, such as orphan records"
    assert len(list(tmp_path.glob("*/host/data/aging.api_event.data.slice_1"))) == 3
    events = [event for event in winners(result.stdout) if event.get("device_id") == 2]

    kernels = [operation for operation in STEP if isinstance(operation, Kernel)] * 2
    launched = [event["compute"] for event in events if event.get("kind") == "compute"]
    assert [(each["op_type"], [tuple(tensor["shape"]) for tensor in each["inputs"]]) for each in launched] == [
        (kernel.op_type, [tensor.shape for tensor in kernel.inputs]) for kernel in kernels
    ]
    collectives = [operation for operation in STEP if isinstance(operation, Collective)] * 2
    assert [(e["name"], e["group"], e["count"], e["rank"]) for e in events if e["type"] == "hccl_op"] == [
        (each.name, each.group, each.count, 2) for each in collectives
    ]
    peers = Counter(event["hccl"]["remote_rank"] for event in events if "hccl" in event)
    assert peers == dict.fromkeys((0, 1), 3 * len(collectives))
    assert [event["memcpy"]["direction"] for event in events if "memcpy" in event] == [
        "host_to_device",
        "device_to_host",
    ] * 2


def test_task_ids_wrap_into_new_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(eager, "TASK_IDS", 50)
    simulate(tmp_path, ranks=2, steps=1)
    tasks = winners(cannstream("replay", tmp_path, "--types", "task").stdout)
    stream = [task for task in tasks if (task["device_id"], task["stream_id"]) == (0, eager.COMPUTE_STREAM)]
    numbers = sorted({task["batch_id"] * 50 + task["task_id"] for task in stream})
    assert numbers[:101] == [number for number in range(103) if number not in (50, 100)]


def test_a_long_job_stays_within_its_storage_limit(tmp_path):
    simulate(tmp_path, ranks=2, steps=40, slice_bytes=20_000, storage_limit=400_000)
    for capture in tmp_path.iterdir():
        assert 100_000 < sum(path.stat().st_size for path in capture.glob("host/data/*")) < 400_000
