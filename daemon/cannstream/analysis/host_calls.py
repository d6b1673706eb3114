"""The host's recent ACL calls, kept in little room until the device's logs say when it was idle."""

from collections import Counter

import numpy as np
from msgspec import Struct

from cannstream.analysis.periods import PERIOD_NS, by_period
from cannstream.events.table import Ints, Table

# Calls this long are kept one by one. Shorter ones are only summed.
LONG_NS = 1_000_000
MAX_LONG_CALLS = 256
MAX_NAMES = 128
MAX_NAME = 128
MAX_PERIODS = 4096


class _Calls(Struct, array_like=True):
    """Those that returned in one period."""

    short_ns: dict[str, int] = {}
    # The length, beginning and name of each.
    long: list[tuple[int, int, str]] = []


class HostCalls(Struct):
    """Tells how much of a period's idle time each call took: long calls exactly, and short ones by their share."""

    periods: dict[int, _Calls] = {}

    def add(self, table: Table) -> None:
        templates = table.templates.compact()
        names = [
            template.fields.get("name", "")[:MAX_NAME] if template.fields["level"] == "acl" else ""
            for template in templates.values
        ]
        begins, ends = table.numbers("time_ns"), table.numbers("end_ns")
        for period, part in by_period(ends):
            index, lengths = templates.index[part], np.maximum(ends[part] - begins[part], 0)
            is_long = lengths >= LONG_NS
            sums = np.bincount(index, np.where(is_long, 0, lengths), len(names)).tolist()
            short = [(name, int(total)) for name, total in zip(names, sums, strict=True) if name and total]
            rows = np.flatnonzero(is_long)
            found = zip(lengths[rows].tolist(), begins[part][rows].tolist(), index[rows].tolist(), strict=True)
            long = [(length, begin, names[at]) for length, begin, at in found if names[at]]
            if short or long:
                self._add(period, short, long)

    def _add(self, period: int, short: list[tuple[str, int]], long: list[tuple[int, int, str]]) -> None:
        calls = self.periods.setdefault(period, _Calls())
        for name, total in short:
            calls.short_ns[name] = calls.short_ns.get(name, 0) + total
        if len(calls.short_ns) > MAX_NAMES:
            calls.short_ns = dict(sorted(calls.short_ns.items())[:MAX_NAMES])
        if long:
            calls.long = sorted([*calls.long, *long])[-MAX_LONG_CALLS:]
        if len(self.periods) > MAX_PERIODS:
            del self.periods[min(self.periods)]

    def keep(self, period: int, latest: int) -> None:
        """Forget all but the periods around `period`, and those from the one before `latest` on."""
        self.periods = {n: calls for n, calls in self.periods.items() if abs(n - period) <= 1 or n >= latest - 1}

    def within(self, period: int, idle: Ints, observed_ns: int) -> dict[str, int]:
        """Each call's time in a period's gaps, given the idle time in each of its equal bins."""
        edges, so_far = np.linspace(0, PERIOD_NS, len(idle) + 1), np.concatenate([[0], np.cumsum(idle)])
        spent: Counter[str] = Counter()
        for name, total in self.periods.get(period, _Calls()).short_ns.items():
            # A short wait for the device lies in its busy time, by its nature.
            if "Synchronize" not in name:
                spent[name] = min(total, observed_ns) * int(so_far[-1]) // observed_ns
        long = [call for number in (period, period + 1) for call in self.periods.get(number, _Calls()).long]
        if long:
            lengths, begins, names = zip(*long, strict=True)
            starts = np.array(begins) - period * PERIOD_NS
            overlaps = np.interp(starts + lengths, edges, so_far) - np.interp(starts, edges, so_far)
            for name, overlap in zip(names, overlaps.tolist(), strict=True):
                spent[name] += round(overlap)
        return dict(+spent)
