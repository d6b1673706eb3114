"""The capture that the stored events and checkpoints belong to. Its bytes must never change."""

from cannstream.demo import records as r
from cannstream.demo.records import Core, TaskType
from cannstream.demo.writer import CaptureWriter, Origin, Process
from support import more_records

NODE = "node-1"
STEPS = 60
# The last steps that the stored checkpoints cover, and that the killed daemon sent.
CHECKPOINT_STEP, KILL_STEP = 29, 41
# The device's log trails the host's, and comes in bursts of this many steps.
BURST_STEPS = 20
STEP_NS = 200_000_000
# An operator on the AI CPU makes a finding.
KERNELS = {"Embedding": Core.AI_CORE, "MatMul": Core.AI_CORE, "Unique": Core.AI_CPU, "Add": Core.AI_VECTOR_CORE}
TASKS_IN_A_STEP = len(KERNELS) + 1


def step_begins(step):
    return Origin().stamp + STEP_NS * (step + 1)


def steps_with_runs(step):
    """How many steps the device's log covers once `step` is written."""
    return (step + 1) // BURST_STEPS * BURST_STEPS


def write_job(folder, after_step=lambda step: None, *, steps=STEPS, rank=0, odd_step=None):
    """One of two ranks. Each eager step has four kernels and a collective, which is larger in `odd_step`."""
    with_rank = Process(pid=1000 + rank, rank=rank)
    capture = CaptureWriter(folder / f"PROF_{rank}", with_rank, slice_bytes=2048)
    device = capture.device(rank)
    capture.add(r.fusion_op_info(Origin().stamp + 20, "MatMulAdd", ["MatMul", "Add"], (1, 2, 3, 4)), aging=False)
    capture.add(r.span(r.MODEL_LOAD, Origin().stamp + 10, Origin().stamp + 30, 1), aging=False)
    # A detail that no span holds.
    capture.add(more_records.node_attr_info(Origin().stamp + 50, "Stray", 1), aging=False)
    for step in range(steps):
        at, task = step_begins(step), step * TASKS_IN_A_STEP
        for name, core in KERNELS.items():
            capture.add(r.task_track(at + 200, TaskType.KERNEL_AICORE, task, device=rank))
            capture.add(r.node_basic_info(at + 300, name, name, core, blocks=48))
            capture.add(r.tensor_info(at + 300, name, [r.TensorSpec((8, 16))], [r.TensorSpec((8, 4))]))
            capture.add(r.span(r.LAUNCH, at + 100, at + 300, name), r.span(r.acl_call(f"aclnn{name}"), at, at + 400))
            device.add(r.run(at + 1000, at + 900_000, task))
            at, task = at + 1_000_000, task + 1
        capture.add(r.task_track(at + 200, TaskType.MEMCPY_ASYNC, task, device=rank))
        capture.add(
            r.hccl_info(at + 300, "Memcpy", "world", rank=rank, remote_rank=1 - rank, size=512, link=1, transport=0)
        )
        capture.add(r.span(r.MASTER, at + 100, at + 300, "Memcpy"), r.span(r.LAUNCH, at, at + 400, "hcom_allReduce_"))
        capture.add(r.hccl_op_info(at + 400, "world", 512 if step == odd_step else 256))
        device.add(r.run(at + 1000, at + 900_000, task))
        capture.flush_names()
        if (step + 1) % BURST_STEPS == 0:
            device.flush()
        after_step(step)
    capture.close(step_begins(steps))
    return capture.path
