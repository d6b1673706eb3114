"""What a host launched and called. It is all that a capture with no device logs can tell, besides its steps."""

from cannstream.events.types import Event


class HostTotals(Event, frozen=True, kw_only=True):
    """Stands in for one capture's task and api events on their way to a report. It is never sent."""

    # Kernel launches by operator.
    launches: dict[str, int] = {}
    # The count and the time of ACL calls, by name.
    calls: dict[str, tuple[int, int]] = {}
