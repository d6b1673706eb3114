"""Every capture that the daemon knows of, from when it is found until it is gone.

A capture is `waiting` until its control files are there, `open` while it has a session, and `finished` once it has
ended and all is sent. A finished capture costs a look now and then, in case more was written. One that fails is
`unreadable` and is tried again, while the others go on.

Where there are several workers, each knows of every capture, but reads, counts and forgets only its own.
"""

import heapq
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count

from cannstream.capture.discovery import Location
from cannstream.capture.folder import Folder
from cannstream.capture.info import CaptureError, CaptureInfo, read_clock, read_info
from cannstream.capture.losses import GONE_BEFORE_ITS_END, Rewritten
from cannstream.capture.slices import signature
from cannstream.engine.event_writer import Delivery, EventWriter
from cannstream.engine.lifecycle import CaptureLifecycle
from cannstream.engine.watermark import IDLE_BEAT_SECONDS, on_the_beat
from cannstream.errors import describe
from cannstream.metrics.registry import Metrics
from cannstream.service.assignment import Assignment
from cannstream.service.options import DaemonOptions
from cannstream.service.ownership import identified
from cannstream.service.semaphore import FairSemaphore
from cannstream.service.session import Rest, Session
from cannstream.sinks.base import SinkError
from cannstream.state.checkpoint import Checkpoint, controls_digest
from cannstream.state.saver import CheckpointSaver

log = logging.getLogger(__name__)

MAX_OPEN = 256
CHECKPOINT_SECONDS = 1.0
# Control files are written one by one, so their absence is no fault at first.
_SET_UP_SECONDS = 10.0
# A capture that is gone may only have been renamed.
_KEEP_AFTER_GOING_SECONDS = 10.0
_FORGET_AT_ONCE = 500
# The longest between two looks.
_LOOK_SECONDS = {"waiting": 2.0, "unreadable": 30.0, "finished": 300.0}
_SILENT_LOOK_SECONDS = 5.0
# However many have finished, about this long passes between looks at any of them, once they are a few seconds old.
_PAUSE_FOR_EACH_FINISHED = 0.15
# Long enough for a waiting capture to take the place first.
_GIVE_WAY_SECONDS = 2.5


@dataclass(eq=False, slots=True)
class Entry:
    location: Location
    # Whether this process answers for it. Until its control files can be read, the leading worker does.
    mine: bool
    # What the workers know it by.
    token: str | None = None
    state: str = "waiting"
    since: float = field(default_factory=time.monotonic)
    next_look: float = 0.0
    # Names its checkpoint. Unlike its id, this tells copies apart and survives a rename.
    key: str | None = None
    capture_id: str | None = None
    session: Session | None = None
    rest: Rest | None = None
    # When a capture that made room will have been silent for long enough to end.
    wake_at: float = float("inf")
    problem: str | None = None
    saved_at: float = 0.0
    saved_mark: object = None


class Watchlist:
    def __init__(
        self,
        options: DaemonOptions,
        delivery: Delivery,
        metrics: Metrics,
        saver: CheckpointSaver,
        saved_keys: list[str],
        *,
        share: Assignment,
    ) -> None:
        self._share = share
        self.open: dict[str, Entry] = {}
        self._options, self._delivery, self._metrics, self._saver = options, delivery, metrics, saver
        self._entries: dict[Location, Entry] = {}
        self._states: Counter[str] = delivery.totals.captures
        self._looks: list[tuple[float, int, Entry]] = []
        self._serial, self._semaphore = count(), FairSemaphore()
        self._claims: Counter[str] = Counter()
        self._unclaimed = dict.fromkeys(saved_keys, time.monotonic() + _KEEP_AFTER_GOING_SECONDS)
        self._expiring: dict[str, float] = {}

    @property
    def next_look(self) -> float:
        return self._looks[0][0] if self._looks else float("inf")

    def found(self, location: Location) -> None:
        """A capture is there, and its folder is new or has changed."""
        if location not in self._entries:
            self._entries[location] = Entry(location, self._share.leads)
            self._states["waiting"] += self._share.leads
        entry = self._entries[location]
        if entry.session is None:
            self._look_in(entry, 0)
        elif self._has_moved(entry):
            self._close(entry, "waiting")

    def gone(self, location: Location) -> None:
        entry = self._entries.pop(location, None)
        if entry is None:
            return
        if entry.session is None:
            self._release(entry)
        elif not entry.session.deleted:
            self._close(entry, "waiting")

    def look(self, seconds: float) -> None:
        """Look at the captures that are due, for about this long at most."""
        now = time.monotonic()
        while self.next_look <= now and time.monotonic() < now + seconds:
            due, _, entry = heapq.heappop(self._looks)
            if due == entry.next_look and entry.session is None and self._entries.get(entry.location) is entry:
                self._look_at(entry)

    def serve(self, entry: Entry, work: Callable[[Session], None]) -> None:
        """Let an open capture work. Whatever goes wrong with it stays with it."""
        session = entry.session
        assert session is not None and entry.key is not None
        try:
            work(session)
            if session.stopped:
                self._close(entry, "finished" if session.rest and session.rest.clean is not None else "waiting")
            elif time.monotonic() >= entry.saved_at + CHECKPOINT_SECONDS:
                self._checkpoint(entry)
        except SinkError:
            raise
        except Rewritten as error:
            log.warning("%s is read again from its start: %s", entry.location.path, error)
            self._saver.offer(entry.key, session.engine.from_the_start(error))
            self._close(entry, "waiting", save=False, pause=0.5)
        except Exception as error:
            is_expected = isinstance(error, OSError | CaptureError)
            if not is_expected and not session.engine.started:
                self._saver.offer(entry.key, None)
            vanished = isinstance(error, FileNotFoundError)
            if not vanished:
                self._complain(entry, error, with_trace=not is_expected)
            self._close(entry, "waiting" if vanished else "unreadable", save=is_expected, pause=0.5 if vanished else 5)

    def tidy(self, *, all_seen: bool) -> None:
        """`all_seen` says that a capture that has not been found is not there."""
        now = time.monotonic()
        for capture_id in [capture_id for capture_id, due in self._expiring.items() if due <= now]:
            del self._expiring[capture_id]
            if not any(entry.capture_id == capture_id for entry in self.open.values()):
                self._metrics.expire(capture_id)
        if all_seen and self.next_look > now - 1:
            for key in [key for key, due in self._unclaimed.items() if due <= now][:_FORGET_AT_ONCE]:
                del self._unclaimed[key]
                self._forget(key)
        for entry in self.open.values():
            assert entry.session is not None
            entry.session.update_backlog()

    def close_all(self) -> None:
        for entry in list(self.open.values()):
            self._close(entry, "waiting")

    def _forget(self, key: str) -> None:
        saved = self._saver.latest(key)
        # A capture made again under the same name has the same id, and speaks for itself.
        others = (entry.capture_id for entry in self._entries.values())
        if saved and "began" in saved.announced and "ended" not in saved.announced and saved.capture_id not in others:
            writer = EventWriter(self._delivery, saved, None)
            lifecycle, clock = (
                CaptureLifecycle(writer, saved.capture_id, saved.name, saved.announced),
                saved.reading.clock,
            )
            lifecycle.lost(GONE_BEFORE_ITS_END, clock)
            lifecycle.ended(clock.at(saved.publishing.watermark or clock.anchor_stamp), clean=False)
        self._saver.offer(key, None)

    def _has_moved(self, entry: Entry) -> bool:
        assert entry.session is not None
        try:
            with entry.location.open_host() as host:
                return not entry.session.deleted and not entry.session.is_in(host)
        except OSError:
            return False

    def _look_at(self, entry: Entry) -> None:
        try:
            host = entry.location.open_host()
            try:
                self._open(entry, host)
            finally:
                if entry.session is None:
                    host.close()
        except (OSError, CaptureError) as error:
            is_young = entry.state != "unreadable" and time.monotonic() < entry.since + _SET_UP_SECONDS
            if isinstance(error, FileNotFoundError) or (isinstance(error, CaptureError) and is_young):
                self._set_state(entry, "waiting")
            else:
                self._complain(entry, error)
                self._set_state(entry, "unreadable")
            entry.rest = None
            if entry.token and not entry.mine:
                # It may be turning into another capture, which could fall to this worker.
                entry.since = time.monotonic()
        if entry.token and not entry.mine:
            self._look_in(entry, min(max(time.monotonic() - entry.since, 1), _LOOK_SECONDS["finished"]))
        elif entry.session is None:
            is_silent = entry.rest is not None and not entry.rest.clean
            longest = _SILENT_LOOK_SECONDS if is_silent else _LOOK_SECONDS[entry.state]
            age = time.monotonic() - entry.since
            crowded = min(self._states["finished"] * _PAUSE_FOR_EACH_FINISHED, age * 30) * (entry.state == "finished")
            self._look_in(entry, min(max(age / 8, 0.02, crowded), longest))

    def _open(self, entry: Entry, host: Folder) -> None:
        if entry.rest and time.monotonic() < entry.wake_at and signature(host)[0] == entry.rest.signature:
            return
        entry.rest, entry.wake_at = None, float("inf")
        info = read_info(host)
        written = host.version("host_start.log")
        key = info.fingerprint(host.status().st_ino, written and written.modified_ns)
        if not self._share.alone and not self._is_mine(entry, host, info, key):
            return
        self._claim(entry, key)
        if key in self.open:
            return
        saved = self._saver.latest(key)
        if saved and saved.controls != controls_digest(info):
            saved = saved.rewound(info)
        if saved and saved.finished:
            now_signed, written_ns = signature(host)
            if now_signed == saved.finished[0]:
                entry.rest = Rest(*saved.finished)
                self._set_state(entry, "finished")
                entry.since = time.monotonic() - max(time.time() - written_ns / 1e9, 0)
                return
        if "data" not in host.subfolders() or not self._make_room():
            self._set_state(entry, "waiting")
            return
        info, labels = identified(entry.location, info, self._delivery.options)
        saved = replace(saved or Checkpoint.first(entry.location.name, info, read_clock(host, info)), labels=labels)
        entry.capture_id = saved.capture_id
        metrics = self._metrics.open_capture(entry.capture_id, saved.name, labels)
        self._expiring[entry.capture_id] = time.monotonic() + self._options.metrics_expiry_seconds
        entry.session = Session(host, info, saved, self._delivery, metrics, self._options, self._semaphore)
        entry.saved_at = time.monotonic()
        self.open[key] = entry
        if entry.problem is None:
            log.info("following %s", entry.location.path)
        self._set_state(entry, "open")

    def _is_mine(self, entry: Entry, host: Folder, info: CaptureInfo, key: str) -> bool:
        # Unlike the key, it does not depend on a file's time, which two workers may see differently.
        token = f"{host.status().st_ino} {info.hostname} {info.pid}"
        if token != entry.token:
            if entry.token:
                self._share.gone(entry.token)
            mine = self._share.is_mine(token, busy=not self._saver.was_finished(key), former=entry.token)
            self._states[entry.state] += mine - entry.mine
            entry.token, entry.mine = token, mine
        if not entry.mine:
            self._claim(entry, None)
            self._unclaimed.pop(key, None)
            entry.capture_id = info.fingerprint(entry.location.name)
        return entry.mine

    def _make_room(self) -> bool:
        if len(self.open) < MAX_OPEN:
            return True
        sessions = (entry.session for entry in self.open.values() if entry.session and not entry.session.make_room)
        if quietest := max(sessions, key=lambda session: session.quiet_seconds, default=None):
            quietest.make_room = True
        return False

    def _checkpoint(self, entry: Entry) -> None:
        assert entry.session is not None and entry.key is not None
        engine, rest = entry.session.engine, entry.session.rest
        entry.saved_at = time.monotonic()
        if (mark := (engine.progress, rest)) != entry.saved_mark:
            finished = (rest.signature, rest.clean) if rest and rest.clean is not None else None
            self._saver.offer(entry.key, engine.checkpoint(finished))
            entry.saved_mark = mark

    def _close(self, entry: Entry, state: str, *, save: bool = True, pause: float = 0.0) -> None:
        session = entry.session
        assert session is not None and entry.key is not None and entry.capture_id is not None
        if save:
            self._checkpoint(entry)
        now = time.monotonic()
        if session.rest and session.rest.clean is None:
            entry.wake_at = now + self._options.silence_seconds - session.quiet_seconds
        if state == "finished":
            log.info("finished %s", entry.location.path)
            entry.problem = None
        entry.session, entry.rest, entry.saved_mark = None, session.rest, None
        session.close()
        del self.open[entry.key]
        self._expiring[entry.capture_id] = now + self._options.metrics_expiry_seconds
        self._set_state(entry, state)
        if self._entries.get(entry.location) is entry:
            self._look_in(entry, pause or (0 if not entry.rest else 0.25 if state == "finished" else _GIVE_WAY_SECONDS))
        else:
            self._release(entry)

    def _complain(self, entry: Entry, error: Exception, *, with_trace: bool = False) -> None:
        if entry.mine and entry.problem != (problem := describe(error)):
            entry.problem = problem
            self._delivery.totals.capture_errors += 1
            log.error("cannot read %s: %s; the other captures go on", entry.location.path, problem, exc_info=with_trace)

    def _set_state(self, entry: Entry, state: str) -> None:
        if state != entry.state:
            self._states[entry.state] -= entry.mine
            self._states[state] += entry.mine
            if entry.mine and entry.token and state in ("open", "finished"):
                self._share.set_busy(entry.token, busy=state == "open")
            entry.state, entry.since = state, time.monotonic()

    def _look_in(self, entry: Entry, seconds: float) -> None:
        due = time.monotonic() + seconds
        entry.next_look = on_the_beat(due - IDLE_BEAT_SECONDS) if seconds > 2 * IDLE_BEAT_SECONDS else due
        heapq.heappush(self._looks, (entry.next_look, next(self._serial), entry))

    def _claim(self, entry: Entry, key: str | None) -> None:
        if key is not None:
            self._claims[key] += 1
            self._unclaimed.pop(key, None)
        if entry.key is not None:
            self._claims[entry.key] -= 1
            if not self._claims[entry.key]:
                del self._claims[entry.key]
                self._unclaimed[entry.key] = time.monotonic() + _KEEP_AFTER_GOING_SECONDS
        entry.key = key

    def _release(self, entry: Entry) -> None:
        self._claim(entry, None)
        self._states[entry.state] -= entry.mine
        if entry.token:
            self._share.gone(entry.token)
