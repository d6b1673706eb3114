"""Which captures are this process's to read."""


class Assignment:
    """All of them, unless a subclass says otherwise. A `token` names a capture's folder, and survives a rename."""

    # Whether this process speaks for what is nobody's: unreadable folders, and checkpoints whose captures are gone.
    leads = True
    alone = True

    def is_mine(self, token: str, *, busy: bool, former: str | None) -> bool:
        """`busy` says whether the capture has work in it, and `former` which one was in its place before."""
        return True

    def set_busy(self, token: str, *, busy: bool) -> None:
        """One of this process's captures was opened, or has finished."""

    def gone(self, token: str) -> None:
        """The capture is no longer where it was."""
