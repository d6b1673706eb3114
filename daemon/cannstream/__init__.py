"""Follows Ascend CANN profiler captures live and publishes task events.

The names here are the public Python interface: `read`, and what it takes and gives. Submodules are internal.
"""

from cannstream.events.types import (
    ApiEvent,
    CaptureEvent,
    Compute,
    Event,
    FindingEvent,
    FusionOpEvent,
    Hccl,
    HcclOpEvent,
    HcclRunEvent,
    HeartbeatEvent,
    Memcpy,
    Retraction,
    RunEvent,
    Span,
    StepEvent,
    TaskEvent,
    Tensor,
    UnknownEvent,
)
from cannstream.kafka.connection import KafkaOptions
from cannstream.reader.source import ReadError, ReadWarning, read

__all__ = [
    "ApiEvent",
    "CaptureEvent",
    "Compute",
    "Event",
    "FindingEvent",
    "FusionOpEvent",
    "Hccl",
    "HcclOpEvent",
    "HcclRunEvent",
    "HeartbeatEvent",
    "KafkaOptions",
    "Memcpy",
    "ReadError",
    "ReadWarning",
    "Retraction",
    "RunEvent",
    "Span",
    "StepEvent",
    "TaskEvent",
    "Tensor",
    "UnknownEvent",
    "read",
]
