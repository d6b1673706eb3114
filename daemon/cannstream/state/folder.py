"""The state folder: a lock, the revision lease, and a file for each capture's checkpoint."""

import fcntl
import logging
import os
from pathlib import Path

from cannstream.errors import CommandError
from cannstream.state.revisions import Revisions

log = logging.getLogger(__name__)

_SUFFIX = ".checkpoint"


class StateFolder:
    def __init__(self, path: Path) -> None:
        """Holds the folder's lock until `close`, or until the process ends in any way."""
        self.path = path
        self._worker = ""
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
        except OSError as error:
            raise CommandError(f"cannot use the state folder {path}: {error.strerror}; set --state-dir") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._replace("probe", b"probe", durable=False)
            (path / "probe").unlink()
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise CommandError(f"another cannstream daemon is using the state folder {path}") from None
            raise CommandError(f"cannot write to the state folder {path}: {error.strerror}; set --state-dir") from None

    def close(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1

    def write_as_worker(self, number: int) -> None:
        """Forked workers share the lock and the checkpoints. Each has its own drafts and its own lease."""
        self._worker = f".{number}"

    def revisions(self) -> Revisions:
        """Above every lease, since any worker of an earlier start may have had this one's captures."""
        return Revisions(max(map(_read_lease, self.path.glob("revision*")), default=0), self._save_lease)

    def keys(self) -> list[str]:
        return [path.name.removesuffix(_SUFFIX) for path in self.path.glob(f"*{_SUFFIX}")]

    def file(self, key: str) -> Path:
        return self.path / (key + _SUFFIX)

    def save(self, key: str, data: bytes) -> None:
        self._replace(key + _SUFFIX, data, durable=True)

    def _save_lease(self, lease: int) -> None:
        try:
            self._replace(f"revision{self._worker}", b"%d\n" % lease, durable=False)
        except OSError as error:
            # Checkpoints will fail in the same way and say so. Revisions still rise for as long as the clock does.
            log.debug("cannot save the revision lease: %s", error)

    def _replace(self, name: str, data: bytes, *, durable: bool) -> None:
        """A crash leaves the old file or the new one. The folder is not synced: an older checkpoint is as sound."""
        # One name for each thread that writes, so that crashes leave no litter.
        draft = self.path / (("checkpoint.draft" if durable else "draft") + self._worker)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(self.path / name)


def _read_lease(path: Path) -> int:
    try:
        lease = int(path.read_bytes())
    except (OSError, ValueError):
        return 0
    return lease if 0 < lease < 2**53 else 0
