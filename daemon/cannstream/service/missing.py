"""Captures that have a checkpoint and are not where they were.

One that stays away is reported lost and ended, and its checkpoint gives way to a tombstone. A tombstone is found by
the capture's id, which does not depend on inodes, and has both events retracted if the capture comes back.
"""

import logging
import math
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cannstream.capture.info import CaptureInfo
from cannstream.capture.losses import GONE_BEFORE_ITS_END
from cannstream.engine.event_writer import Delivery, EventWriter
from cannstream.engine.lifecycle import CaptureLifecycle
from cannstream.errors import describe
from cannstream.metrics.progress import Counters
from cannstream.service.assignment import Assignment
from cannstream.service.isolation import isolated
from cannstream.state.checkpoint import Checkpoint
from cannstream.state.folder import tombstone_key
from cannstream.state.saver import CheckpointSaver

log = logging.getLogger(__name__)

# A capture that is gone may only have been renamed.
GRACE_SECONDS = 10.0
_FORGET_AT_ONCE = 500


class MissingCaptures:
    """Forgets a capture only once it has been absent for a while from a folder that can be read."""

    def __init__(self, keys: Iterable[str], delivery: Delivery, saver: CheckpointSaver, assignment: Assignment) -> None:
        self._delivery, self._saver, self._assignment = delivery, saver, assignment
        # When to forget each checkpoint. Those at infinity wait for a change in which folders cannot be read.
        self.deadlines = dict.fromkeys(keys, math.inf)
        self.counters = Counters()
        self._unreadable: set[Path] | None = None

    def sweep(self, now: float, present: Collection[str | None], unreadable: set[Path]) -> None:
        """`present` has the keys and ids of the captures that are there."""
        if unreadable != self._unreadable:
            self._unreadable = unreadable
            self.deadlines = {key: min(due, now + GRACE_SECONDS) for key, due in self.deadlines.items()}
        for key in [key for key, due in self.deadlines.items() if due <= now][:_FORGET_AT_ONCE]:
            del self.deadlines[key]
            with isolated(key, self._log_failure):
                saved = None if key in present else self._saver.latest(key)
                if saved and _may_be_in(unreadable, saved):
                    self.deadlines[key] = math.inf
                elif key not in present:
                    # A copy has the same id, and speaks for itself.
                    if saved and saved.capture_id not in present:
                        self._report_lost(key, saved)
                    self._saver.offer(key, None)

    def restore(self, key: str, capture_id: str, info: CaptureInfo) -> Checkpoint | None:
        """If this capture was reported gone, retract that, and give the checkpoint that has it read again."""
        if not (tombstone := self._saver.latest(tombstone_key(capture_id))):
            return None
        with self._lifecycle(tombstone) as lifecycle:
            lifecycle.withdraw_disappearance(tombstone.reading.clock)
        self._saver.copy_journals(tombstone_key(capture_id), key)
        # In this order, so that a crash between the two leaves the tombstone, and the retractions are sent again.
        self._saver.offer(key, saved := tombstone.rewound(info))
        self._saver.offer(tombstone_key(capture_id), None)
        return saved

    def _report_lost(self, key: str, saved: Checkpoint) -> None:
        if "began" in saved.announced and "ended" not in saved.announced and self._assignment.claim(saved.capture_id):
            self._saver.save_tombstone(key, saved)
            clock = saved.reading.clock
            with self._lifecycle(saved) as lifecycle:
                lifecycle.lost(GONE_BEFORE_ITS_END, clock)
                lifecycle.ended(clock.at(saved.publishing.watermark or clock.anchor_stamp), clean=False)

    @contextmanager
    def _lifecycle(self, saved: Checkpoint) -> Iterator[CaptureLifecycle]:
        writer = EventWriter(self._delivery, saved)
        yield (lifecycle := CaptureLifecycle(writer, saved.capture_id, saved.name, saved.announced))
        self.counters.take(writer.counters, lifecycle.counters)

    def _log_failure(self, key: str, error: Exception) -> None:
        self.counters.checkpoint_errors += 1
        log.error("cannot forget checkpoint %s before the next start: %s", key, describe(error), exc_info=error)


def _may_be_in(folders: set[Path], saved: Checkpoint) -> bool:
    """Release 0.1.0 saved no path, so its captures may be anywhere."""
    path = Path(os.fsdecode(saved.path or b"/"))
    return any(path.is_relative_to(folder) or folder.is_relative_to(path) for folder in folders)
