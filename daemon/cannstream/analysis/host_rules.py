"""Counts what a job's host does, and has the rules judge it at the end of each period.

A finding is revised when its count has grown tenfold, and when the capture ends. It is cleared when its rule no longer
holds, and a rule on calls also after five minutes with no such call. A capture's end clears nothing. Past the limit on
findings, the first found are kept and, among those found together, the most frequent.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np
from msgspec import Struct, field

from cannstream.analysis import rules
from cannstream.analysis.analyzer import PERIOD_NS, Analyzer, AnalyzerOutput, by_period
from cannstream.analysis.rules import Count, Key
from cannstream.analysis.tracker import FindingTracker
from cannstream.events.choice import Choice
from cannstream.events.roles import is_communication
from cannstream.events.table import EventTemplate, Ints, Table

MAX_KEYS = 512
MAX_FINDINGS_OF_A_RULE = 10


class _RulesState(Struct):
    """What `HostRules` saves."""

    # By what is counted, and then by what tells its cases apart.
    counts: dict[str, dict[Key, Count]] = {}
    first_ns: int = 0
    period: int = 0
    last_ns: int = 0
    tracker: FindingTracker = field(default_factory=FindingTracker, name="docket")


class HostRules(Analyzer):
    """Emits the findings of `rules`, from counts since the capture began."""

    needs: ClassVar = {"task": ("time_ns", "hccl"), "api": ("time_ns", "end_ns")}
    emits = "finding"
    _state: _RulesState
    _state_type = _RulesState

    def host_events(self, tables: Mapping[str, Table]) -> Iterator[AnalyzerOutput]:
        state = self._state
        parts: dict[int, list[Table]] = defaultdict(list)
        for table in (tables.get("task"), _acl_calls(tables.get("api"))):
            if table:
                for period, rows in by_period(_times(table)):
                    parts[period].append(table if rows == slice(None) else table[rows])
        for period in sorted(parts):
            if period > state.period:
                yield from self._judge((state.period + 1) * PERIOD_NS, final=False)
                state.period = period
            for part in parts[period]:
                self._count(part)

    def revisable(self) -> list[AnalyzerOutput]:
        return self._state.tracker.latest()

    def finish(self, *, clean: bool) -> Iterator[AnalyzerOutput]:
        return self._judge(self._state.last_ns, final=True)

    def _count(self, table: Table) -> None:
        times, templates = _times(table), table.templates
        if table.type == "api":
            calls = templates.classified(rules.classify_call)
            if any(calls.values):
                self._add(calls, times, np.maximum(times - table.numbers("time_ns"), 0))
            return
        state = self._state
        state.first_ns, state.last_ns = state.first_ns or int(times[0]), max(state.last_ns, int(times[-1]))
        self._add(templates.classified(rules.classify_task), times)
        if len(rows := templates.mapped(is_communication).nonzero()[0]):
            self._add(table.shared("hccl")[rows].classified(rules.classify_transfer), times[rows])

    def _add(self, column: Choice[rules.Classes], times: Ints, ns: Ints | None = None) -> None:
        state, rows = self._state, np.bincount(column.index)
        firsts = np.empty_like(rows)
        firsts[column.index[::-1]] = times[::-1]
        lengths = rows if ns is None else np.bincount(column.index, ns).astype(np.int64)
        (used,) = rows.nonzero()
        for at, number, first_ns, length in np.array([used, rows[used], firsts[used], lengths[used]]).T.tolist():
            for name, key in column.values[at]:
                counts = state.counts.setdefault(name, {})
                count = counts.get(key) or counts.setdefault(key, Count(first_ns))
                count.number += number
                count.ns += 0 if ns is None else length
                count.first_ns, count.period = min(count.first_ns, first_ns), state.period
                # Which keys stay must not depend on the order in which they came.
                if len(counts) > MAX_KEYS:
                    del counts[max(counts)]

    def _judge(self, now_ns: int, *, final: bool) -> Iterator[AnalyzerOutput]:
        state, tracker = self._state, self._state.tracker
        seen = rules.Observations(state.counts, self.facts.cores, state.last_ns - state.first_ns, state.period)
        emitted = Counter(entry.fields["rule"] for entry in tracker.entries.values())
        holding = set()
        for violation in sorted(rules.judge(seen), key=lambda violation: (-violation.weight, violation.about)):
            rule = violation.fields["rule"]
            suffix = f"{rule}-{hashlib.blake2s(violation.about.encode(errors='replace'), digest_size=6).hexdigest()}"
            if suffix not in tracker.entries:
                if emitted[rule] >= MAX_FINDINGS_OF_A_RULE:
                    continue
                emitted[rule] += 1
            holding.add(suffix)
            yield from tracker.report(suffix, violation.fields, violation.weight, final=final)
        for suffix in sorted(tracker.entries.keys() - holding):
            yield from tracker.clear(suffix, now_ns)


def _times(table: Table) -> Ints:
    return table.numbers("end_ns" if table.type == "api" else "time_ns")


def _acl_calls(calls: Table | None) -> Table | None:
    """Whether other levels are there depends on `--types`, and a violation must not."""
    return calls and calls.where(calls.templates.mapped(_is_acl_call))


def _is_acl_call(call: EventTemplate) -> bool:
    return bool(call.fields["level"] == "acl")
