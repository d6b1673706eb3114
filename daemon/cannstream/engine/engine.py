"""One capture, from its files to its events. `run` and `replay` share it, and differ only in when they call what.

Long work is done by generators, which yield wherever the caller may wait for the sink, serve another capture or take a
checkpoint. `read` may be run while `catch_up` or `advance` is paused.
"""

from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import replace

from cannstream.analysis.analyzer import CaptureFacts, Status
from cannstream.analysis.runner import AnalyzerRunner
from cannstream.capture.folder import Folder
from cannstream.capture.index import Block
from cannstream.capture.info import CaptureInfo, Clock
from cannstream.capture.losses import FilledIn, Loss, Rewritten, deleted_unsent
from cannstream.engine.capture_reader import CaptureReader
from cannstream.engine.devices import Devices
from cannstream.engine.event_writer import Delivery, EventWriter, Observer
from cannstream.engine.lifecycle import REWRITTEN, CaptureLifecycle
from cannstream.engine.publisher import Publisher
from cannstream.state.checkpoint import Checkpoint

_LARGE_WINDOW_BYTES = 2 << 20


class Engine:
    def __init__(
        self,
        data: Folder,
        info: CaptureInfo,
        delivery: Delivery,
        saved: Checkpoint,
        observe: Observer | None = None,
        *,
        window_scale: int = 1,
    ) -> None:
        """Larger windows are faster, but take more memory and keep other captures waiting."""
        self._window_scale = window_scale
        capture_id = saved.capture_id
        self._info, self._saved = info, saved
        self._writer = EventWriter(delivery, saved, observe)
        self._panel = AnalyzerRunner(self._writer, CaptureFacts(capture_id, info.rank, info.level), saved.analyses)
        if "run" in self._writer.types:
            self._writer.types |= {"task"}
        self._devices = Devices(data, info, saved.devices, self._writer, self._panel)
        self._capture_reader = CaptureReader(data, info, delivery.totals)
        self.files = self._capture_reader.files
        self.lifecycle = CaptureLifecycle(self._writer, capture_id, saved.name, dict(saved.announced))
        self._publisher: Publisher | None = None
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
    def has_news(self) -> bool:
        """Whether `catch_up` has anything to do, given the same clock."""
        return self._capture_reader.has_news or bool(self._publisher and self._publisher.redo)

    @property
    def progress(self) -> object:
        """Changes whenever a checkpoint would."""
        publisher = self._publisher
        if publisher is None:
            return None
        prefix, said = publisher.snapshot.prefix, self.lifecycle.announced.copy()
        return (
            prefix.cursors,
            prefix.bookmarks,
            publisher.watermark,
            publisher.redo,
            said,
            self.clock,
            self._devices.progress,
        )

    def backlog_bytes(self) -> int:
        return int(self.files.prefix().ahead_of(self.watermark)[2].sum()) + self._devices.backlog_bytes()

    def rest(self) -> None:
        """Let go of all that only makes a busy capture faster."""
        self.files.rest()
        self._running.snapshot.view.memory.clear()
        self._devices.rest()

    def close(self) -> None:
        self._devices.close()

    def start(self) -> Iterator[None]:
        """Go back to the checkpoint. Comes before all else."""
        snapshot = yield from self._capture_reader.restore(self._saved.reading)
        self._publisher = Publisher(
            self._writer, self._panel, self._devices, self.files.losses, snapshot, self._saved.publishing
        )

    def read(self, now: float, *, finished: bool) -> Iterator[None]:
        yield from self._capture_reader.read(now, finished=finished)
        yield from self._devices.read(now, self.clock, finished=finished)

    def distrust_what_was_sent(self) -> None:
        """An earlier process may have sent events for all that has been read so far."""
        self._running.unsure_until = max(self.files.newest_stamp, self.watermark)

    def catch_up(self, clock: Clock) -> Iterator[None]:
        """Take in what has been read, and revise the events that it changes."""
        publisher = self._running
        self.lifecycle.began(self._info, clock)
        self.report_losses()
        if self.has_news or clock != self.clock:
            snapshot = yield from self._capture_reader.snapshot(clock)
            yield from publisher.adopt(snapshot)

    def advance(self, limit: int, *, wait_for_names: bool = False) -> Generator[None, None, bool]:
        """As `Publisher.advance`. `limit` is at most the newest stamp that `catch_up` took in."""
        watermark = self.watermark
        self.in_large_window = self._running.snapshot.prefix.ahead_of(watermark)[2].sum() > _LARGE_WINDOW_BYTES
        if self.in_large_window:
            yield
        advanced = yield from self._running.advance(limit, wait_for_names=wait_for_names, scale=self._window_scale)
        self.in_large_window = False
        # A slice that this window found missing is now behind `watermark`, though it was never sent.
        self._judge_deletions(watermark)
        return advanced

    def send_runs(self, *, flush: bool) -> Generator[None, None, bool]:
        """The next runs whose tasks are published, or with `flush` any. Returns whether there may be more."""
        publisher = self._running
        return self._devices.advance(publisher.snapshot, publisher.watermark, self._capture_reader.extents, flush=flush)

    def send_all(self, newest: int) -> Iterator[None]:
        """All host events up to a stamp that `catch_up` took in, and all runs."""
        while self.watermark < newest:
            yield from self.advance(newest)
            while (yield from self.send_runs(flush=False)):
                yield
            yield
        while (yield from self.send_runs(flush=True)):
            yield
        yield from self.count_orphans(newest)

    def count_orphans(self, limit: int) -> Iterator[None]:
        return self._running.count_orphans(limit)

    def tick(self, quiet_seconds: float) -> None:
        caught_up = not self.has_news and self.watermark >= self.files.newest_stamp and not self.files.doubting
        status = Status(caught_up, self.clock.at(self.watermark or self.clock.anchor_stamp), quiet_seconds)
        self._panel.ask(lambda analyzer: analyzer.tick(status))

    def end(self, end_ns: int | None) -> None:
        """`end_ns` is from the end marker, if there is one."""
        self.report_losses()
        self._panel.ask(lambda analyzer: analyzer.finish(clean=end_ns is not None))
        last_ns = self.clock.at(self.watermark) if self.watermark else self.clock.anchor_ns
        self.lifecycle.ended(last_ns if end_ns is None else end_ns, clean=end_ns is not None)

    def checkpoint(self, finished: tuple[int, bool] | None = None) -> Checkpoint:
        """True once the sink has acknowledged all that it has been given so far."""
        if self._publisher is None:
            return self._saved
        self.report_losses()
        reading = self._capture_reader.reading(self._publisher.snapshot, self.watermark)
        said = self.lifecycle.announced
        return replace(
            self._saved,
            reading=reading,
            publishing=self._publisher.state(),
            announced=said,
            finished=finished,
            analyses=self._panel.state(),
            devices=self._devices.state(),
        )

    def from_the_start(self, cause: Rewritten) -> Checkpoint:
        self.lifecycle.withdraw_losses(self.clock)
        if not isinstance(cause, FilledIn):
            detail = f"{cause}, so events that were sent from it may no longer be in the capture."
            self.lifecycle.lost(Loss("damaged", REWRITTEN, detail), self.clock)
        publishing = self._publisher.state() if self._publisher else self._saved.publishing
        now = replace(
            self._saved, publishing=publishing, announced=self.lifecycle.announced, devices=self._devices.state()
        )
        return now.rewound(self._info)

    def report_losses(self) -> None:
        self._judge_deletions(self.watermark)
        for loss in (*self.files.losses, *self._devices.losses()):
            self.lifecycle.lost(loss, self.clock)
        self.files.losses.clear()

    @property
    def _running(self) -> Publisher:
        assert self._publisher is not None
        return self._publisher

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
            publisher.deleted_until = max(publisher.deleted_until, last_stamp)
            if name == "aging.compact.task_track":
                self._capture_reader.fold_flips(max(block.first_stamp for _, block in stream.deleted))
            stream.deleted.clear()
            for file, blocks in needed.items():
                stamps = (min(block.first_stamp for block in blocks), max(block.last_stamp for block in blocks))
                self.files.losses.append(deleted_unsent(file, sum(block.size for block in blocks), stamps))
