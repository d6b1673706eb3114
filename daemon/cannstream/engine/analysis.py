"""Feeds one capture's analyzers, behind a watermark of their own, so that they seldom see a first draft.

The host and each device have feeds of their own, since a device's log can come minutes after the host's records.
Summaries have theirs, since they wait until the steps of their runs are known.

Once a second, the analyzers may advance to where the first watermark was a second earlier. Files that have gone quiet
are analyzed at once, and so are runs whose tasks had long to settle.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cannstream.analysis.analyzer import PERIOD_NS, Analyzer, AnalyzerOutput, CaptureFacts
from cannstream.analysis.runner import AnalyzerRunner
from cannstream.associate.evaluate import ACL_CALLS
from cannstream.capture.records import LAST_STAMP
from cannstream.engine.device import Device
from cannstream.engine.range_queue import RangeQueue, TableRange
from cannstream.engine.task_lookup import Published
from cannstream.metrics.progress import Counters
from cannstream.state.checkpoint import AnalysisState, RestorePoint
from cannstream.state.journal import Journal


class Sources(NamedTuple):
    """Where analyzers' input is read when it is not in a queue."""

    published: Published
    devices: Mapping[int, Device]
    read_host: Callable[[frozenset[str], int, int], Generator[None, None, TableRange]]
    # No host event after this stamp is analyzed.
    limit: int


def types_needed(kinds: Mapping[str, type[Analyzer]]) -> frozenset[str]:
    return frozenset(ACL_CALLS if name == "api" else name for kind in kinds.values() for name in kind.needs)


class _Feed:
    """Analyzers that advance together, and the input that waits for them."""

    def __init__(self, runner: AnalyzerRunner, kinds: Mapping[str, type[Analyzer]]) -> None:
        self.runner, self.types = runner, types_needed(kinds)
        needs: dict[str, set[str]] = {}
        for event_type, columns in (need for kind in kinds.values() for need in kind.needs.items()):
            needs.setdefault(event_type, set()).update(columns)
        self.runs, self.host = RangeQueue({"run": needs.pop("run", set())}), RangeQueue(needs)

    def rewind(self, is_unchanged: Callable[[RestorePoint], bool]) -> None:
        if not is_unchanged(self.runner.at):
            self.runner.rewind(is_unchanged)
            # So that a file that stays late costs one redo a second, and not one at each poll.
            self.host.watermark = self.runs.watermark = 0


class Analysis:
    """Keeps the steps, summaries, collective times and findings of a capture equal to what its events give."""

    def __init__(
        self,
        kinds: Mapping[str, type[Analyzer]],
        facts: CaptureFacts,
        saved: AnalysisState,
        journals: Path | None,
        emit: Callable[[list[AnalyzerOutput]], None],
    ) -> None:
        self._kinds, self._saved, self._journals, self._emit = kinds, saved, journals, emit
        self._facts = replace(
            facts, anchor_ns=saved.anchor_ns, cores=saved.cores, had_ordinal_ids=saved.had_ordinal_ids
        )
        # By name and device.
        self._feeds: dict[tuple[str, int | None], _Feed] = {}
        self._points: dict[tuple[str, int | None], list[RestorePoint]] = {("host", None): saved.host}
        for name, by_device in (("device", saved.devices), ("summary", saved.summaries)):
            self._points |= {(name, number): points for number, points in by_device.items()}

    @property
    def progress(self) -> object:
        return [feed.runner.at for feed in self._feeds.values()]

    def counters(self) -> list[Counters]:
        return [feed.runner.counters for feed in self._feeds.values()]

    def state(self, *, earliest: bool = False) -> AnalysisState:
        """With `earliest`, each feed has only the first point from which it can go on."""
        if not self._feeds:
            return self._saved
        facts, points = self._facts, dict(self._points)
        for key, feed in self._feeds.items():
            points[key] = [feed.runner.earliest_point()] if earliest else feed.runner.restore_points()
        devices, summaries = (
            {number: own for (name, number), own in points.items() if name == wanted and number is not None}
            for wanted in ("device", "summary")
        )
        host = points["host", None]
        return AnalysisState(host, devices, facts.anchor_ns, dict(facts.cores), facts.had_ordinal_ids, False, summaries)

    def keep_points(self) -> None:
        for feed in self._feeds.values():
            feed.runner.keep_point()

    def positions(self) -> list[tuple[int | None, RestorePoint]]:
        """How far each feed has come, with its device."""
        return [(number, feed.runner.at) for (_, number), feed in self._feeds.items()]

    def choosable_from(self, now_ns: int) -> Iterator[int]:
        analyzers = (each for feed in self._feeds.values() for each in feed.runner.analyzers)
        return filter(None, (each.choosable_from(now_ns) for each in analyzers))

    def update(self, anchor_ns: int, devices: Mapping[int, Device], deleted_until: int) -> None:
        """Take in what is known of the capture now. Comes before any input."""
        former, cores = self._facts, {number: device.cores for number, device in devices.items()}
        self._facts = replace(former, anchor_ns=anchor_ns, cores={**former.cores, **cores})
        for key in dict.fromkeys([*self._points, *product(("device", "summary"), devices)]):
            number = key[1]
            deleted = (deleted_until, 0 if number is None or number not in devices else devices[number].deleted_until)
            if feed := self._feeds.get(key) or self._open(key[0], replace(former, device=number), deleted):
                feed.runner.deleted_until = deleted
                if former.anchor_ns != anchor_ns or (number is None and former != self._facts):
                    feed.runner.restart(replace(self._facts, device=number))

    def host_published(self, window: TableRange) -> None:
        self.host_changed(window.after + 1, LAST_STAMP)
        for feed in self._feeds.values():
            feed.host.add(window)

    def host_changed(self, first: int, last: int, event_type: str | None = None) -> None:
        """The events of this type, or of any, are not as they were between these stamps."""
        for feed in self._feeds.values():
            if event_type is None or event_type in feed.host.needs:
                feed.host.drop(first, last)
                feed.rewind(lambda point: point.depends_until < first)

    def runs_sent(self, device: int, runs: TableRange) -> None:
        for (_, number), feed in self._feeds.items():
            if number == device:
                feed.rewind(lambda point: point.position <= runs.after)
                feed.runs.add(runs)

    def tick(self, watermark: int, devices: Mapping[int, Device], *, at_once: bool = False) -> None:
        """About once a second. Analyzers may go as far as was published at the tick before, or `at_once` at this."""
        for feed in self._feeds.values():
            feed.host.tick(watermark, at_once=at_once)
        self.tick_runs(devices, at_once=at_once)

    def tick_runs(self, devices: Mapping[int, Device], *, at_once: bool) -> None:
        for (_, number), feed in self._feeds.items():
            if number is not None and number in devices:
                feed.runs.tick(devices[number].sent, at_once=at_once)

    def advance(self, sources: Sources) -> Generator[None, None, bool]:
        """One range for each feed. Returns whether there may be more."""
        more = False
        for (_, number), feed in list(self._feeds.items()):
            if number is None:
                # Only a stray record can have taken it past the limit.
                feed.rewind(lambda point: point.position <= sources.limit)
            # A device's analyzers do not wait for its runs, since the profiler may delete the host's slices first.
            if not any(analyzer.is_full() for analyzer in feed.runner.analyzers):
                yield from self._feed_host(feed, feed.host.due_until, sources)
                more |= feed.runner.at.host_stamp < min(feed.host.due_until, sources.limit)
            if number is not None and number in sources.devices:
                more |= yield from self._feed_runs(feed, sources.devices[number], sources)
        return more

    def finish(self, sources: Sources, *, clean: bool) -> Iterator[None]:
        """Comes once `advance` has no more to do."""
        for (_, number), feed in list(self._feeds.items()):
            runner = feed.runner
            if number is not None and (device := sources.devices.get(number)) and device.sent:
                # A device's last periods are judged by the host's calls in the two that follow.
                until = runner.at.depends_until + int(2 * PERIOD_NS / sources.published.snapshot.view.clock.tick_ns)
                while (yield from self._feed_host(feed, until, sources)):
                    yield
                if runner.at.position < device.sent:
                    self._emit(runner.host_ended())
                while (yield from self._feed_runs(feed, device, sources)):
                    yield
            self._emit(runner.finish(clean=clean))

    def _open(self, name: str, facts: CaptureFacts, deleted_until: tuple[int, int]) -> _Feed | None:
        if not (kinds := {key: kind for key, kind in self._kinds.items() if kind.feed == name}):
            return None
        journal = Journal(
            self._journals and self._journals / (name if facts.device is None else f"{name}-{facts.device}")
        )
        runner = AnalyzerRunner(kinds, facts, self._points.get((name, facts.device), []), journal, deleted_until)
        if self._saved.from_first_drafts and not any(deleted_until):
            self._emit([output for analyzer in runner.analyzers for output in analyzer.retractions()])
            runner.restart(facts)
        # A crash may have left these at another revision, and a new process's metrics need the open findings.
        self._emit([output for analyzer in runner.analyzers for output in analyzer.revisable()])
        return self._feeds.setdefault((name, facts.device), _Feed(runner, kinds))

    def _feed_host(self, feed: _Feed, until: int, sources: Sources) -> Generator[None, None, bool]:
        after, until = feed.runner.at.host_stamp, min(until, sources.limit)
        if after >= until:
            return False
        window = yield from feed.host.take(after, until, partial(sources.read_host, feed.types))
        self._emit(feed.runner.host_events(None if window.is_deleted else window.tables, window.until))
        return True

    def _feed_runs(self, feed: _Feed, device: Device, sources: Sources) -> Generator[None, None, bool]:
        runner = feed.runner
        if runner.at.position >= (until := min(feed.runs.due_until, device.sent)):
            return False
        runs = yield from feed.runs.take(runner.at.position, until, partial(device.read_again, sources.published))
        table, until, stamp = runs.tables.get("run"), runs.until, 0
        if table:
            stamp = device.last_host_stamp(table, sources.published.snapshot.view.clock)
            while (yield from self._feed_host(feed, stamp, sources)):
                yield
            if (ready := min((each.ready_for(table) for each in runner.analyzers), default=len(table))) < len(table):
                until = int(table.measures["place"][ready]) if ready else runs.after
                feed.runs.put_back(TableRange(until, runs.until, {"run": table[ready:].only(feed.runs.needs["run"])}))
                if not (table := table[:ready]):
                    return False
        self._emit(runner.device_runs(table, until, stamp))
        return True
