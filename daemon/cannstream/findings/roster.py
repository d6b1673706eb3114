"""The analysts that every capture gets, by the name under which checkpoints keep their state."""

from cannstream.findings.analyst import Analyst

ANALYSTS: dict[str, type[Analyst]] = {}
