"""Keeps slices open, so that they can be read after the collector has deleted them."""

import os
import resource
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from cannstream.capture.folder import Folder, is_settled
from cannstream.capture.stream import Stream

MAX_HELD_SLICES = 8192
# The collector deletes oldest first, so a long backlog's later slices can wait for their descriptors.
_HELD_ON_DISK = 64


class DescriptorBudget:
    """Shares a process's descriptors out. No owner gets more than it leaves free, so none can starve the others."""

    def __init__(self) -> None:
        # Guards this, and the opening and closing of slices.
        self.lock = threading.RLock()
        self.taken: Counter[object] = Counter()

    @staticmethod
    def size() -> int:
        return min(MAX_HELD_SLICES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)

    def has_room(self, owner: object) -> bool:
        return self.taken[owner] < self.size() - self.taken.total()


@dataclass(eq=False, slots=True)
class HeldSlice:
    """A slice that is open, with its status as of when it was last looked at."""

    folder: "HeldFolder"
    stream: str
    number: int
    descriptor: int
    status: os.stat_result
    is_deleted: bool = False

    @property
    def name(self) -> str:
        return f"{self.stream}.slice_{self.number}"

    @property
    def age_order(self) -> tuple[int, int]:
        return self.status.st_mtime_ns, self.number


class HeldFolder(Folder):
    """A data folder in which a deleted slice and its marker seem to stay, for as long as the slice is held.

    What is on disk under a name always comes first. `hold_new` may be called from a second thread.
    """

    def __init__(self, data: Folder, budget: DescriptorBudget, owner: object) -> None:
        """Takes `data` over."""
        super().__init__(data._descriptor)
        self._budget, self._owner = budget, owner
        self.streams: dict[str, Stream] = {}
        self.held: dict[str, HeldSlice] = {}
        # By stream, the first slice that is worth holding.
        self.first_needed: Mapping[str, int] = {}
        self.has_seen_deletion = False
        # By stream, the first slice that has not been held yet.
        self._next: dict[str, int] = {}
        self._probed_version: int | None = None

    def hold_listed(self, stream: Stream) -> None:
        """Holds the slices that were listed. From now on, `hold_new` looks for those that follow."""
        self.streams[stream.name], numbers = stream, stream.slices
        self.has_seen_deletion |= numbers[:1] > [0]
        with self._budget.lock:
            for number in numbers[bisect_left(numbers, self._wanted(stream.name)) :]:
                if not self._hold(stream.name, number):
                    return

    def hold_new(self) -> None:
        """Looks for each stream's next slice by name, since listing a long capture takes too long."""
        with self._budget.lock, suppress(OSError):
            if not self._next or (modified_ns := self.status().st_mtime_ns) == self._probed_version:
                return
            self._probed_version = modified_ns if is_settled(modified_ns) else None
            for stream in self._next:
                while self._hold(stream, self._wanted(stream)):
                    pass
            self._note_deletions()

    def release(self, held: HeldSlice) -> None:
        with self._budget.lock, suppress(OSError):
            if self.held.pop(held.name, None):
                self._budget.taken[self._owner] -= 1
                os.close(held.descriptor)

    def close(self) -> None:
        with self._budget.lock:
            self._next, self.streams = {}, {}
            for held in list(self.held.values()):
                self.release(held)
            super().close()

    def entries(self) -> list[tuple[str, bool]]:
        held, entries = set(self.held), super().entries()
        deleted = held.difference([name for name, _ in entries])
        return entries + [(name + suffix, True) for name in deleted for suffix in ("", ".done")]

    def plain_file_status(self, name: str) -> os.stat_result | None:
        return super().plain_file_status(name) or self._held_status(name)

    def read(self, name: str, size: int, offset: int = 0) -> bytes:
        # To open a file safely takes five calls, and to see that it is the one that is open takes one.
        if (held := self.held.get(name)) and (named := super().plain_file_status(name)):
            with self._budget.lock:
                if self.held.get(name) is held and os.path.samestat(named, held.status):
                    return os.pread(held.descriptor, size, offset)
        try:
            return super().read(name, size, offset)
        except FileNotFoundError:
            slice_name = name.removesuffix(".done")
            if slice_name in self.held and not super().plain_file_status(slice_name):
                # A network file system gives up a file that another machine deletes, open or not.
                with self._budget.lock, suppress(OSError, KeyError):
                    descriptor = self.held[slice_name].descriptor
                    if name == slice_name:
                        return os.pread(descriptor, size, offset)
                    return f"filesize:{os.fstat(descriptor).st_size}\n".encode()
            raise

    def _held_status(self, name: str) -> os.stat_result | None:
        if name in self.held:
            with self._budget.lock, suppress(OSError, KeyError):
                return os.fstat(self.held[name].descriptor)
        return None

    def _wanted(self, stream: str) -> int:
        return max(self._next.setdefault(stream, 0), self.first_needed.get(stream, 0))

    def _hold(self, stream: str, number: int) -> bool:
        earlier = f"{stream}.slice_{number - _HELD_ON_DISK}"
        with suppress(OSError):
            if not (earlier in self.held and super().plain_file_status(earlier)) and self._budget.has_room(self._owner):
                descriptor = self.open_file(name := f"{stream}.slice_{number}")
                self.held[name] = HeldSlice(self, stream, number, descriptor, os.fstat(descriptor))
                self._budget.taken[self._owner] += 1
                self._next[stream] = number + 1
                return True
        return False

    def _note_deletions(self) -> None:
        for name, held in [(name, held) for name, held in self.held.items() if not held.is_deleted]:
            named = super().plain_file_status(name)
            if (status := named or self._held_status(name)) and os.path.samestat(status, held.status):
                held.status, held.is_deleted = status, not named
                self.has_seen_deletion |= not named
            else:
                # A file that was replaced must not come back when the new one is deleted.
                self.release(held)
