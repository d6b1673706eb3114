"""One capture, from its files to its events. `run` and `replay` share it, and differ only in when they call what.

Long work is done by generators, which yield wherever the caller may wait for the sink, serve another capture or take a
checkpoint. `read` may be run while any other of them is paused.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from cannstream.analysis.analyzer import CaptureFacts
from cannstream.analysis.registry import ANALYZERS
from cannstream.analysis.step_choice import StepsWithChoice
from cannstream.capture.folder import Folder
from cannstream.capture.framework import read_framework_info
from cannstream.capture.index import Block
from cannstream.capture.info import CaptureInfo, Clock
from cannstream.capture.losses import AFTER_PRUNING, FilledIn, Loss, Rewritten, deleted_unsent, take_all
from cannstream.capture.outliers import GAP_NS
from cannstream.capture.records import LAST_STAMP
from cannstream.engine.analysis import Analysis, Sources, types_needed
from cannstream.engine.capture_reader import CaptureReader
from cannstream.engine.chosen_steps import ChosenSteps, StepSources
from cannstream.engine.devices import Devices
from cannstream.engine.event_writer import Delivery, EventWriter, Observer
from cannstream.engine.lifecycle import REWRITTEN, CaptureLifecycle
from cannstream.engine.pruning import Pruner
from cannstream.engine.publisher import Publisher
from cannstream.engine.range_queue import TableRange
from cannstream.engine.task_lookup import Published
from cannstream.metrics.progress import Counters
from cannstream.state.checkpoint import Checkpoint

_LARGE_WINDOW_BYTES = 2 << 20


class Engine:
    """Once it has read and sent all, its settled events are the same whatever the order of calls, crashes included."""

    def __init__(
        self,
        data: Folder,
        info: CaptureInfo,
        delivery: Delivery,
        saved: Checkpoint,
        observer: Observer | None = None,
        *,
        journals: Path | None = None,
        window_scale: int = 1,
        enter_data: Callable[[Folder], Folder] | None = None,
        prunes: bool = False,
        settles_long: bool = False,
    ) -> None:
        """Larger windows are faster, but take more memory and keep other captures waiting."""
        self._info, self._saved, self._window_scale, self._prunes = info, saved, window_scale, prunes
        self._settles_long = settles_long
        self._writer = writer = EventWriter(delivery, saved, observer, info.rank)
        analyzers = {name: kind for name, kind in ANALYZERS.items() if writer.wants(kind.emits)}
        self._chosen: ChosenSteps | None = None
        if writer.chooses_steps:
            analyzers["steps"] = StepsWithChoice.with_budget(delivery.options.slow_steps_per_hour)
            self._chosen = ChosenSteps(writer, saved.analyses, delivery.options.slow_step_tasks)
        emit = (self._chosen or writer).emit
        self._analysis = Analysis(
            analyzers, CaptureFacts(rank=info.rank, pid=info.pid), saved.analysis_state(), journals, emit
        )
        types = writer.needs | types_needed(analyzers)
        # The tables that are worked out.
        self._types = types | {"task"} if "run" in types else types
        on_runs = self._runs_sent if "run" in types else None
        self._devices = Devices(data, info, saved.devices, writer, on_runs, enter_data)
        self._reader = CaptureReader(data, info, saved.reading)
        self.files = self._reader.files
        self.lifecycle = CaptureLifecycle(writer, saved.capture_id, saved.name, dict(saved.announced))
        self._data = data
        self.lifecycle.learn(read_framework_info(data))
        self._publisher: Publisher | None = None
        self._end_ns: int | None = None
        # True from a yield before the window takes any memory.
        self.in_large_window = False

    @property
    def started(self) -> bool:
        return self._publisher is not None

    @property
    def watermark(self) -> int:
        """All events up to this stamp have been sent."""
        return (self._publisher or self._saved.publishing).watermark

    @property
    def clock(self) -> Clock:
        return self._publisher.snapshot.view.clock if self._publisher else self._saved.reading.clock

    @property
    def pruned_until_ns(self) -> int | None:
        until = (self._publisher or self._saved.publishing).pruned.until
        return self.clock.at(until) if until else None

    @property
    def has_news(self) -> bool:
        """Whether `catch_up` has anything to do, given the same clock."""
        return self._reader.has_news or bool(self._publisher and self._publisher.redo)

    @property
    def progress(self) -> object:
        """Changes whenever a checkpoint would."""
        if (publisher := self._publisher) is None:
            return None
        prefix, announced = publisher.snapshot.prefix, self.lifecycle.announced.copy()
        stages = (
            self._devices.progress,
            self._analysis.progress,
            self._chosen and self._chosen.progress,
            publisher.pruned,
        )
        return prefix.cursors, prefix.bookmarks, publisher.watermark, publisher.redo, announced, self.clock, stages

    def backlog_bytes(self) -> int:
        present = self.files.newest_stamp
        host = self.files.prefix().bytes_ahead_of(self.watermark) if self.watermark < present else 0
        return host + self._devices.backlog_bytes()

    def counters(self) -> list[Counters]:
        """Each stage's own, for the caller to take."""
        stages = (self._reader, self._devices, self._publisher, self._writer, self.lifecycle)
        return [*self._analysis.counters(), *(stage.counters for stage in stages if stage)]

    def drop_caches(self) -> None:
        """Let go of all that only makes a busy capture faster."""
        self.files.drop_caches()
        self._running.snapshot.view.cache.clear()
        self._devices.drop_caches()

    def close(self) -> None:
        self._devices.close()

    def start(self) -> Iterator[None]:
        """Go back to the checkpoint. Comes before all else."""
        snapshot = yield from self._reader.restore(self._saved.reading)
        stages = (self._writer, self._analysis, self._devices)
        self._publisher = Publisher(self._types, *stages, snapshot, self._saved.publishing)

    def read(self, now: float, *, finished: bool) -> Iterator[None]:
        yield from self._reader.read(now, finished=finished)
        yield from self._devices.read(now, self.clock, finished=finished)

    def distrust_what_was_sent(self) -> None:
        """An earlier process may have sent events for all that has been read so far."""
        self._running.unsure_until = max(self.files.newest_stamp, self.watermark)
        # What that process published is old enough to be analyzed.
        self.analyze_at_once()

    def catch_up(self, clock: Clock, end_ns: int | None) -> Iterator[None]:
        """Take in what has been read, and revise the events that it changes. `end_ns` is from the end marker."""
        publisher, self._end_ns = self._running, end_ns
        for files, own in ((self.files, clock), *((each.files, each.clock) for each in self._devices.found.values())):
            files.end_stamp = None if end_ns is None else own.stamp_at(end_ns + GAP_NS)
        self.lifecycle.began(self._info, clock)
        self.report_losses()
        if self.has_news or clock != self.clock:
            snapshot = yield from self._reader.snapshot(clock)
            yield from publisher.adopt(snapshot)
        present = self.files.newest_stamp
        if present > publisher.deleted_until and (self.watermark - present) * clock.tick_ns > GAP_NS:
            yield from publisher.retreat(present)

    def advance(self, limit: int, *, wait_for_names: bool = False) -> Generator[None, None, bool]:
        """As `Publisher.advance`. `limit` is at most the newest stamp that `catch_up` took in."""
        watermark, publisher = self.watermark, self._running
        self.in_large_window = publisher.snapshot.prefix.bytes_ahead_of(watermark) > _LARGE_WINDOW_BYTES
        if self.in_large_window:
            yield
        is_stray = watermark >= self._last_sound_stamp
        advanced = yield from publisher.advance(
            limit, wait_for_names=wait_for_names, scale=self._window_scale, is_stray=is_stray
        )
        self.in_large_window = False
        # A slice that this window found missing is now behind the watermark, though it was never sent.
        self._judge_deletions(watermark)
        if self._prunes and advanced and self.watermark < limit:
            # A backlog has no first drafts, and its slices can be freed only once they are analyzed.
            self.analyze_at_once()
        return advanced

    def follow_watermark(self, *, flush: bool) -> Generator[None, None, bool]:
        """Send the next runs whose tasks are published, or with `flush` any, and analyze what is due.

        Returns whether there may be more.
        """
        sources = self._sources()
        self._update_analysis()
        more = yield from self._devices.advance(sources.published, flush=flush)
        # Runs that were flushed ahead of the host would be analyzed again when it goes on.
        if more and self._settles_long and not flush:
            self._analysis.tick_runs(self._devices.found, at_once=True)
        more |= yield from self._analysis.advance(sources)
        if self._prunes:
            self._analysis.keep_points()
        if self._chosen:
            yield from self._chosen.advance(self._step_sources())
        return more

    def send_all(self) -> Iterator[None]:
        """Send and analyze all that `catch_up` took in, without waiting for late records."""
        last = self.files.last_stamp
        for limit in (min(self._last_sound_stamp, last), last):
            while self.watermark < limit:
                yield from self.advance(limit)
                yield from self._follow_at_once(flush=False)
        yield from self._follow_at_once(flush=True)
        yield from self.count_orphans(last)

    def count_orphans(self, limit: int) -> Iterator[None]:
        return self._running.count_orphans(limit)

    def analyze_at_once(self) -> None:
        """Let the analyzers go as far as is published, without waiting for late records."""
        self._update_analysis()
        self._analysis.tick(self.watermark, self._devices.found, at_once=True)

    def tick(self, quiet_seconds: float) -> None:
        """About once a second while the daemon has the capture open, and never in `replay`."""
        self._analysis.tick(self.watermark, self._devices.found)
        caught_up = not self.has_news and self.watermark >= self.files.newest_stamp and not self.files.is_waiting
        self._writer.heartbeat(self.clock.at(self.watermark or self.clock.anchor_stamp), quiet_seconds, caught_up)

    def end(self) -> Iterator[None]:
        """Comes after `send_all`."""
        end_ns = self._end_ns
        self.lifecycle.learn(read_framework_info(self._data))
        self.lifecycle.began(self._info, self.clock)
        self.report_losses()
        yield from self._analysis.finish(self._sources(), clean=end_ns is not None)
        if self._chosen:
            yield from self._chosen.finish(self._step_sources())
        self.report_losses()
        last_ns = self.clock.at(min(self.watermark, self._last_sound_stamp) or self.clock.anchor_stamp)
        self._writer.last_heartbeat(last_ns)
        self._writer.unmatched_patterns.warn()
        self.lifecycle.ended(last_ns if end_ns is None else end_ns, clean=end_ns is not None)

    def checkpoint(self, finished: tuple[int, bool] | None = None) -> Checkpoint:
        """True once the sink has acknowledged all that it has been given so far."""
        if self._publisher is None:
            return self._saved
        self.report_losses()
        reading = self._reader.reading(self._publisher.snapshot, self.watermark)
        analyses = self._writer.state() | (self._chosen.state() if self._chosen else {})
        return replace(self._sent(), reading=reading, finished=finished, analyses=analyses)

    def pruner(self) -> Pruner:
        return Pruner(self._reader, self._running, self._devices.found, self._analysis, self._chosen)

    def marker(self) -> Checkpoint:
        """From this one a pruned capture is read from its cut on, and gives the events that the whole would."""
        publisher, devices = self._running, self._devices.found
        self._update_analysis()
        return Checkpoint(
            self._saved.name,
            self._saved.capture_id,
            self._saved.controls,
            self._reader.unread(publisher.snapshot, publisher.pruned.until),
            publisher.state_at_cut(),
            analyses=self._chosen.state(self.pruned_until_ns) if self._chosen else {},
            devices={number: device.state_at_cut() for number, device in devices.items()},
            analysis=self._analysis.state(earliest=True),
        )

    def from_the_start(self, cause: Rewritten) -> Checkpoint:
        self.lifecycle.withdraw_losses(self.clock)
        if not isinstance(cause, FilledIn):
            detail = f"{cause}, so events that were sent from it may no longer be in the capture."
            self.lifecycle.lost(Loss("damaged", REWRITTEN, detail), self.clock)
        return self._sent().rewound(self._info)

    def report_losses(self) -> None:
        self._judge_deletions(self.watermark)
        devices = self._devices.found
        losses = self.files.take_losses() + take_all(self._reader.losses, self._running.losses)
        for loss in chain(losses, *(device.take_losses() for device in devices.values())):
            self.lifecycle.lost(loss, self.clock)
        self.lifecycle.strays("host", self.files, self.clock)
        for number, problem in self._devices.problems.items():
            loss = Loss("damaged", f"device-{number}", f"Runs of device {number} are left out: {problem}.")
            (self.lifecycle.lost if problem else self.lifecycle.withdraw)(loss, self.clock)
        for number, device in devices.items():
            self.lifecycle.strays(f"device_{number}", device.files, device.clock)
        self._update_analysis()

    @property
    def _running(self) -> Publisher:
        assert self._publisher is not None
        return self._publisher

    @property
    def _last_sound_stamp(self) -> int:
        return stray.before if (stray := self.files.stray) else LAST_STAMP

    def _sent(self) -> Checkpoint:
        publishing = self._publisher.state() if self._publisher else self._saved.publishing
        announced, devices, analysis = self.lifecycle.announced, self._devices.state(), self._analysis.state()
        return replace(self._saved, publishing=publishing, announced=announced, devices=devices, analysis=analysis)

    def _sources(self) -> Sources:
        published = Published(self._running.snapshot, self.watermark, self._reader.extents)
        return Sources(published, self._devices.found, self._read_again, min(self.watermark, self._last_sound_stamp))

    def _step_sources(self) -> StepSources:
        read_tasks = partial(self._read_unless_deleted, frozenset({"task"}))
        return StepSources(*self._sources()[:2], read_tasks, lambda: self._running.gone_until)

    def _runs_sent(self, device: int, runs: TableRange) -> None:
        self._analysis.runs_sent(device, runs)
        if (pruned_ns := self.pruned_until_ns) and (table := runs.tables.get("run")):
            is_too_late = (table.measures["task_time_ns"] == 0) & (table.numbers("time_ns") <= pruned_ns)
            self._running.losses += [AFTER_PRUNING] * bool(is_too_late.any())
        if self._chosen:
            self._chosen.runs_sent(self._devices.found[device], runs)

    def _update_analysis(self) -> None:
        deleted_until = max(self._running.gone_until, self.files.whole_from)
        self._analysis.update(self.clock.anchor_ns, self._devices.found, deleted_until)

    def _read_again(self, types: frozenset[str], after: int, limit: int) -> Generator[None, None, TableRange]:
        window = yield from self._read_unless_deleted(types, after, limit)
        if window.is_deleted and window.until > self._running.pruned.until:
            detail = "Slices were deleted before they were analyzed, so steps, findings and collective times lack them."
            self._running.losses.append(Loss("deleted", "analysis", detail))
        return window

    def _read_unless_deleted(self, types: frozenset[str], after: int, limit: int) -> Generator[None, None, TableRange]:
        publisher = self._running
        if after >= publisher.gone_until:
            window = yield from publisher.read_again(types, after, limit)
            # After a restart, only reading tells how much of the index was deleted.
            self._judge_deletions(self.watermark)
            if after >= publisher.deleted_until:
                return window
        return TableRange(after, min(limit, publisher.gone_until), {}, is_deleted=True)

    def _follow_at_once(self, *, flush: bool) -> Iterator[None]:
        more = True
        while more:
            self.analyze_at_once()
            more = yield from self.follow_watermark(flush=flush)
            yield

    def _judge_deletions(self, watermark: int) -> None:
        """A deleted slice is a loss only if its events had not all been sent."""
        publisher = self._running
        for name, stream in self.files.streams.items():
            if not stream.deleted:
                continue
            cursor = publisher.snapshot.prefix.cursors.get(name)
            needed: dict[str, list[Block]] = defaultdict(list)
            for file, block in stream.deleted:
                if block.last_stamp > watermark or cursor is None or block.end > cursor.end:
                    needed[file].append(block)
            last_stamp = max(block.last_stamp for _, block in stream.deleted)
            publisher.deleted_until = max(publisher.deleted_until, min(last_stamp, self._last_sound_stamp))
            if name == "aging.compact.task_track":
                self._reader.fold_flips(max(block.first_stamp for _, block in stream.deleted))
            stream.deleted.clear()
            for file, blocks in needed.items():
                stamps = (min(block.first_stamp for block in blocks), max(block.last_stamp for block in blocks))
                publisher.losses.append(deleted_unsent(file, sum(block.size for block in blocks), stamps))
