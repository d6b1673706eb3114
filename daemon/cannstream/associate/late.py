"""Finds the ranges of time whose events, already sent, may be changed by records that have arrived since.

The answer errs on the wide side. Comparing the events before and after tells which really changed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from cannstream.associate.acl_graphs import GRAPH_TAGS, AclGraphs, era_at, era_of
from cannstream.associate.batches import by_stream
from cannstream.associate.paths import has_details, on_path
from cannstream.associate.window import Source
from cannstream.capture.names import NameKey
from cannstream.capture.records import ACL, LAST_STAMP, NODE, Ints, Records

# A first and a last stamp, both included.
Range = tuple[int, int]

_ANCHORS = ("task_track", "fusion_op_info")
_NOT_ON_SPANS = (*GRAPH_TAGS, "graph_id_map", "expand_stream_spec")
# Past these, ranges are widened and not worked out one by one.
_MAX_RANGES = 128
_MAX_CHAIN = 32
_MAX_NAMES = 4096
_MAX_STREAMS = 4096


def merged(ranges: Iterable[Range]) -> list[Range]:
    result: list[Range] = []
    for first, last in sorted(ranges):
        if result and first <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(result[-1][1], last))
        elif first <= last:
            result.append((first, last))
    return result


def _hull(one: Range | None, other: Range) -> Range:
    return other if one is None else (min(one[0], other[0]), max(one[1], other[1]))


@dataclass(slots=True)
class Unresolved:
    """What sent events lacked, and where they lie."""

    names: dict[NameKey, Range] = field(default_factory=dict)
    # For names past the limit, which are not told apart.
    any_name: Range | None = None
    # Kernels outside node spans, by stream and ACL graph era: their stamps and their task ids.
    kernels: dict[tuple[int, int], tuple[Range, Range]] = field(default_factory=dict)
    any_kernel: Range | None = None

    def note_names(self, missing: Iterable[NameKey], stamps: Range) -> None:
        for key in missing:
            if key in self.names or len(self.names) < _MAX_NAMES:
                self.names[key] = _hull(self.names.get(key), stamps)
            else:
                self.any_name = _hull(self.any_name, stamps)

    def named(self, changed: dict[NameKey, str | None]) -> list[Range]:
        """The ranges that new names affect. `changed` gives each one's former text."""
        ranges = [self.names[key] for key in changed.keys() & self.names.keys()]
        if any(former is not None for former in changed.values()):
            return [(0, LAST_STAMP)]
        return [*ranges, self.any_name] if changed and self.any_name else ranges

    def forget_names(self, changed: dict[NameKey, str | None]) -> None:
        for key in changed.keys() & self.names.keys():
            del self.names[key]

    def note_kernels(self, streams: Ints, tasks: Ints, stamps: Ints, graphs: AclGraphs) -> None:
        for stream, rows in by_stream(streams):
            if len(self.kernels) >= _MAX_STREAMS and self.any_kernel:
                self.any_kernel = _hull(self.any_kernel, (int(stamps.min()), int(stamps.max())))
                return
            begun = graphs.graphs(stream)
            eras = np.searchsorted(np.array([graph.stamp for graph in begun[1:]], np.int64), stamps[rows], "right")
            for same_era in np.split(rows, np.flatnonzero(np.diff(eras)) + 1):
                times = (int(stamps[same_era[0]]), int(stamps[same_era[-1]]))
                ids = (int(tasks[same_era].min()), int(tasks[same_era].max()))
                key = (stream, era_at(times[0], begun))
                if key in self.kernels or len(self.kernels) < _MAX_STREAMS:
                    known_times, known_ids = self.kernels.get(key, (None, None))
                    self.kernels[key] = (_hull(known_times, times), _hull(known_ids, ids))
                else:
                    self.any_kernel = _hull(self.any_kernel, times)

    def described(self, before: AclGraphs, now: AclGraphs, watermark: int) -> list[Range]:
        """The ranges that new ACL graph records affect."""
        entries = now.catalog.entries[before.count : now.count]
        ranges = {self.any_kernel} if entries and self.any_kernel else set()
        graphs = {stream: now.graphs(stream) for stream in {entry.stream for entry in entries}}
        for entry in entries:
            if entry.task is not None:
                times, ids = self.kernels.get((entry.stream, era_of(entry, graphs[entry.stream])), (None, (1, 0)))
                ranges.update([times] if times and ids[0] <= entry.task <= ids[1] else [])
                continue
            ranges.add((entry.stamp, LAST_STAMP))
            # It may move descriptions that came before it, or tasks, to another era.
            if entry.stamp <= max(watermark, before.newest_description):
                ranges.update(times for (stream, _), (times, _) in self.kernels.items() if stream == entry.stream)
        return list(ranges)


def horizon(source: Source, watermark: int) -> int:
    """No record after this stamp can change a sent event: it is where the last span with such details ends."""
    ends = (spans.last[has_details(spans)].max(initial=0) for spans in source.fetch("api_event", watermark, watermark))
    return max(watermark, int(max(ends, default=0)))


class Lateness:
    """Takes the records that have arrived up to the horizon, and gives the ranges to look at again."""

    def __init__(self, source: Source, watermark: int, api_levels: tuple[int, ...] | None) -> None:
        """`api_levels` are the levels whose spans are events themselves; None stands for all."""
        self._source, self._watermark, self._api_levels = source, watermark, api_levels
        self._certain: list[Range] = []
        self._by_thread: dict[int, list[Range]] = defaultdict(list)
        self._any_thread: Range | None = None
        # The earliest stamp of a record that describes tasks. Long acl calls are often late, and seldom matter.
        self.earliest = LAST_STAMP

    def note(self, tag: str, records: Records) -> None:
        if tag in _NOT_ON_SPANS or not len(records):
            return
        if tag in _ANCHORS:
            self._certain.append((int(records.first.min()), int(records.last.max())))
        if tag == "api_event":
            levels = self._api_levels
            ends = records.last if levels is None else records.last[np.isin(records["level"], levels)]
            if len(ends := ends[ends <= self._watermark]):
                self._certain.append((int(ends.min()), int(ends.max())))
            records = records.where(on_path(records))
        self.earliest = int(records.first[records["level"] != ACL].min(initial=self.earliest))
        threads = np.unique(records["thread"]).tolist()
        if len(threads) + len(self._by_thread) > _MAX_RANGES * 2:
            self._any_thread = _hull(self._any_thread, (int(records.first.min(initial=LAST_STAMP)), LAST_STAMP))
            return
        for thread in threads:
            own = records["thread"] == thread
            self._by_thread[thread].append((int(records.first[own].min()), int(records.last[own].max())))

    def ranges(self) -> Iterator[Range | None]:
        """Yields None after work that found nothing, so that the caller can attend to other things."""
        yield from merged(self._certain)
        if self._any_thread:
            yield self._widen_left(None, self._any_thread[0]), LAST_STAMP
        for thread, ranges in self._by_thread.items():
            ranges = merged(ranges)
            for first, last in ranges if len(ranges) <= _MAX_RANGES else [(ranges[0][0], ranges[-1][1])]:
                anchors = self._anchors(thread, self._widen_left(thread, first), self._widen_right(thread, first, last))
                yield anchors and (self._widen_left(thread, anchors[0]), anchors[1])

    def _spans_at(self, thread: int | None, stamp: int) -> Iterator[Records]:
        for spans in self._source.fetch("api_event", stamp, stamp):
            yield spans.where(on_path(spans) & (thread is None or spans["thread"] == thread))

    def _widen_left(self, thread: int | None, stamp: int) -> int:
        """To the begin of the node and hccl spans that hold it, whose other tasks share their details."""
        begins = (spans.first[has_details(spans)].min(initial=stamp) for spans in self._spans_at(thread, stamp))
        return int(min(begins, default=stamp))

    def _widen_right(self, thread: int, first: int, last: int) -> int:
        """Over the spans that may have become redundant or stopped being so, then over those with details."""
        for _ in range(_MAX_CHAIN):
            found = list(self._spans_at(thread, last))
            ends = (spans.last[(spans["level"] != NODE) & (spans.first >= first)].max(initial=0) for spans in found)
            chain = int(max(ends, default=0))
            if chain <= last:
                return max([last, *(int(spans.last[has_details(spans)].max(initial=0)) for spans in found)])
            last = chain
        return LAST_STAMP

    def _anchors(self, thread: int, first: int, last: int) -> Range | None:
        found = None
        for tag in _ANCHORS:
            for records in self._source.fetch(tag, first, last):
                if len(stamps := records["stamp"][records["thread"] == thread]):
                    found = _hull(found, (int(stamps.min()), int(stamps.max())))
        return found
