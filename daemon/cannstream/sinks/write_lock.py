"""Lets forked processes take turns at one output."""

import os


class WriteLock:
    """Unlike a file lock, it is not given back when its holder is killed.

    So nothing is ever written after half an event, which stays at the end of the file, where the next start cuts it.
    The lock of `multiprocessing` needs /dev/shm, which the systemd unit hides.
    """

    def __init__(self) -> None:
        self._descriptor = os.eventfd(1, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)

    def __enter__(self) -> None:
        os.eventfd_read(self._descriptor)

    def __exit__(self, *_: object) -> None:
        os.eventfd_write(self._descriptor, 1)
