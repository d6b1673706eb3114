"""Digests of the latest events that were sent, so that one that is worked out again and has not changed is not sent.

Nothing here is saved: after a crash it is not known what was sent last, so all that is worked out again is sent.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from cannstream.capture.records import Flags, Ints, Rows
from cannstream.events.choice import Choice
from cannstream.events.table import Table, memoized

# At 16 bytes each.
MAX_REMEMBERED = 250_000
_MAX_PARTS = 1024
_UNKNOWN = 0
_ODD = 0x2545F4914F6CDD1D


class SentEvents:
    """Tells which events of one type differ from what was last sent for their ids. In doubt, an event differs."""

    def __init__(self) -> None:
        # Numbers that stand for ids, in order, with their digests. No number is in two parts.
        self._parts: deque[tuple[Ints, Ints]] = deque()
        self._count = 0

    def note(self, table: Table) -> tuple[Flags, Flags]:
        """These are about to be sent. Returns which of them are known to have been, and which of them differ."""
        numbers, digests = _numbers(table.keys), _digests(table)
        is_known, differs = np.zeros(len(table), bool), np.ones(len(table), bool)
        for rows, remembered, at in self._find(numbers):
            is_known[rows], differs[rows] = True, remembered[at] != digests[rows]
            remembered[at] = digests[rows]
        if len(new := np.flatnonzero(~is_known)):
            new = new[np.argsort(numbers[new], kind="stable")]
            self._parts.append((numbers[new], digests[new]))
            self._count += len(new)
        while self._count > MAX_REMEMBERED or len(self._parts) > _MAX_PARTS:
            self._count -= len(self._parts.popleft()[0])
        return is_known, differs

    def holds(self, keys: Rows) -> Flags:
        held = np.zeros(len(keys), bool)
        for rows, remembered, at in self._find(_numbers(keys)):
            held[rows] = remembered[at] != _UNKNOWN
        return held

    def forget(self, keys: Rows) -> None:
        """These are retracted."""
        for _, remembered, at in self._find(_numbers(keys)):
            remembered[at] = _UNKNOWN

    def _find(self, numbers: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
        """For each part that may have some: their rows, its digests, and their places in it."""
        if not len(numbers):
            return
        least, most = int(numbers.min()), int(numbers.max())
        for known, digests in self._parts:
            if known.item(-1) >= least and known.item(0) <= most:
                at = np.minimum(known.searchsorted(numbers), len(known) - 1)
                rows = np.flatnonzero(known[at] == numbers)
                yield rows, digests, at[rows]


def _numbers(keys: Rows) -> Ints:
    """They rise along a file. Two ids that share one are only sent more often, since a digest covers the whole id."""
    numbers: Ints = keys["place"].astype(np.int64) + keys["number"].astype(np.int64) * _ODD
    return numbers


_template_digest = memoized(lambda template: hash(repr(template)))


def _digests(table: Table) -> Ints:
    digests: Ints = table.templates.mapped(_template_digest, np.int64)
    columns: list[Any] = [table.keys, *table.columns.values()]
    for column in columns:
        if isinstance(column, Choice):
            parts = [column.mapped(lambda shared: hash(repr(shared.value)), np.int64)]
        else:
            parts = [column[name] for name in column.dtype.names] if column.dtype.names else [column]
        for part in parts:
            digests ^= part.astype(np.int64, copy=False)
            digests *= _ODD
            digests ^= digests >> 32 & 0xFFFFFFFF
    return digests | 1
