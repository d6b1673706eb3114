"""What decides how a fusion group would be scheduled, read from the kernel graph that it lowers to."""

from cannstream.graphs.schedule.phrases import describe
from cannstream.graphs.schedule.traits import traits_of

__all__ = ["describe", "traits_of"]
