"""One function for each kind of record, giving its bytes. No I/O.

The layouts are stated here afresh, not shared with the reader, so that a slip on one side shows in a test.
A name is text, which the writer puts in the dictionary, or a bare id, which it does not.
"""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

MAGIC = 0x5A5A
DEVICE_MAGIC = 0x6BD3
NONE = 0xFFFF_FFFF
NONE_64 = 2**64 - 1
THREAD = 1000
TENSORS_IN_A_RECORD = 5

Name = str | int


class ApiLevel(IntEnum):
    """The layer of the CANN stack that reports a record, by the profiler's number for it."""

    ACL = 20000
    MODEL = 15000
    NODE = 10000
    HCCL = 5500
    RUNTIME = 5000


class TaskType(IntEnum):
    """The runtime's number for a kind of task. A member's name is what the type dictionary gets."""

    KERNEL_AICORE = 0
    KERNEL_AICPU = 1
    EVENT_RECORD = 2
    EVENT_WAIT = 3
    MEMCPY_ASYNC = 5
    MAINTENANCE = 6
    MODEL_EXECUTE = 13
    NOTIFY_WAIT = 14
    NOTIFY_RECORD = 15
    STARS_COMMON = 50
    FFTS_PLUS = 52
    KERNEL_AIVEC = 66
    REDUCE_ASYNC_V2 = 92
    FLIP_TASK = 98
    KERNEL_MIX_AIC = 108
    KERNEL_MIX_AIV = 109
    KERNEL_SIMT = 600


class Core(IntEnum):
    """The unit of the chip that runs an operator, by the profiler's number for it."""

    AI_CORE = 0
    AI_CPU = 1
    AI_VECTOR_CORE = 2
    MIX_AIC = 4
    MIX_AIV = 5
    FFTS_PLUS = 6
    COMMUNICATION = 9


@dataclass(frozen=True, slots=True)
class SpanType:
    """A kind of span. Its level and number go in the record, and its name in the type dictionary."""

    level: int
    number: int
    name: str


MODEL_EXECUTE = SpanType(ApiLevel.MODEL, 1, "ModelExecute")
MODEL_LOAD = SpanType(ApiLevel.MODEL, 2, "ModelLoad")
LAUNCH = SpanType(ApiLevel.NODE, 5, "launch")
STEP_INFO = SpanType(ApiLevel.NODE, 65542, "step_info")
MASTER = SpanType(ApiLevel.HCCL, 65537, "master")
SLAVE = SpanType(ApiLevel.HCCL, 65538, "slave")
KERNEL_LAUNCH = SpanType(ApiLevel.RUNTIME, 1003, "KernelLaunch")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """An operator's input or output, with the profiler's numbers for its data type and format."""

    shape: tuple[int, ...]
    dtype: int = 1  # FLOAT16
    format: int = 2  # ND


@dataclass(frozen=True, slots=True)
class HostRecord:
    """Bytes for the file `<aging or unaging>.<stream>.slice_<n>`, and the dictionary entries they need."""

    stream: str
    data: bytes
    names: tuple[Name, ...] = ()
    types: tuple[SpanType, ...] = ()


def name_id(name: Name) -> int:
    if isinstance(name, int):
        return name
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


def acl_call(name: str) -> SpanType:
    """ACL type numbers differ between processes, so any number that the dictionary explains will do."""
    return SpanType(ApiLevel.ACL, 0x10000 + name_id(name) % 0xFF0000, name)


def span(kind: SpanType, begin: int, end: int, item: Name = 0, *, request: int = 0, thread: int = THREAD) -> HostRecord:
    data = struct.pack("<HHIIIQQQ", MAGIC, kind.level, kind.number, thread, request, begin, end, name_id(item))
    return HostRecord("api_event.data", data, (item,), (kind,))


def edge(kind: SpanType, stamp: int, item: Name = 0, *, request: int = 0, thread: int = THREAD) -> HostRecord:
    """One end of a span. The same call with a later stamp gives the other."""
    return span(kind, stamp, NONE_64, item, request=request, thread=thread)


def task_track(
    stamp: int,
    task_type: int,
    task: int,
    *,
    stream: int = 1,
    device: int = 0,
    batch: int = 0,
    kernel: Name = 0,
    extension: bytes = b"",
    thread: int = THREAD,
) -> HostRecord:
    """Newer collectors add an `extension`, which describes the launch."""
    body = struct.pack("<HHIQQ", device, stream, batch << 16 | task, task_type, name_id(kernel)) + extension
    data = framed(ApiLevel.RUNTIME, 802, thread, stamp, body, 64)
    types = (SpanType(ApiLevel.RUNTIME, task_type, task_type.name),) if isinstance(task_type, TaskType) else ()
    return HostRecord("compact.task_track", data, (kernel,), types)


def node_basic_info(
    stamp: int,
    name: Name,
    op_type: Name,
    core: int = Core.AI_CORE,
    *,
    blocks: int = 1,
    ratio: int = 0,
    hf32: bool = False,
    thread: int = THREAD,
) -> HostRecord:
    body = struct.pack("<QIQII", name_id(name), core, name_id(op_type), ratio << 16 | blocks, hf32)
    return HostRecord("compact.node_basic_info", framed(ApiLevel.NODE, 0, thread, stamp, body, 64), (name, op_type))


def hccl_op_info(
    stamp: int,
    group: Name,
    count: int,
    *,
    data_type: int = 3,  # FP16
    algorithm: Name = "RING",
    retry: bool = False,
    thread: int = THREAD,
) -> HostRecord:
    body = struct.pack("<BBQQQ", retry << 1, data_type, name_id(algorithm), count, name_id(group))
    return HostRecord("compact.hccl_op_info", framed(ApiLevel.NODE, 10, thread, stamp, body, 64), (algorithm, group))


def memcpy_info(stamp: int, size: int, direction: int, *, most: int = 64 << 20, thread: int = THREAD) -> HostRecord:
    body = struct.pack("<QQH", size, most, direction)
    return HostRecord("compact.memcpy_info", framed(ApiLevel.RUNTIME, 801, thread, stamp, body, 64))


def tensor_info(
    stamp: int, name: Name, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec] = (), *, thread: int = THREAD
) -> HostRecord:
    """As many records as the tensors need, back to back."""
    tensors = packed_tensors(inputs, outputs)
    data = b""
    for first in range(0, len(tensors), TENSORS_IN_A_RECORD):
        part = tensors[first : first + TENSORS_IN_A_RECORD]
        data += framed(ApiLevel.NODE, 1, thread, stamp, struct.pack("<QI", name_id(name), len(part)) + b"".join(part))
    return HostRecord("additional.tensor_info", data, (name,))


def context_id_info(
    stamp: int, name: Name, ids: Sequence[int], *, level: int = ApiLevel.NODE, thread: int = THREAD
) -> HostRecord:
    """At the HCCL level, `ids` is the first and the last of a range."""
    body = struct.pack(f"<QI{len(ids)}I", name_id(name), len(ids), *ids)
    return HostRecord("additional.context_id_info", framed(level, 4, thread, stamp, body), (name,))


def hccl_info(
    stamp: int,
    name: Name,
    group: Name,
    *,
    rank: int = 0,
    remote_rank: int = NONE,
    rank_size: int = 2,
    context: int = NONE,
    notify: int = NONE_64,
    estimated_us: float = 1.0,
    size: int = 0,
    data_type: int = NONE,
    link: int = NONE,
    transport: int = NONE,
    thread: int = THREAD,
) -> HostRecord:
    body = struct.pack("<3Q", name_id(name), 0, name_id(group))
    body += struct.pack("<6IQ2I", rank, remote_rank, rank_size, 0, 0, context, notify, 0, 0)
    body += struct.pack("<d3Q5I", estimated_us, 0, 0, size, NONE, data_type, link, transport, NONE)
    return HostRecord("additional.hccl_info", framed(ApiLevel.HCCL, 0, thread, stamp, body), (name, group))


def fusion_op_info(
    stamp: int, name: Name, members: Sequence[Name], sizes: Sequence[int] = (0, 0, 0, 0), *, thread: int = THREAD
) -> HostRecord:
    """`sizes` is the bytes of input, output, weights and workspace."""
    body = struct.pack("<QI5Q", name_id(name), len(members), *sizes, sum(sizes))
    body += struct.pack(f"<{len(members)}Q", *map(name_id, members))
    return HostRecord("additional.fusion_op_info", framed(ApiLevel.NODE, 2, thread, stamp, body), (name, *members))


def run_edge(
    counter: int, task: int, *, end: bool, stream: int = 1, context: int | None = None, entry: int = 0
) -> bytes:
    """A device's record of the start or end of a task, or of one context. `entry` is the queue entry type.

    The two ids are written as given. Every chip reads a stream below 2048 plainly; higher bits pick other layouts.
    """
    function = (0 if context is None else 0x22) + end
    return struct.pack("<4HQ2H44x", entry << 10 | function, DEVICE_MAGIC, stream, task, counter, 0, context or 0)


def run(begin: int, end: int, task: int, *, stream: int = 1, context: int | None = None, entry: int = 0) -> bytes:
    """Both edges of a run, one after the other."""
    return b"".join(
        run_edge(counter, task, end=ends, stream=stream, context=context, entry=entry)
        for counter, ends in ((begin, False), (end, True))
    )


class CounterRecord(bytes):
    """A device's record that goes to its counter file, and not to its log."""


def kernel_counters(
    end: int, task: int, core: Core, counts: Sequence[int], *, stream: int = 1, of_block: bool = False
) -> CounterRecord:
    """`counts` is the cycles and eight events. `of_block`: they are of a MIX kernel's second kind of core."""
    subtask = {Core.MIX_AIC: 6, Core.MIX_AIV: 7}.get(core, 0)
    kind = (4 if subtask else core != Core.AI_CORE) << 13 | (of_block and core == Core.MIX_AIC)
    head = struct.pack("<4H8x3H10x", 0x28 + of_block, DEVICE_MAGIC, stream, task, subtask, 0, kind)
    return CounterRecord(head + struct.pack("<Q8x10Q", *counts, end - 1, end))


def packed_tensors(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> list[bytes]:
    return [
        struct.pack("<3I8i", role, tensor.format, tensor.dtype, *tensor.shape, *[0] * (8 - len(tensor.shape)))
        for role, tensors in enumerate((inputs, outputs))
        for tensor in tensors
    ]


def framed(level: int, record_type: int, thread: int, stamp: int, body: bytes, size: int = 256) -> bytes:
    data = struct.pack("<HHIIIQ", MAGIC, level, record_type, thread, len(body), stamp) + body
    if len(data) > size:
        raise ValueError(f"a body of {len(body)} bytes does not fit a record of {size}")
    return data.ljust(size, b"\0")
