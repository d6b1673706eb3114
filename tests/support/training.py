"""A small training job, with all that the analyzers need."""

from itertools import count

from cannstream.demo import records as r
from cannstream.demo.records import Core, TaskType
from cannstream.demo.writer import CaptureWriter, Origin

US, MS, S = 10**3, 10**6, 10**9
START = Origin().stamp + S


def write_job(path, steps=20, *, marks_from=None, slice_bytes=1 << 20, after_step=lambda step: None):
    """Steps of half a second, with an AI CPU kernel, a collective in each of two groups, and an idle device."""
    ids = count()
    with CaptureWriter(path, slice_bytes=slice_bytes) as capture:
        device = capture.device()
        for step in range(steps):
            at = START + step * 500 * MS
            if marks_from is not None and step >= marks_from:
                capture.add(r.task_track(at - 5 * US, 26, next(ids)))
                capture.add(r.span(r.STEP_INFO, at - 9 * US, at - US), aging=False)
            for name in "ABCDEFGHIJ":
                at, task, core = at + MS, next(ids), Core.AI_CPU if name == "J" else Core.AI_CORE
                capture.add(r.task_track(at + 2, TaskType.KERNEL_AICORE, task), r.span(r.LAUNCH, at, at + 5, name))
                capture.add(r.node_basic_info(at + 1, name, name, core, blocks=7 if name == "A" else 24))
                device.add(r.run(at + 100, at + 900, task))
            for group in ("tp", "dp"):
                at += MS
                for piece in (10, 20):
                    capture.add(r.task_track(at + piece, TaskType.NOTIFY_WAIT, task := next(ids)))
                    capture.add(r.span(r.MASTER, at + piece - 1, at + piece + 1, "Wait"))
                    device.add(r.run(at + 100 * piece, at + 100 * piece + 900, task))
                capture.add(r.span(r.LAUNCH, at, at + 50, "hcom_allReduce_"), r.hccl_op_info(at + 50, group, 8))
            capture.add(r.span(r.acl_call("aclrtMemcpy"), at + MS, at + 300 * MS))
            capture.flush_names()
            device.flush()
            after_step(step)
    return path
