"""Captures whose device runs have chosen times, in milliseconds. Each is launched a millisecond before it starts."""

import struct
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import count

from cannstream.demo import records as r
from cannstream.demo.records import Core, TaskType, TensorSpec
from cannstream.demo.writer import CaptureWriter, Origin

MS = 10**6
_TYPES = {"Memcpy": TaskType.MEMCPY_ASYNC, "Notify_Wait": TaskType.NOTIFY_WAIT, "Notify_Record": TaskType.NOTIFY_RECORD}
_RDMA_SEND, _RDMA_TYPES = 16, {"bell": 0, "payload": 1}
# Where an `hccl_info` record has the fields that `records.hccl_info` leaves unset.
_PLANE_AT, _RDMA_TYPE_AT = 64, 136


def stamp(ms):
    return Origin().stamp + round(ms * MS)


class DeviceJob(AbstractContextManager):
    def __init__(self, path, process=None):
        self.capture, self.path = CaptureWriter(path, process), path
        self._ids, self._now, self._runs = count(), 0, []

    def __exit__(self, *_):
        for run in sorted(self._runs):
            self.capture.device().add(r.run(run[1], run[0], run[2], stream=run[3]))
        self.capture.close(max(self._now, *(run[0] for run in self._runs)))

    def _tick(self, ms=0):
        self._now = max(self._now + 10, stamp(ms))
        return self._now

    def _task(self, task_type, begin, end, stream):
        self.capture.add(r.task_track(self._tick(), task_type, task := next(self._ids), stream=stream))
        self._runs.append((stamp(end), stamp(begin), task, stream))

    def kernel(self, name, begin, end, *, stream=1, shape=None, core=Core.AI_CORE):
        called = self._tick(begin - 1)
        self._task(TaskType.KERNEL_AICPU if core == Core.AI_CPU else TaskType.KERNEL_AICORE, begin, end, stream)
        self.capture.add(r.node_basic_info(self._tick(), name, name, core))
        if shape:
            self.capture.add(r.tensor_info(self._now, name, [TensorSpec(shape), TensorSpec(shape[-1:])], []))
        self.capture.add(r.span(r.LAUNCH, called, self._tick(), name))

    def event_wait(self, begin, end):
        self._task(TaskType.EVENT_WAIT, begin, end, 7)

    def switch_profiling(self, at, *, on):
        self._tick(at - 1)
        self._task(64 if on else 65, at, at + 0.01, 0)

    def mark(self, at):
        called = self._tick(at)
        self.capture.add(r.task_track(self._tick(), 26, next(self._ids)), r.span(r.STEP_INFO, called, self._tick()))

    def collective(self, *parts, size=1 << 20, group="tp", peer=1, helper=()):
        """Each part is a name, a begin and an end. Those in `helper` run on a stream beside the main one."""
        called = self._tick(parts[0][1] - 1)
        for span, stream, own in ((r.MASTER, 9, parts), (r.SLAVE, 10, helper)):
            for name, begin, end in own:
                opened = self._tick()
                self._task(_TYPES[name], begin, end, stream)
                moves = {"size": size, "link": 1, "transport": 0} if name == "Memcpy" else {}
                self.capture.add(r.hccl_info(self._tick(), name, group, remote_rank=peer, **moves))
                self.capture.add(r.span(span, opened, self._tick(), name))
        self.capture.add(r.hccl_op_info(self._tick(), group, 8), r.span(r.LAUNCH, called, self._now, "hcom_allReduce_"))

    def remote_collective(self, *parts, link=3):
        """Each part is `payload`, `bell` or `wait`, then a begin, an end, a plane, a peer and bytes."""
        called = self._tick(parts[0][1] - 1)
        for what, begin, end, plane, peer, size in parts:
            opened, is_send = self._tick(), what in _RDMA_TYPES
            name = "RDMASend" if is_send else "Notify_Wait"
            self._task(_RDMA_SEND if is_send else _TYPES[name], begin, end, 9 + plane)
            moves = {"size": size, "link": link, "transport": 1} if is_send else {}
            info = r.hccl_info(self._tick(), name, "dp", remote_rank=peer, **moves)
            data = bytearray(info.data)
            struct.pack_into("<I", data, _PLANE_AT, plane)
            struct.pack_into("<I", data, _RDMA_TYPE_AT, _RDMA_TYPES.get(what, r.NONE))
            self.capture.add(replace(info, data=bytes(data)))
            self.capture.add(r.span(r.SLAVE if plane else r.MASTER, opened, self._tick(), name))
        self.capture.add(r.hccl_op_info(self._tick(), "dp", 8), r.span(r.LAUNCH, called, self._now, "hcom_allReduce_"))
