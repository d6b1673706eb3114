"""Keeps a failure within the capture that it comes from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from cannstream.errors import CommandError
from cannstream.sinks.base import SinkError

Subject = TypeVar("Subject")


@contextmanager
def isolated(subject: Subject, on_failure: Callable[[Subject, Exception], None]) -> Iterator[None]:
    """Hands `on_failure` any exception of the block, except those that end the whole command."""
    try:
        yield
    except (SinkError, CommandError):
        raise
    except Exception as error:
        on_failure(subject, error)
