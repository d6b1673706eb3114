"""Which captures are this process's to read."""


class Assignment:
    """Gives this process all of them. A `token` names a capture's folder, and survives a rename."""

    # Whether this process speaks for what is nobody's: unreadable folders, and checkpoints whose captures are gone.
    leads = True

    def is_mine(self, token: str, capture_id: str, *, busy: bool, former: str) -> bool:
        """`busy` says whether the capture has work in it, and `former` which one was in its place before."""
        return True

    def claim(self, capture_id: str) -> bool:
        """Whether this process may speak of a capture that is gone. If so, it gets the capture should it come back."""
        return True

    def set_busy(self, token: str, *, busy: bool) -> None:
        """One of this process's captures was opened, or has finished."""

    def gone(self, token: str) -> None:
        """The capture is no longer where it was."""


SOLE_WORKER = Assignment()
