"""What an analysis has to say about a graph."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that an analysis found in a graph, with what to do about it and the most that doing so could save."""

    rule: str
    # One sentence.
    summary: str
    advice: str
    # The operators concerned, by their names in the dump.
    nodes: tuple[str, ...] = ()
    # Plain JSON values.
    evidence: dict[str, Any] = field(default_factory=dict)
    # What could be saved in each run of the graph, at most.
    launches: int = 0
    bytes: int = 0
    # Whose measured time could go: that of all its nodes, of all but the longest, or none.
    saves: Literal["all", "all_but_longest", "nothing"] = "nothing"
    # The environment variable that would gain it, as NAME="VALUE".
    setting: str = ""
    # What to check before following the advice.
    warning: str = ""


@dataclass(frozen=True, slots=True)
class Measured:
    """What a profile shows of one node."""

    # How often it ran, whether it was launched each time or once in a static graph.
    runs: int
    # Over all its runs. None if the profile has no device times for it.
    device_ns: int | None
