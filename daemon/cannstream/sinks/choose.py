"""Turns the value of `--sink` into a sink."""

import errno
import fcntl
import logging
import os
import re
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

from cannstream.kafka.connection import BrokerError, KafkaOptions, parse_address
from cannstream.sinks.base import Sink, SinkError
from cannstream.sinks.stream import StreamSink, WriteLock
from cannstream.sinks.tail import ForeignFile, repair_tail

log = logging.getLogger(__name__)

_CHOICES = "use -, a file name or kafka://HOST:PORT/TOPIC"
_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+._-]*(?=:/)|(?i:kafka)(?=:))")


def open_sink(target: str, encoding: str, *, append: bool, kafka: KafkaOptions, shared: bool = False) -> Sink:
    """A sink that is not yet started. A file is opened at once, and emptied unless `append` is set.

    A `shared` sink may be started by each of several forked processes.
    """
    if scheme := _SCHEME.match(target):
        if scheme[1].lower() != "kafka":
            raise SinkError(f"there is no sink for {scheme[1]}:// addresses; {_CHOICES}")
        return _open_kafka(target, encoding, kafka)
    if not target.strip() or "\0" in target:
        raise SinkError(f"{target!r} is not a sink; {_CHOICES}")
    to_stdout = target in ("-", "/dev/stdout")
    name = "standard output" if to_stdout else repr(target)
    write_lock = WriteLock() if shared else None
    try:
        if to_stdout:
            return StreamSink(name, os.dup(1), encoding, write_lock=write_lock)
        path = Path(os.path.expanduser(target))
        if path.is_fifo():
            # Workers share one descriptor, or the first to finish could end the reader before the last had begun.
            opener = partial(os.open, path, os.O_WRONLY)
            return StreamSink(name, opener() if shared else opener, encoding, write_lock=write_lock)
        reopen = partial(_reopen, path.absolute(), encoding, shared) if append else None
        return StreamSink(name, _open_file(path, encoding, append), encoding, reopen, write_lock=write_lock)
    except OSError as error:
        raise SinkError(f"cannot write to {name}: {error.strerror}") from None


def _open_kafka(url: str, encoding: str, options: KafkaOptions) -> Sink:
    try:
        address = parse_address(url)
        # Importing aiokafka takes time and memory that the other sinks need not pay.
        from cannstream.sinks.kafka import KafkaSink

        return KafkaSink(address, encoding, options)
    except BrokerError as error:
        raise SinkError(str(error)) from None


def _open_file(path: Path, encoding: str, append: bool, lock: int = fcntl.LOCK_EX) -> int:
    access = os.O_RDWR if append else os.O_WRONLY
    descriptor = os.open(path, access | os.O_CREAT | os.O_APPEND | os.O_NOCTTY, 0o666)
    try:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            _lock(descriptor, lock)
            if append and (cut := repair_tail(descriptor, encoding)):
                log.warning("cut a half-written event (%d bytes) off the end of %r", cut, str(path))
            # ext4 takes a file that was truncated, even an empty one, for a replacement and flushes it on close.
            elif not append and os.fstat(descriptor).st_size:
                os.ftruncate(descriptor, 0)
    except BaseException as error:
        os.close(descriptor)
        if isinstance(error, ForeignFile):
            raise SinkError(f"cannot append to {str(path)!r}: {error}") from None
        raise
    return descriptor


def _reopen(path: Path, encoding: str, shared: bool, descriptor: int) -> int | None:
    """The file now at `path`, if the one that is open was rotated or removed."""
    with suppress(FileNotFoundError):
        if os.path.samestat(path.stat(), os.fstat(descriptor)):
            return None
    log.info("%r was moved or removed, so events go to a new file of that name", str(path))
    # Each worker opens it for itself. A shared lock still keeps out a command that is starting.
    return _open_file(path, encoding, append=True, lock=fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def _lock(descriptor: int, kind: int) -> None:
    """Keeps a second writer from taking the first one's write in progress for a torn event."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OSError(errno.EBUSY, "another process is writing to it") from None
    except OSError as error:
        log.debug("this file system has no locks: %s", error.strerror)
