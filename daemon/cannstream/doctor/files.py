"""Checks what the daemon writes on the node: its state folder, and a file sink. Nothing is created or changed."""

import errno
import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

from cannstream.doctor import access
from cannstream.doctor.result import Grade, Result
from cannstream.sinks.tail import ForeignFile, repair_tail

_PROBE_FLAGS = os.O_NONBLOCK | os.O_NOCTTY
_HEAD_BYTES = 32


def is_locked(path: Path) -> bool:
    """Whether a daemon holds this file. The shared lock that asks is gone again at once."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | _PROBE_FLAGS)
        try:
            # Workers hold a rotated sink with shared locks, which this does not see. They hinder only a second daemon.
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
    return False


def check_state(folder: Path, *, in_use: bool) -> Result:
    path, existing = folder, access.nearest(folder)
    is_new = existing != folder.absolute()
    try:
        access.try_writing_in(existing)
        for name in [] if is_new else os.listdir(folder):
            path = folder / name
            is_rewritten = name == "lock" or "draft" in name
            if is_rewritten or name.startswith("revision") or name.endswith(".checkpoint"):
                with suppress(FileNotFoundError):
                    os.close(os.open(path, (os.O_RDWR if is_rewritten else os.O_RDONLY) | _PROBE_FLAGS))
    except OSError as error:
        fix = access.how_to_write(path, error, "--state-dir")
        if is_new and isinstance(error, PermissionError):
            fix = f"create it and {fix}"
        return Result(Grade.FAIL, "state", access.refusal(path, error), fix)
    if is_new:
        return Result(Grade.OK, "state", f"{folder} can be created")
    text = f"{folder} can be written" + (", and a running daemon holds it" if in_use else "")
    if (owner := folder.stat().st_uid) not in (0, os.geteuid()):
        text += f", but it belongs to {access.user(owner)}"
        return Result(Grade.WARN, "state", text, "if the daemon runs as that user, run doctor as that user too")
    return Result(Grade.OK, "state", text)


def check_file_sink(target: str, encoding: str, *, daemon_runs: bool) -> Result:
    if target in ("-", "/dev/stdout"):
        return Result(Grade.OK, "sink", "events go to standard output")
    path = Path(os.path.expanduser(target))
    try:
        _try_appending(path, encoding)
    except FileNotFoundError:
        return _check_new_file(path)
    except OSError as error:
        return _unwritable(path, error)
    except ForeignFile as error:
        fix = "move the file away, or change --sink or --encoding"
        return Result(Grade.FAIL, "sink", f"cannot append to {path}: {error}", fix)
    if path.is_file() and not daemon_runs and is_locked(path):
        fix = "stop it, or choose another --sink"
        return Result(Grade.FAIL, "sink", f"another process is writing to {path}", fix)
    return Result(Grade.OK, "sink", f"{path} can be written")


def _check_new_file(path: Path) -> Result:
    try:
        access.try_writing_in(path.resolve().parent)
    except OSError as error:
        return _unwritable(path.resolve().parent, error)
    return Result(Grade.OK, "sink", f"{path} can be created")


def _unwritable(path: Path, error: OSError) -> Result:
    return Result(Grade.FAIL, "sink", access.refusal(path, error), access.how_to_write(path, error, "--sink"))


def _try_appending(path: Path, encoding: str) -> None:
    mode = path.stat().st_mode
    if stat.S_ISFIFO(mode):
        # To open and close a pipe would tell its reader that the events have ended.
        if not os.access(path, os.W_OK, effective_ids=True):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | _PROBE_FLAGS)
    try:
        head = os.pread(descriptor, _HEAD_BYTES, 0) if stat.S_ISREG(mode) else b""
    finally:
        os.close(descriptor)
    # The daemon's own test of the encoding also repairs, so it gets a copy.
    with open(os.memfd_create("head"), "r+b", buffering=0) as copy:
        copy.write(head)
        repair_tail(copy.fileno(), encoding)
