"""One device's log, from its files to its `run` events.

Runs are sent in the order of the log, once the host's tasks for their time have been. If those tasks change later, the
runs from that time on are sent again.
"""

from collections.abc import Generator, Iterator, Mapping

import numpy as np

from cannstream.analysis.runner import AnalyzerRunner
from cannstream.associate import late, links
from cannstream.associate.batches import by_stream
from cannstream.associate.device_batches import LOST, TOLERANCE_NS, flips_passed, note_wraps
from cannstream.associate.paths import NONE, padded
from cannstream.associate.source import LAST_STAMP
from cannstream.associate.view import event_keys
from cannstream.capture.device_log import streams_and_tasks
from cannstream.capture.files import CaptureFiles
from cannstream.capture.folder import Folder
from cannstream.capture.info import Clock, max_stamp
from cannstream.capture.losses import Loss, SliceGone, deleted_unsent
from cannstream.capture.records import LAST_PLACE, NO_ID, SLICE_SHIFT, Ints, Records
from cannstream.engine.capture_reader import Snapshot
from cannstream.engine.event_writer import EventWriter
from cannstream.engine.task_lookup import TaskLookup
from cannstream.events.table import KEY, Choice, Column, Table
from cannstream.state.checkpoint import DeviceState

# Counter frequencies are rounded, so a device's clock can drift from the host's by this share.
_DRIFT = 5e-5
# A run this far ahead of the host has a damaged stamp, and is not waited for.
_HOPELESS_NS = 3600 * 10**9


class Device:
    def __init__(
        self, number: int, data: Folder, saved: DeviceState, writer: EventWriter, panel: AnalyzerRunner
    ) -> None:
        self.number, self.data, self.clock = number, data, saved.clock
        self.files = CaptureFiles(data, max_stamp(saved.clock.anchor_stamp, saved.clock.tick_ns))
        self._saved, self._writer, self._panel = saved, writer, panel
        # Places in the log. All runs before `sent` stand as they were sent; those before `seen` have been sent once.
        self.sent, self._seen, self._examined = saved.sent, saved.seen, saved.examined
        self._seen_until = saved.seen_until
        self._expanded, self._last_tasks, self._wraps = saved.expanded, saved.last_tasks, saved.wraps

    def restore(self) -> Iterator[int]:
        return self.files.restore(self._saved.streams, {})

    def state(self) -> DeviceState:
        prefix = self.files.prefix()
        streams = {
            name: (cursor, prefix.streams[name].index.summary(cursor.tail, self._seen_until))
            for name, cursor in prefix.cursors.items()
        }
        progress = (self.sent, self._seen, self._examined, self._seen_until)
        return DeviceState(self.clock, streams, *progress, self._expanded, self._last_tasks, self._wraps)

    def set_clock(self, clock: Clock) -> None:
        if clock.anchor_ns != self.clock.anchor_ns:
            self.sent = 0
        self.clock = clock

    def set_expanded(self, expanded: bool) -> None:
        if expanded != self._expanded:
            self._expanded, self.sent, self._examined, self._last_tasks, self._wraps = expanded, 0, 0, {}, {}

    def tasks_changed(self, host_stamp: int, host: Clock) -> bool:
        """Tasks or flips from this stamp on are not as they were. Returns whether runs must be sent again."""
        sent = self.sent
        stamp = self.clock.stamp_at(host.at(host_stamp) - self._tolerance_ns(host.at(host_stamp)))
        if self.sent and stamp <= self._seen_until:
            for stream in self.files.streams.values():
                blocks = stream.index.overlapping(stamp, LAST_STAMP, 0, self.sent)
                self.sent = min([self.sent, *(block.start for block in blocks)])
        return self.sent < sent

    def backlog_bytes(self) -> int:
        blocks = (s.index.overlapping(0, LAST_STAMP, self.sent, LAST_PLACE) for s in self.files.streams.values())
        return sum(min(block.size, block.end - self.sent) for some in blocks for block in some)

    def losses(self) -> Iterator[Loss]:
        for stream in self.files.streams.values():
            for file, block in stream.deleted:
                if block.end > self.sent:
                    yield deleted_unsent(file)
            stream.deleted.clear()
        yield from self.files.losses
        self.files.losses.clear()

    def advance(
        self,
        snapshot: Snapshot,
        watermark: int,
        task_lookup: TaskLookup,
        extents: Mapping[int, late.Range],
        *,
        flush: bool,
    ) -> Generator[None, None, bool]:
        """Send the next runs whose tasks are published, or with `flush` any. Returns whether there were some."""
        host = snapshot.view.clock
        published_ns = host.at(watermark or host.anchor_stamp)
        limit = LAST_STAMP if flush else self.clock.stamp_at(published_ns - self._tolerance_ns(published_ns))
        try:
            runs, end = self._next_runs(limit)
            table = (yield from self._table(runs, snapshot, watermark, task_lookup, extents)) if len(runs) else None
        except SliceGone:
            return True
        if table is None:
            self.sent, had_more = max(self.sent, end), end > self.sent
            return had_more
        is_new = runs.places >= self._seen
        new = table if is_new.all() else table[np.flatnonzero(is_new)]
        yield from self._writer.revise(table[np.flatnonzero(~is_new)])
        yield from self._writer.add(new)
        self.sent, self._seen = end, max(self._seen, end)
        self._seen_until = max(self._seen_until, int(runs.last.max()))
        if len(new):
            self._panel.ask(lambda analyzer: analyzer.device_runs(new))
        return True

    def _tolerance_ns(self, wall_ns: int) -> int:
        return TOLERANCE_NS + int(abs(wall_ns - self.clock.anchor_ns) * _DRIFT)

    def _next_runs(self, limit: int) -> tuple[Records, int]:
        """Whole blocks that end by `limit`, and the place after them."""
        hopeless = limit + int(_HOPELESS_NS / self.clock.tick_ns)
        name = f"stars_soc.data.{self.number}"
        if (stream := self.files.streams.get(name)) is None:
            return Records.none("api_event"), self.sent
        end = self.sent
        for block in stream.next_blocks(self.sent):
            follows_loss = end > self.sent and stream.slice_of(block.start) > stream.slice_of(end) + 1
            if follows_loss or limit < block.last_stamp <= hopeless:
                break
            end = block.end
        runs = Records.join("api_event", list(stream.fetch(0, LAST_STAMP, end, self.sent)) if end > self.sent else [])
        return runs.where(runs.places >= self.sent), end

    def _table(
        self,
        runs: Records,
        snapshot: Snapshot,
        watermark: int,
        task_lookup: TaskLookup,
        extents: Mapping[int, late.Range],
    ) -> Generator[None, None, Table]:
        view = snapshot.view
        streams, task_ids = streams_and_tasks(runs, expanded=self._expanded)
        begins, ends = self.clock.wall_ns(runs.first), self.clock.wall_ns(runs.last)
        started, contexts = view.clock.stamps_at(begins), runs["request"].astype(np.int64)
        batches = self._batches(snapshot, runs, streams, task_ids, started)
        last_ns = int(begins.max())
        latest = min(watermark, view.clock.stamp_at(last_ns + self._tolerance_ns(last_ns)))
        wanted = links.slots(streams, batches, task_ids, contexts)
        tasks, rows = yield from task_lookup.link(snapshot, self.number, wanted, started, extents, latest)

        has_context = contexts != NO_ID
        kinds = Choice(
            list(range(2 * len(tasks.templates.values) + 2)), 2 * padded(tasks.templates.index + 1)[rows] + has_context
        )
        kinds = kinds.compact()
        of_tasks = [None, *tasks.templates.values]
        sources = [(of_tasks[kind // 2], bool(kind % 2)) for kind in kinds.values]
        templates = [links.run_template(self.number, task, has_context=context) for task, context in sources]
        columns: dict[str, Column] = {
            "time_ns": begins,
            "duration_ns": ends - begins,
            "stream_id": streams,
            "task_id": task_ids,
            "context_id": contexts,
            "task": tasks.keys.take(rows) if len(tasks) else np.zeros(len(rows), KEY),
        }
        measures = {
            "task_time_ns": np.where(rows == NONE, 0, view.clock.wall_ns(padded(tasks.stamps)[rows])),
            "task_thread": padded(tasks.threads)[rows],
            "of_graph": np.array([bool(task and links.is_graph_task(task)) for task, _ in sources])[kinds.index],
            "covers_contexts": padded(tasks.covers_contexts)[rows],
        }
        return Table(
            "run", event_keys(runs.places, runs.last, self.number), Choice(templates, kinds.index), columns, measures
        )

    def _batches(self, snapshot: Snapshot, runs: Records, streams: Ints, task_ids: Ints, started: Ints) -> Ints:
        view, batches = snapshot.view, np.zeros(len(runs), np.int64)
        if not view.traits.counts_flips:
            return batches
        new = runs.places >= self._examined
        if (runs.places[0] >> SLICE_SHIFT) > (self._examined >> SLICE_SHIFT) + 1:
            self._last_tasks = dict.fromkeys(self._last_tasks, LOST)
        note_wraps(streams[new], task_ids[new], runs.places[new], started[new], self._last_tasks, self._wraps)
        self._examined = max(self._examined, int(runs.places[-1]) + 1)
        for key, rows in by_stream(self.number << 16 | streams, view.batches.flips):
            wraps, facts = self._wraps.get(key & 0xFFFF, []), (task_ids[rows], runs.places[rows], started[rows])
            passed = flips_passed(view.batches.flips[key], wraps, *facts, view.traits.tick_ns)
            batches[rows] = view.batches.folded.get(key, 0) + passed
        return batches
