"""Follows Ascend CANN profiler captures live and publishes task events.

The names here are the public Python interface: `read`, and what it takes and gives. Submodules are internal.
"""

from cannstream.events.types import (
    ApiEvent,
    CaptureEvent,
    CollectiveTotals,
    Compute,
    Event,
    FindingEvent,
    FusionOpEvent,
    Hccl,
    HcclOpEvent,
    HcclRunEvent,
    HeartbeatEvent,
    LinkTotals,
    Memcpy,
    OperatorTotals,
    Retraction,
    RunEvent,
    ShapeTotals,
    Span,
    StepEvent,
    SummaryEvent,
    TaskEvent,
    Tensor,
    UnknownEvent,
    WaitTotals,
)
from cannstream.kafka.connection import KafkaOptions
from cannstream.reader.source import ReadError, ReadWarning, read

__all__ = [
    "ApiEvent",
    "CaptureEvent",
    "CollectiveTotals",
    "Compute",
    "Event",
    "FindingEvent",
    "FusionOpEvent",
    "Hccl",
    "HcclOpEvent",
    "HcclRunEvent",
    "HeartbeatEvent",
    "KafkaOptions",
    "LinkTotals",
    "Memcpy",
    "OperatorTotals",
    "ReadError",
    "ReadWarning",
    "Retraction",
    "RunEvent",
    "ShapeTotals",
    "Span",
    "StepEvent",
    "SummaryEvent",
    "TaskEvent",
    "Tensor",
    "UnknownEvent",
    "WaitTotals",
    "read",
]
