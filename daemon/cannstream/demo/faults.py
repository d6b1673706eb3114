"""What can be made to go wrong in the simulated job."""

from dataclasses import dataclass

# Three seconds in, so that there is a healthy job to compare with.
FIRST_FAULTY_STEP = 12


@dataclass(frozen=True, slots=True)
class Fault:
    # `slow`, `loader`, `hang`, `mismatch` or `idle`.
    kind: str
    # None is every rank.
    rank: int | None
    first_step: int = FIRST_FAULTY_STEP

    def at(self, rank: int, step: int) -> str | None:
        """The kind of fault that this rank has in this step, if any."""
        return self.kind if step >= self.first_step and self.rank in (rank, None) else None
