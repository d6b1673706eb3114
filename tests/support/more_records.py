"""The kinds of record that the demo never writes, built as `cannstream.demo.records` builds the others."""

import struct
from collections.abc import Sequence

from cannstream.demo.records import (
    THREAD,
    ApiLevel,
    Core,
    HostRecord,
    Name,
    TensorSpec,
    framed,
    name_id,
    packed_tensors,
)


def blocks_extension(count: int, ratio: int) -> bytes:
    return struct.pack("<HHB11x", count, 0, ratio)


def simt_extension(grid: Sequence[int], block: Sequence[int]) -> bytes:
    return struct.pack("<6H4x", *grid, *block)


def node_attr_info(stamp: int, name: Name, attr_hash: int, *, thread: int = THREAD) -> HostRecord:
    body = struct.pack("<QIQ", name_id(name), 0, attr_hash)
    return HostRecord("compact.node_attr_info", framed(ApiLevel.NODE, 9, thread, stamp, body, 64), (name,))


def capture_stream_info(
    stamp: int,
    model: int,
    model_stream: int,
    *,
    original_stream: int = 1,
    device: int = 0,
    destroyed: bool = False,
    thread: int = THREAD,
) -> HostRecord:
    body = struct.pack("<5H", destroyed, model_stream, original_stream, model, device)
    return HostRecord("compact.capture_stream_info", framed(ApiLevel.RUNTIME, 0, thread, stamp, body, 64))


def expand_stream_spec(stamp: int, expanded: bool, *, thread: int = THREAD) -> HostRecord:
    return HostRecord("compact.expand_stream_spec", framed(ApiLevel.RUNTIME, 0, thread, stamp, bytes([expanded]), 64))


def graph_id_map(stamp: int, name: Name, graph: int, model: int, *, thread: int = THREAD) -> HostRecord:
    body = struct.pack("<QII", name_id(name), graph, model)
    return HostRecord("additional.graph_id_map", framed(ApiLevel.MODEL, 0, thread, stamp, body), (name,))


def capture_op_info(
    stamp: int,
    name: Name,
    op_type: Name,
    task: int,
    *,
    stream: int = 1,
    device: int = 0,
    model: int = 0,
    core: int = Core.AI_CORE,
    blocks: int = 1,
    attr_hash: int = 0,
    hf32: bool = False,
    inputs: Sequence[TensorSpec] = (),
    outputs: Sequence[TensorSpec] = (),
    variable: bool = False,
    thread: int = THREAD,
) -> HostRecord:
    tensors = packed_tensors(inputs, outputs)
    body = struct.pack("<6I", model, device, stream, task, core, blocks)
    body += struct.pack("<4Q2I", name_id(name), name_id(op_type), attr_hash, 0, hf32, len(tensors)) + b"".join(tensors)
    data = framed(ApiLevel.RUNTIME, 0, thread, stamp, body, 24 + len(body) if variable else 256)
    return HostRecord(f"{'variable' if variable else 'additional'}.capture_op_info", data, (name, op_type))
