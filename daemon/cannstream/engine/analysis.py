"""Feeds one capture's analyzers, behind a watermark of their own, so that they seldom see a first draft.

The host and each device have a feed of their own, since a device's log can come minutes after the host's records.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from cannstream.analysis.analyzer import PERIOD_NS, Analyzer, AnalyzerOutput, CaptureFacts
from cannstream.analysis.runner import AnalyzerRunner
from cannstream.associate.evaluate import ACL_CALLS
from cannstream.capture.records import LAST_STAMP
from cannstream.engine.device import Device
from cannstream.engine.range_queue import RangeQueue, ReadAgain, TableRange
from cannstream.engine.task_lookup import Published
from cannstream.metrics.progress import Counters
from cannstream.state.checkpoint import AnalysisState, RestorePoint
from cannstream.state.journal import Journal

ReadHost = Callable[[frozenset[str], int, int], Generator[None, None, TableRange]]


def types_needed(kinds: Mapping[str, type[Analyzer]]) -> frozenset[str]:
    return frozenset(ACL_CALLS if name == "api" else name for kind in kinds.values() for name in kind.needs)


class _Feed:
    """The analyzers of the host or of one device, and the input that waits for them."""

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
    """Keeps the steps, collective times and findings of a capture equal to what its published events give."""

    def __init__(
        self,
        kinds: Mapping[str, type[Analyzer]],
        saved: AnalysisState,
        journals: Path | None,
        emit: Callable[[list[AnalyzerOutput]], None],
    ) -> None:
        self._kinds, self._saved, self._journals, self._emit = kinds, saved, journals, emit
        self._facts = CaptureFacts(saved.anchor_ns, None, saved.cores, saved.had_ordinal_ids)
        # By device, with the host's under None.
        self._feeds: dict[int | None, _Feed] = {}

    @property
    def progress(self) -> object:
        return [feed.runner.at for feed in self._feeds.values()]

    def counters(self) -> list[Counters]:
        return [feed.runner.counters for feed in self._feeds.values()]

    def state(self) -> AnalysisState:
        if not self._feeds:
            return self._saved
        points = {number: feed.runner.restore_points() for number, feed in self._feeds.items()}
        host = points.pop(None, self._saved.host)
        devices = self._saved.devices | {number: own for number, own in points.items() if number is not None}
        return AnalysisState(host, devices, self._facts.anchor_ns, dict(self._facts.cores), self._facts.had_ordinal_ids)

    def update(self, anchor_ns: int, devices: Mapping[int, Device], deleted_until: int) -> None:
        """Take in what is known of the capture now. Comes before any input."""
        cores = {**self._facts.cores, **{number: device.cores for number, device in devices.items()}}
        self._facts = replace(self._facts, anchor_ns=anchor_ns, cores=cores)
        for number in (None, *self._saved.devices.keys() | devices.keys()):
            deleted = (deleted_until, 0 if number is None or number not in devices else devices[number].deleted_until)
            if feed := self._feeds.get(number) or self._open(number, deleted):
                feed.runner.deleted_until = deleted
                facts = self._facts if number is None else replace(feed.runner.facts, anchor_ns=anchor_ns)
                if facts != feed.runner.facts:
                    feed.runner.restart(facts)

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
        if feed := self._feeds.get(device):
            feed.rewind(lambda point: point.position <= runs.after)
            feed.runs.add(runs)

    def tick(self, watermark: int, devices: Mapping[int, Device], *, at_once: bool = False) -> None:
        """About once a second. Analyzers may go as far as was published at the tick before, or `at_once` at this."""
        for number, feed in self._feeds.items():
            feed.host.tick(watermark, at_once=at_once)
            if number is not None and number in devices:
                feed.runs.tick(devices[number].sent, at_once=at_once)

    def advance(
        self, published: Published, devices: Mapping[int, Device], read_host: ReadHost, limit: int
    ) -> Generator[None, None, bool]:
        """One range for each feed, with no host event after the stamp `limit`. Returns whether there may be more."""
        advanced = False
        for number, feed in list(self._feeds.items()):
            runner, read = feed.runner, partial(read_host, feed.types)
            if number is None:
                # Only a stray record can have taken it past the limit.
                feed.rewind(lambda point: point.position <= limit)
            # A device's analyzers do not wait for its runs, since the profiler may delete the host's slices first.
            if not any(analyzer.is_full() for analyzer in runner.analyzers):
                advanced |= yield from self._feed_host(feed, min(feed.host.due_until, limit), read)
            device = None if number is None else devices.get(number)
            if device and runner.at.position < (until := min(feed.runs.due_until, device.sent)):
                runs = yield from feed.runs.take(runner.at.position, until, partial(device.read_again, published))
                table, advanced = runs.tables.get("run"), True
                stamp = device.last_host_stamp(table, published.snapshot.view.clock) if table else 0
                while (yield from self._feed_host(feed, min(stamp, limit), read)):
                    yield
                self._emit(runner.device_runs(table, runs.until, stamp))
        return advanced

    def prepare_to_finish(self, read_host: ReadHost, limit: int, tick_ns: float) -> Iterator[None]:
        """A device's last periods are judged by the host's calls in the two that follow."""
        for number, feed in list(self._feeds.items()):
            until = min(feed.runner.at.depends_until + int(2 * PERIOD_NS / tick_ns), limit)
            while number is not None and feed.runner.at.position:
                if not (yield from self._feed_host(feed, until, partial(read_host, feed.types))):
                    break
                yield

    def finish(self, *, clean: bool) -> None:
        for feed in self._feeds.values():
            self._emit(feed.runner.finish(clean=clean))

    def _open(self, device: int | None, deleted_until: tuple[int, int]) -> _Feed | None:
        kinds = {name: kind for name, kind in self._kinds.items() if ("run" in kind.needs) == (device is not None)}
        if not kinds:
            return None
        saved, name = self._saved, "host" if device is None else f"device-{device}"
        facts = CaptureFacts(saved.anchor_ns, device, saved.cores, saved.had_ordinal_ids)
        points = saved.host if device is None else saved.devices.get(device, [])
        runner = AnalyzerRunner(kinds, facts, points, Journal(self._journals and self._journals / name), deleted_until)
        if saved.from_first_drafts and not any(deleted_until):
            self._emit([output for analyzer in runner.analyzers for output in analyzer.retractions()])
            runner.restart(facts)
        # A crash may have left these at another revision, and a new process's metrics need the open findings.
        self._emit([output for analyzer in runner.analyzers for output in analyzer.revisable()])
        return self._feeds.setdefault(device, _Feed(runner, kinds))

    def _feed_host(self, feed: _Feed, until: int, read: ReadAgain) -> Generator[None, None, bool]:
        if feed.runner.at.host_stamp >= until:
            return False
        window = yield from feed.host.take(feed.runner.at.host_stamp, until, read)
        self._emit(feed.runner.host_events(None if window.is_deleted else window.tables, window.until))
        return True
