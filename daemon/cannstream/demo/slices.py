"""A capture's data folder, written as the collector writes it: appends, slices, `.done` files and aging."""

import os
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

SLICE_BYTES = 2 << 20


def append(path: Path, data: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
        file.write(data)


def mark_done(path: Path) -> None:
    append(_done(path), f"filesize:{path.stat().st_size}\n".encode())


def _done(path: Path) -> Path:
    return path.with_name(f"{path.name}.done")


@dataclass(slots=True)
class _OpenSlice:
    """The slice of a series that is being appended to."""

    number: int = 0
    # With what is not yet on disk.
    size: int = 0
    unwritten: bytearray = field(default_factory=bytearray)


class SliceFolder:
    """Series of files called `<name>.slice_<n>`. What is given to one `add` stays in one slice."""

    def __init__(self, path: Path, slice_bytes: int = SLICE_BYTES, storage_limit: int | None = None) -> None:
        path.mkdir(0o750)
        self._path = path
        self._slice_bytes = slice_bytes
        self._storage_limit = storage_limit
        self._open: dict[str, _OpenSlice] = {}
        self._stored = 0
        self._deletable: deque[tuple[Path, int]] = deque()

    def add(self, name: str, data: bytes) -> None:
        current = self._open.setdefault(name, _OpenSlice())
        current.unwritten += data
        current.size += len(data)
        self._stored += len(data)
        if current.size >= self._slice_bytes:
            self._close(name, current)

    def flush(self) -> None:
        for name, current in self._open.items():
            self._write(name, current)

    def close_slices(self) -> None:
        """Finish every open slice. What is added later begins new ones."""
        for name, current in self._open.items():
            if current.size:
                self._close(name, current)

    def _slice(self, name: str, current: _OpenSlice) -> Path:
        return self._path / f"{name}.slice_{current.number}"

    def _write(self, name: str, current: _OpenSlice) -> None:
        if current.unwritten:
            append(self._slice(name, current), bytes(current.unwritten))
            current.unwritten.clear()

    def _close(self, name: str, current: _OpenSlice) -> None:
        self._write(name, current)
        path = self._slice(name, current)
        mark_done(path)
        if not name.startswith("unaging."):
            self._deletable.append((path, current.size))
        current.number += 1
        current.size = 0
        self._age()

    def _age(self) -> None:
        while self._storage_limit is not None and self._deletable and self._stored > self._storage_limit // 2:
            path, size = self._deletable.popleft()
            path.unlink()
            _done(path).unlink()
            self._stored -= size
