"""The analyzers that every capture gets, by the name under which checkpoints keep their state."""

from cannstream.analysis.analyzer import Analyzer
from cannstream.analysis.collective_times import CollectiveTimes
from cannstream.analysis.host_rules import HostRules
from cannstream.analysis.idle import IdleDevice
from cannstream.analysis.steps import Steps
from cannstream.analysis.summary import Summaries

ANALYZERS: dict[str, type[Analyzer]] = {
    "steps": Steps,
    "habits": HostRules,
    "idle": IdleDevice,
    "collective_times": CollectiveTimes,
    "summaries": Summaries,
}
