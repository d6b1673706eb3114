"""What a rule concludes about one rank in one group."""

from dataclasses import dataclass

from cannstream.cluster.ranks import Member
from cannstream.events.table import Fields


@dataclass(frozen=True, slots=True)
class Verdict:
    rule: str
    member: Member
    group: str
    rank: int | None
    # How many ranks were compared.
    ranks: int
    time_ns: int
    # Follows the rank's name in a sentence.
    charge: str
    evidence: Fields
    # Set if the fault is already over.
    end_ns: int | None = None
    basis: str = "host"
