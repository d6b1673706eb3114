"""Follows Ascend CANN profiler captures live and publishes task events.

The names here are the public Python interface: `read`, and what it takes and gives. Submodules are internal.
"""

from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from cannstream.kafka.connection import KafkaOptions
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use: its module brings in NumPy, which a consumer of files does not need.
        if name != "KafkaOptions":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from cannstream.kafka.connection import KafkaOptions

        return KafkaOptions
