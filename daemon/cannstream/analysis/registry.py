"""The analysts that every capture gets, by the name under which checkpoints keep their state."""

from cannstream.analysis.analyzer import Analyst
from cannstream.analysis.collective_times import CollectiveTimes
from cannstream.analysis.heartbeat import Heartbeat
from cannstream.analysis.host_rules import Habits
from cannstream.analysis.idle import IdleDevices
from cannstream.analysis.steps import Steps

ANALYSTS: dict[str, type[Analyst]] = {
    "steps": Steps,
    "habits": Habits,
    "idle": IdleDevices,
    "heartbeat": Heartbeat,
    "collective_times": CollectiveTimes,
}
