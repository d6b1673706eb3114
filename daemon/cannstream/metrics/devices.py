"""How a device's time divides into work, idleness and communication."""

import numpy as np

from cannstream.events.roles import Role
from cannstream.events.table import Ints

MAX_POINTS = 8192


class Cover:
    """The length of the union of intervals that come in order of their ends.

    A long interval can reach back over many that came before it, so the length covered up to each recent edge is kept.
    Older edges are thinned out, and what lies between them is interpolated.
    """

    def __init__(self) -> None:
        self._edges: Ints = np.zeros(1, np.int64)
        self._covered: Ints = np.zeros(1, np.int64)

    @property
    def length(self) -> int:
        return int(self._covered[-1])

    def add(self, begins: Ints, ends: Ints) -> None:
        in_order = np.searchsorted(ends, self._edges[-1])
        begins, ends = begins[in_order:], ends[in_order:]
        if not len(ends):
            return
        reach = np.minimum.accumulate(begins[::-1])[::-1]
        after_gaps = np.flatnonzero(reach[1:] > ends[:-1]) + 1
        edges = np.empty(2 * len(after_gaps) + 2, np.int64)
        edges[0], edges[1:-1:2], edges[2::2], edges[-1] = reach[0], ends[after_gaps - 1], reach[after_gaps], ends[-1]
        kept = int(np.searchsorted(self._edges, edges[0]))
        growth = np.zeros_like(edges)
        growth[0], growth[1::2] = self._covered_at(int(edges[0]), kept), edges[1::2] - edges[::2]
        self._edges = np.concatenate([self._edges[:kept], edges])
        self._covered = np.concatenate([self._covered[:kept], np.cumsum(growth)])
        if (count := len(self._edges)) > MAX_POINTS:
            old = count - MAX_POINTS // 2
            chosen = np.concatenate([np.linspace(0, old - 1, MAX_POINTS // 8, dtype=np.int64), np.arange(old, count)])
            self._edges, self._covered = self._edges[chosen], self._covered[chosen]

    def _covered_at(self, time: int, following: int) -> int:
        if following == 0:
            return 0
        if following == len(self._edges):
            return self.length
        before, after = self._edges[following - 1 : following + 1].tolist()
        low, high = self._covered[following - 1 : following + 1].tolist()
        return int(low + (high - low) * (time - before) // (after - before))


class Timeline:
    """One device, as one capture sees it."""

    def __init__(self) -> None:
        self._work, self._kernels, self._communication, self._either = Cover(), Cover(), Cover(), Cover()
        self._first: int | None = None
        self._last = 0
        self._reported = [0] * 5

    def add(self, begins: Ints, ends: Ints, roles: Ints) -> list[int]:
        """The growth of observed, busy, idle, communication and exposed time."""
        if (ends[1:] < ends[:-1]).any():
            order = np.argsort(ends, kind="stable")
            begins, ends, roles = begins[order], ends[order], roles[order]
        earliest = int(begins.min())
        self._first = earliest if self._first is None else min(self._first, earliest)
        self._last = max(self._last, int(ends[-1]))
        kernels, communication = roles == int(Role.KERNEL), roles >= int(Role.TRANSFER)
        for cover, rows in (
            (self._work, (roles != int(Role.NOTHING)) & (roles != int(Role.PEER_WAIT))),
            (self._kernels, kernels),
            (self._communication, communication),
            (self._either, kernels | communication),
        ):
            cover.add(begins[rows], ends[rows])
        observed, busy = self._last - self._first, self._work.length
        exposed = self._either.length - self._kernels.length
        # A run that is reported later can cover time that was counted as idle or exposed. A counter may not fall, so
        # it stands still until that is made up.
        totals = list(map(max, (observed, busy, observed - busy, self._communication.length, exposed), self._reported))
        growth = [now - before for now, before in zip(totals, self._reported, strict=True)]
        self._reported = totals
        return growth
