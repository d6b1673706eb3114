"""The analyzers that every capture gets, by the name under which checkpoints keep their state."""

from cannstream.analysis.analyzer import Analyzer
from cannstream.analysis.collective_times import CollectiveTimes
from cannstream.analysis.heartbeat import Heartbeat
from cannstream.analysis.host_rules import HostRules
from cannstream.analysis.idle import IdleDevices
from cannstream.analysis.steps import Steps

ANALYZERS: dict[str, type[Analyzer]] = {
    "steps": Steps,
    "habits": HostRules,
    "idle": IdleDevices,
    "heartbeat": Heartbeat,
    "collective_times": CollectiveTimes,
}
