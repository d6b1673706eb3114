"""The analysts that every capture gets, by the name under which checkpoints keep their state."""

from cannstream.findings.analyst import Analyst
from cannstream.findings.cluster.heartbeat import Heartbeat
from cannstream.findings.collective_times import CollectiveTimes
from cannstream.findings.habits import Habits
from cannstream.findings.idle import IdleDevices
from cannstream.findings.steps import Steps

ANALYSTS: dict[str, type[Analyst]] = {
    "steps": Steps,
    "habits": Habits,
    "idle": IdleDevices,
    "heartbeat": Heartbeat,
    "collective_times": CollectiveTimes,
}
