"""The captures that the stored checkpoints belong to. Their bytes must never change."""

from cannstream.demo import records as r
from cannstream.demo.records import TaskType
from cannstream.demo.writer import CaptureWriter, Origin
from support import more_records

START = Origin().stamp
# The checkpoints were taken with everything up to here published, and a model span still open.
CUT = START + 1050


def write_stored_capture(folder, halfway=lambda path: None):
    with CaptureWriter(folder / "PROF", slice_bytes=1000) as capture:
        capture.add(
            more_records.capture_stream_info(START + 1, 48, 40),
            more_records.capture_op_info(START + 2, "Mul", "Mul", 0, stream=40),
        )
        capture.add(r.task_track(START + 2, TaskType.KERNEL_AIVEC, 0, stream=40, kernel=77), aging=False)
        for step in range(20):
            at = START + 100 * (step + 1)
            capture.add(r.edge(r.MODEL_EXECUTE, at, 3, request=step))
            capture.add(r.task_track(at + 13, TaskType.NOTIFY_WAIT, 7), r.span(r.MASTER, at + 12, at + 14, "Wait"))
            capture.add(r.span(r.LAUNCH, at + 10, at + 20, "hcom_allReduce_"), r.hccl_op_info(at + 20, "world", 8))
            capture.add(r.task_track(at + 50, TaskType.FLIP_TASK, step % 2, batch=step + 1))
            if at + 50 == CUT:
                capture.flush_names()
                halfway(capture.path)
            capture.add(
                r.task_track(at + 60, TaskType.EVENT_RECORD, 1), r.edge(r.MODEL_EXECUTE, at + 90, 3, request=step)
            )
    return capture.path


def write_stored_capture_with_runs(folder, halfway=lambda path: None):
    """Eager steps of kernels and a collective, with the device's log."""
    with CaptureWriter(folder / "PROF") as capture:
        device = capture.device()
        for task in range(200):
            at = START + 10_000_000 * (task + 1)
            if task % 5:
                name = f"Op{task % 5}"
                capture.add(r.task_track(at + 2, TaskType.KERNEL_AIVEC, task), r.node_basic_info(at + 1, name, name))
                capture.add(r.span(r.LAUNCH, at, at + 5, name))
            else:
                capture.add(r.task_track(at + 2, TaskType.NOTIFY_WAIT, task), r.span(r.MASTER, at + 1, at + 3, "Wait"))
                capture.add(r.span(r.LAUNCH, at, at + 5, "hcom_allReduce_"), r.hccl_op_info(at + 5, "world", 8))
            device.add(r.run(at + 100, at + 900, task))
            if task == 120:
                capture.flush_names()
                device.flush()
                halfway(capture.path)
    return capture.path
