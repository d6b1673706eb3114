"""One device's log, from its files to its `run` events.

Runs are sent in the order of the log, once the host's tasks for their time have been. If those tasks change later, the
runs from that time on go to the writer again, which sends those that differ. If counters come later, only their own do.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

import numpy as np

from cannstream.associate import links
from cannstream.associate.batches import LOST, TOLERANCE_NS, by_stream, flips_passed, note_wraps
from cannstream.associate.paths import NONE
from cannstream.associate.reuse import LoggedRuns
from cannstream.associate.view import event_keys
from cannstream.capture.device_log import streams_and_tasks
from cannstream.capture.files import Arrival, CaptureFiles
from cannstream.capture.folder import Folder
from cannstream.capture.follow import Cursor
from cannstream.capture.index import Block
from cannstream.capture.info import Clock, max_stamp
from cannstream.capture.losses import Loss, SliceGone, deleted_unsent
from cannstream.capture.metric_sets import CounterSetup
from cannstream.capture.outliers import NewestStamps
from cannstream.capture.records import LAST_PLACE, LAST_STAMP, NO_ID, SLICE_SHIFT, UNAGING, Ints, Records
from cannstream.capture.stream import Stream, all_freed, set_freed
from cannstream.engine.capture_reader import Snapshot
from cannstream.engine.device_counters import DeviceCounters
from cannstream.engine.event_writer import EventWriter
from cannstream.engine.needed_tasks import NeededTasks
from cannstream.engine.range_queue import TableRange
from cannstream.engine.task_lookup import DeviceLog, Published, TaskLookup
from cannstream.events.roles import roles
from cannstream.events.table import KEY, Column, Table
from cannstream.state.checkpoint import DeviceState

# Counter frequencies are rounded, so a device's clock can drift from the host's by this share.
_DRIFT = 5e-5
# A run this far ahead of the host has a damaged stamp, and is not waited for.
_MAX_LEAD_NS = 3600 * 10**9
# Runs wait this long at most for the later ones of their block.
_BLOCK_WAIT_NS = 500_000_000
# Runs wait between once and twice this long for their counters, so that few need to be sent twice.
COUNTER_WAIT_SECONDS = 1.0
# A run that has begun and not ended keeps its task on disk while the log goes on for this long.
_LONGEST_RUN_NS = 60 * 10**9

OnSent = Callable[[int, TableRange], None]


class Device:
    """Sends each run of one device with its task, and tells `on_sent` of those that analyzers may take."""

    def __init__(
        self, number: int, data: Folder, saved: DeviceState, writer: EventWriter, lookup: TaskLookup, on_sent: OnSent
    ) -> None:
        self.number, self.data, self.clock = number, data, saved.clock
        self.cores: tuple[int | None, int | None] = (None, None)
        tick_ns = saved.clock.tick_ns
        self.files = CaptureFiles(data, max_stamp(saved.clock.anchor_stamp, tick_ns), tick_ns, saved.newest)
        self._saved, self._writer, self._lookup, self._on_sent = saved, writer, lookup, on_sent
        self._stream_name = f"stars_soc.data.{number}"
        # Places in the log. All runs before `sent` stand as they were sent; those before `seen` have been sent once.
        self.sent, self._seen, self._examined = saved.sent, saved.seen, saved.examined
        self._seen_until, self._stray = saved.seen_until, saved.stray
        self._expanded, self._last_tasks, self._wraps = saved.expanded, saved.last_tasks, saved.wraps
        # Whether `sample.json` has been read, which says if there are counters.
        self.is_set_up = False
        self._counters: DeviceCounters | None = None
        # Places in the log. Runs before the first have waited for their counters, and those up to the second still do.
        self._waited = self._waiting = saved.seen
        self._next_wait = 0.0
        # No run before this place is sent again, since its task may have been freed.
        self.pruned_until = saved.pruned_until
        self._needed_tasks = NeededTasks([(saved.seen, 0)] if saved.needed_tasks is None else saved.needed_tasks)
        # The longest that any of the latest runs waited after its launch.
        self._queue_ns = 10**9

    @property
    def deleted_until(self) -> int:
        stream = self.files.streams.get(self._stream_name)
        return max(stream.place(stream.slices[0]) if stream and stream.slices else 0, self.pruned_until)

    @property
    def logged_until_ns(self) -> int:
        return self.clock.at(self._seen_until or self.clock.anchor_stamp)

    @property
    def progress(self) -> object:
        return self.sent, self.clock, self._counters and dict(self._counters.applied)

    def restore(self) -> Iterator[int]:
        yield from self.files.restore(self._saved.streams, {})
        set_freed(self.files.streams, self._saved.freed)

    def state(self) -> DeviceState:
        streams, counters = self.files.summary(self._seen_until), self._counters
        progress = (self.sent, self._seen, self._examined, self._seen_until)
        ids = (self._expanded, self._last_tasks, self._wraps)
        state = DeviceState(self.clock, streams, *progress, *ids, self.files.newest, self._stray)
        freed = self._saved.freed | all_freed({stream.name: stream for stream, _ in self.logs()})
        state = replace(state, freed=freed, pruned_until=self.pruned_until, needed_tasks=self._needed_tasks.stretches)
        if not counters:
            return state
        summary = counters.files.summary(self._seen_until)
        return replace(state, counter_streams=summary, counters_applied=dict(counters.applied))

    def state_at_cut(self) -> DeviceState:
        """From this one the files that remain are read anew, and all runs that can be linked are sent."""
        place, ids = self.pruned_until, (self._expanded, self._last_tasks, self._wraps)
        state = DeviceState(self.clock, {}, place, place, self._examined, 0, *ids)
        return replace(state, freed=self.state().freed, pruned_until=place, needed_tasks=[])

    def logs(self) -> Iterator[tuple[Stream, Cursor]]:
        """The streams that grow with the runs."""
        if log := self.files.streams.get(self._stream_name):
            yield log, self.files.prefix().cursors[log.name]
        if self._counters and (stream := self._counters.stream):
            yield stream, self._counters.files.prefix().cursors[stream.name]

    def done_with(self, stream: Stream) -> int:
        """The place in one of `logs` before which all is on runs that are not sent again."""
        is_counters = self._counters and stream is self._counters.stream
        return self._counters.applied.get(stream.name, 0) if self._counters and is_counters else self.pruned_until

    def first_task_needed(self, place: int, host: Clock) -> int:
        """The earliest host stamp that runs from this place on may need, those that are not yet logged included."""
        if not self._seen_until:
            return 0
        oldest = self._seen_until - _LONGEST_RUN_NS / self.clock.tick_ns
        begins = [begin for begin in self.files.open_span_begins() if begin > oldest]
        unsent = (each.index.overlapping(0, LAST_STAMP, self.sent, LAST_PLACE) for each in self.files.streams.values())
        first_ns = self.clock.at(min([self._seen_until, *begins, *(b.first_stamp for some in unsent for b in some)]))
        return min(self._needed_tasks.from_place(place), self._launched_from(first_ns, host))

    def prune(self, host_stamp: int) -> None:
        self.pruned_until = max(self.pruned_until, min(self._needed_tasks.give_up(host_stamp), self.sent))

    def set_up_counters(self, setup: CounterSetup | None) -> None:
        if setup:
            limit = max_stamp(self.clock.anchor_stamp, self.clock.tick_ns)
            files = CaptureFiles(self.data, limit, self.clock.tick_ns, NewestStamps(), of_counters=True)
            for _ in files.restore(self._saved.counter_streams, {}):
                pass
            set_freed(files.streams, self._saved.freed)
            self._counters = DeviceCounters(self.number, setup, files, self._saved.counters_applied)
        self.is_set_up = True

    def follow(self, now: float, *, finished: bool) -> Iterator[Arrival]:
        yield from self.files.follow(now, finished=finished)
        if not self._counters:
            return
        if finished or now >= self._next_wait:
            end = cursor.end if (cursor := self.files.prefix().cursors.get(self._stream_name)) else 0
            self._waited, self._waiting = end if finished else self._waiting, end
            self._next_wait = now + COUNTER_WAIT_SECONDS
        yield from self._counters.files.follow(now, finished=finished)

    def drop_caches(self) -> None:
        self.files.drop_caches()
        if self._counters:
            self._counters.files.drop_caches()

    def set_clock(self, clock: Clock) -> None:
        if clock.anchor_ns != self.clock.anchor_ns:
            self.sent = self.pruned_until
        self.clock = clock

    def set_expanded(self, expanded: bool) -> None:
        if expanded != self._expanded:
            self._expanded, self._examined, self._last_tasks, self._wraps = expanded, 0, {}, {}
            self.sent = self.pruned_until

    def tasks_changed(self, host_stamp: int, host: Clock) -> bool:
        """Tasks or flips from this stamp on are not as they were. Returns whether runs must be sent again."""
        sent = self.sent
        stamp = self.clock.stamp_at(host.at(host_stamp) - self._tolerance_ns(host.at(host_stamp)))
        if self.sent and stamp <= self._seen_until:
            for stream in self.files.streams.values():
                blocks = stream.index.overlapping(stamp, LAST_STAMP, 0, self.sent)
                self.sent = min([self.sent, *(block.start for block in blocks if self._reaches(block, stamp))])
        self.sent = max(self.sent, self.pruned_until)
        return self.sent < sent

    def backlog_bytes(self) -> int:
        blocks = (s.index.overlapping(0, LAST_STAMP, self.sent, LAST_PLACE) for s in self.files.streams.values())
        unsent = sum(min(block.size, block.end - self.sent) for some in blocks for block in some)
        return unsent + (self._counters.backlog_bytes() if self._counters else 0)

    def take_losses(self) -> Iterator[Loss]:
        for stream in self.files.streams.values():
            for file, block in stream.deleted:
                if block.end > self.sent:
                    yield deleted_unsent(file)
            stream.deleted.clear()
        yield from self.files.take_losses()
        if self._counters:
            yield from self._counters.take_losses(self._seen_until)

    def advance(self, published: Published, *, flush: bool) -> Generator[None, None, bool]:
        """Send the next runs whose tasks are published, or with `flush` any. Returns whether there were some."""
        if (stray := self.files.stray and self.files.stray.beyond) != self._stray:
            self._stray, self._seen_until = stray, min(self._seen_until, self.files.newest_stamp)
            self._on_sent(self.number, TableRange(0, 0, {}))
        host, start = published.snapshot.view.clock, self.sent
        published_ns = host.at(published.watermark or host.anchor_stamp)
        limit = LAST_STAMP if flush else self.clock.stamp_at(published_ns - self._tolerance_ns(published_ns))
        stop = max(start, self._waited) if self._counters and not flush else LAST_PLACE
        try:
            revised = yield from self._send_late_counters(published)
            runs, end = self._next_runs(start, stop, limit)
            if not len(runs):
                self.sent = end
                return revised or end > start
            table = yield from self._table(runs, published)
        except SliceGone:
            return True
        is_new, is_sound = runs.places >= self._seen, runs.last < (self._stray or LAST_STAMP)
        yield from self._writer.revise(table.where(~is_new))
        yield from self._writer.add(table.where(is_new & is_sound))
        yield from self._writer.add(table.where(is_new & ~is_sound), is_stray=True)
        self.sent, self._seen = end, max(self._seen, end)
        self._note_needed_tasks(table, end, published.snapshot)
        self.files.streams[self._stream_name].drop_fresh(end)
        if self._counters:
            self._counters.files.trim_caches(0)
        self._seen_until = max(self._seen_until, int(runs.last[is_sound].max(initial=0)))
        self._on_sent(self.number, TableRange(start, end, {"run": table.where(is_sound)}))
        return True

    def read_again(self, published: Published, start: int, stop: int) -> Generator[None, None, TableRange]:
        """The first of the runs that were sent from between two places, as `on_sent` was given them."""
        try:
            runs, end = self._next_runs(start, stop, LAST_STAMP)
            runs = runs.where(runs.last < (self._stray or LAST_STAMP))
            tables = {"run": (yield from self._table(runs, published))} if len(runs) else {}
        except SliceGone:
            return TableRange(start, start, {})
        return TableRange(start, end if end > start else stop, tables)

    def between(self, published: Published, first: int, last: int) -> Iterator[Table | None]:
        """Of a log that is not being sent, the runs that overlap a range of its stamps. None is a pause."""
        stream, view = self.files.streams.get(self._stream_name), published.snapshot.view
        blocks = stream.index.overlapping(first, last, 0, LAST_PLACE) if stream else []
        has_wraps = any(not flip.destroyed for flips in view.batches.flips.values() for flip in flips)
        start = max(0 if has_wraps or not blocks else blocks[0].start, self.pruned_until)
        while blocks and start < blocks[-1].end:
            runs, start = self._next_runs(start, blocks[-1].end, LAST_STAMP)
            if len(inside := runs.overlapping(first, last)) < len(runs):
                # The others may hold a wrap.
                started = view.clock.stamps_at(self.clock.wall_ns(runs.first))
                self._batches(published.snapshot, runs, *streams_and_tasks(runs, expanded=self._expanded), started)
            if len(inside):
                yield (yield from self._table(inside, published))

    def first_place_from(self, host_ns: int) -> int | None:
        """No run before it was launched at this time or later. None until such a run may have been sent."""
        stream = self.files.streams.get(self._stream_name)
        stamp = self.clock.stamp_at(host_ns - self._tolerance_ns(host_ns))
        blocks = stream.index.overlapping(stamp, LAST_STAMP, 0, self.sent) if stream else []
        return blocks[0].start if blocks else None

    def last_host_stamp(self, runs: Table, host: Clock) -> int:
        """No host event after it can bear on these runs."""
        last_ns = int((runs.numbers("time_ns") + runs.numbers("duration_ns")).max())
        return host.stamp_at(last_ns + self._tolerance_ns(last_ns))

    def _send_late_counters(self, published: Published) -> Generator[None, None, bool]:
        """Returns whether any run was sent again."""
        if not self._counters:
            return False
        log, revised = self.files.streams.get(self._stream_name), False

        def was_sent_from(stamp: int) -> bool:
            return bool(log and log.index.overlapping(stamp, LAST_STAMP, 0, self.sent))

        for late in self._counters.late_records(was_sent_from, expanded=self._expanded):
            for sent in log.fetch(late.first, late.last, self.sent) if log else ():
                runs = sent.where(sent.places >= self.pruned_until).overlapping(late.first, late.last)
                if len(runs) and len(runs := runs.where(late.changes(runs))):
                    yield from self._writer.revise((yield from self._table(runs, published)))
                    place, revised = int(runs.places[0]), True
                    self._on_sent(self.number, TableRange(place, place, {}))
                yield
        return revised

    def _note_needed_tasks(self, runs: Table, end: int, snapshot: Snapshot) -> None:
        """The tasks of graphs do not count, since they are never freed."""
        begins, launches, graphs = runs.numbers("time_ns"), runs.measures["task_time_ns"], snapshot.view.graphs
        keys = np.asarray(runs.columns["task"], KEY)
        is_eager = (launches > 0) & (runs.measures["of_graph"] == 0) & (keys["place"] < UNAGING)
        for stream, rows in by_stream(runs.numbers("stream_id")) if graphs.count else ():
            is_eager[rows] &= not graphs.entries(self.number << 16 | stream, None)
        self._queue_ns = int((begins - launches).max(initial=0, where=is_eager))
        self._needed_tasks.add(end, self._launched_from(int(begins.min()), snapshot.view.clock))

    def _launched_from(self, start_ns: int, host: Clock) -> int:
        return host.stamp_at(start_ns - self._queue_ns - self._tolerance_ns(start_ns))

    def _reaches(self, block: Block, stamp: int) -> bool:
        """Whether it may have runs from this stamp on. Of one with a stray stamp, only the later blocks tell."""
        if block.last_stamp < (self._stray or LAST_STAMP):
            return True
        later = self.files.streams[self._stream_name].index.overlapping(0, stamp, block.end, self.sent)
        return all(each.last_stamp >= stamp for each in later)

    def _tolerance_ns(self, wall_ns: int) -> int:
        return TOLERANCE_NS + int(abs(wall_ns - self.clock.anchor_ns) * _DRIFT)

    def _next_runs(self, start: int, stop: int, limit: int) -> tuple[Records, int]:
        """Between two places, runs that end by the stamp `limit`, mostly in whole blocks. With the place after them."""
        worth_waiting = min(limit + int(_MAX_LEAD_NS / self.clock.tick_ns), self.files.newest_stamp)
        if (stream := self.files.streams.get(self._stream_name)) is None:
            return Records.none("api_event"), start
        end, is_cut = start, False
        for block in stream.next_blocks(start):
            follows_loss = end > start and stream.slice_of(block.start) > stream.slice_of(end) + 1
            if follows_loss or limit < block.last_stamp <= worth_waiting:
                # A log that grows a little at a time always has new runs in its last block.
                if is_cut := end == start and (limit - block.first_stamp) * self.clock.tick_ns > _BLOCK_WAIT_NS:
                    end = min(block.end, stop)
                break
            end = min(block.end, stop)
        runs = Records.join("api_event", list(stream.fetch(0, LAST_STAMP, end, start)) if end > start else [])
        runs = runs.where(runs.places >= start)
        if is_cut and len(early := np.flatnonzero(runs.last > limit)):
            return runs.part(slice(early[0])), int(runs.places[early[0]])
        return runs, end

    def _table(self, runs: Records, published: Published) -> Generator[None, None, Table]:
        snapshot, view = published.snapshot, published.snapshot.view
        streams, task_ids = streams_and_tasks(runs, expanded=self._expanded)
        begins, ends = self.clock.wall_ns(runs.first), self.clock.wall_ns(runs.last)
        started, contexts = view.clock.stamps_at(begins), runs["request"].astype(np.int64)
        batches = self._batches(snapshot, runs, streams, task_ids, started)
        last_ns = int(begins.max())
        latest = min(published.watermark, view.clock.stamp_at(last_ns + self._tolerance_ns(last_ns)))
        logged = LoggedRuns(runs.places, links.slots(streams, batches, task_ids, contexts), started)
        log = DeviceLog(self.files.streams[self._stream_name], self.clock, self._expanded)
        tasks, rows = yield from self._lookup.link(published, self.number, logged, latest, log)

        tasks = tasks.take(rows)
        of_runs = tasks.details["task"]
        columns: dict[str, Column] = {
            "time_ns": begins,
            "duration_ns": ends - begins,
            "stream_id": streams,
            "task_id": task_ids,
            "context_id": contexts,
            "task": tasks.keys,
            "op_name": tasks.details["op_name"],
        }
        measures = {
            "place": runs.places,
            "task_time_ns": np.where(rows == NONE, 0, view.clock.wall_ns(tasks.stamps)),
            "task_thread": tasks.numbers["thread_id"],
            "call_begin_ns": tasks.numbers["begin_ns"],
            "of_graph": of_runs.mapped(links.is_graph_task),
            "role": roles(of_runs, tasks.details["hccl"], tasks.numbers["covers_contexts"]),
        }
        keys = event_keys(runs.places, runs.last, self.number)
        templates = links.run_templates(self.number, of_runs, contexts != NO_ID)
        table = Table("run", keys, templates, columns, measures, tasks.details)
        return self._counters.add_to(table, runs, expanded=self._expanded) if self._counters else table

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
