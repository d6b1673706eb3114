"""Captures that hold far too much of one thing. Each builder takes a `CaptureWriter` and a size.

To see what one costs: `PYTHONPATH=tests python -m support.floods NAME SIZE`.
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cannstream.capture.discovery import Location
from cannstream.capture.records import KINDS
from cannstream.demo import records as r
from cannstream.demo.records import ApiLevel, TaskType
from cannstream.demo.writer import CaptureWriter, Origin
from cannstream.service.replay import replay_capture
from support import more_records
from support.engine import Collected

T = Origin().stamp
KERNEL = r.task_track(T + 1, TaskType.KERNEL_AIVEC, 0)
NODE_SPAN = r.span(r.LAUNCH, T, T + 1, "Add")
NAMES = "host/data/unaging.additional.hash_dic.slice_0"


def repeat(capture, record, times, **columns):
    """Write copies of a record, with these fields changed."""
    layout = np.dtype({**_fields(KINDS[record.stream].layout), "itemsize": len(record.data)})
    capture.add(r.HostRecord(record.stream, b"", record.names, record.types))
    for first in range(0, times, 8192):
        rows = np.frombuffer(bytearray(record.data * min(8192, times - first)), layout)
        for field, values in columns.items():
            rows[field] = np.broadcast_to(values, times)[first : first + 8192]
        capture.data.add(f"aging.{record.stream}", rows.tobytes())


def _fields(layout):
    return {"names": layout.names, "formats": [layout[name] for name in layout.names]}


def ticks(n):
    return T + 10 * (1 + np.arange(n))


def launches(capture, n, at=None, **columns):
    at = ticks(n) if at is None else at
    repeat(capture, KERNEL, n, stamp=at + 2, task=np.arange(n) & 0xFFFF, **columns)
    repeat(capture, NODE_SPAN, n, begin=at, end=at + 5, thread=columns.get("thread", r.THREAD))


def threads(capture, n):
    launches(capture, n, thread=np.arange(n))


def streams(capture, n):
    launches(capture, n, stream=np.arange(n) & 0xFFFF, device=np.arange(n) >> 16)


def one_stamp(capture, n):
    launches(capture, n, np.full(n, T + 10))


def shuffled(capture, n):
    launches(capture, n, np.random.default_rng(0).permutation(ticks(n)))


def nested(capture, n):
    repeat(capture, NODE_SPAN, n, begin=ticks(n), end=ticks(2 * n)[: n - 1 : -1])
    repeat(capture, KERNEL, 100, stamp=ticks(n)[np.linspace(0, n - 1, 100).astype(int)] + 1)


def chained(capture, n):
    repeat(capture, r.span(r.acl_call("aclnnAdd"), T, T), n, begin=ticks(n), end=ticks(n) + 15)
    repeat(capture, KERNEL, n, stamp=ticks(n) + 1)


def open_edges(capture, n):
    repeat(capture, r.edge(r.MODEL_EXECUTE, T), n, begin=ticks(n), request=np.arange(n))
    capture.add(KERNEL)


def names(capture, n):
    for first in range(1, n + 1, 8192):
        lines = (b"%d:op%d\n" % (number, number) for number in range(first, min(first + 8192, n + 1)))
        capture.data.add("unaging.additional.hash_dic", b"".join(lines))
    repeat(capture, KERNEL, n, stamp=ticks(n), kernel=1 + np.arange(n))


def long_names(capture, n):
    for number in range(1, n + 1):
        capture.data.add("unaging.additional.hash_dic", b"%d:%b\n" % (number, b"x" * 60_000))
    repeat(capture, KERNEL, n, stamp=ticks(n), kernel=1 + np.arange(n))


def blank_lines(capture, n):
    (capture.path / NAMES).write_bytes(b"\n" * n)
    capture.add(KERNEL)


def collectives(capture, n, **columns):
    launches(capture, n)
    repeat(capture, r.span(r.MASTER, T, T, "hcom"), n, begin=ticks(n) + 1, end=ticks(n) + 4)
    repeat(capture, r.hccl_op_info(T, "world", 1), n, stamp=ticks(n) + 5, **columns)


def groups(capture, n):
    collectives(capture, n, group=1 + np.arange(n))


def contexts(capture, n):
    """`n` hccl spans, each with its own range of four billion."""
    collectives(capture, n)
    for number, at in enumerate(ticks(n).tolist()):
        capture.add(r.context_id_info(at + 3, "hcom", [number, 4_000_000_000], level=ApiLevel.HCCL))


def tensors(capture, n):
    launches(capture, 1)
    repeat(capture, r.tensor_info(T + 11, "Add", [r.TensorSpec((2, 3))] * 5), n)


def flips(capture, n, **columns):
    repeat(capture, r.task_track(T, TaskType.FLIP_TASK, 0), n, stamp=ticks(n), **columns)
    capture.add(r.task_track(T + 10 * n + 5, TaskType.KERNEL_AIVEC, 7))


def racing_flips(capture, n):
    flips(capture, n, task=5)


def flipped_streams(capture, n):
    flips(capture, n, stream=np.arange(n) & 0xFFFF, device=np.arange(n) >> 16)
    streams(capture, n)


def graph_streams(capture, n):
    repeat(capture, more_records.capture_stream_info(T, 1, 1), n, stamp=ticks(n), stream=np.arange(n) & 0xFFFF)
    streams(capture, n)


def graph_kernels(capture, n):
    repeat(capture, more_records.capture_op_info(T + 1, "Add", "Add", 0), n, task=np.arange(n), attr_hash=np.arange(n))
    capture.add(KERNEL)


def sparse(capture, n):
    launches(capture, 1)
    capture.flush()
    os.truncate(capture.path / "host/data/aging.compact.task_track.slice_0", n)


def headers(capture, n):
    """Bytes that begin a record wherever one may look, and never make one."""
    launches(capture, 1)
    capture.data.add("aging.compact.task_track", b"\0" + (b"ZZ\x88\x13" + b"\xff" * 4) * (n // 8))


def slices(capture, n):
    for number in range(n):
        path = capture.path / f"host/data/aging.compact.task_track.slice_{2 * number}"
        path.write_bytes(r.task_track(T + 1 + number, TaskType.KERNEL_AIVEC, 0).data)


class _Counted(Collected):
    count = 0

    def send(self, chunk):
        self.count += len(chunk.events)
        if len(chunk.events) == 1:
            super().send(chunk)


def measure(name, size):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "PROF"
        if not os.fork():
            with CaptureWriter(path) as capture:
                globals()[name](capture, size)
            os._exit(0)
        os.wait()
        sink, times = _Counted(), [time.process_time()]
        times += (time.process_time() for _ in replay_capture(Location(path, ()), sink.delivery, sink.counters))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    cost = f"{times[-1] - times[0]:.1f} s of CPU, longest step {np.diff(times).max():.2f} s, peak {peak} MiB"
    print(
        f"{name} {size}: {cost}, {sink.count} events", *sorted({loss["detail"] for loss in sink.losses()})[:5], sep="; "
    )


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2]))
