"""Events in, findings out. No I/O and no clock: the caller says what time it is, in Unix seconds."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cannstream.cluster import hang
from cannstream.cluster.alignment import align, is_whole, series_of, split_by_job
from cannstream.cluster.mismatch import mismatches
from cannstream.cluster.open_findings import OpenFindings
from cannstream.cluster.ranks import IDENT, PAIRED, REV, UNKNOWN, History, NameCodes, RankCapture, RankEvent
from cannstream.cluster.straggler import stragglers
from cannstream.cluster.verdict import ANY_COUNT, Verdict
from cannstream.cluster.waits import latecomers
from cannstream.events.roles import is_paired, operator_of
from cannstream.events.table import Fields
from cannstream.events.types import job_of

TYPES = ("hccl_op", "hccl_run", "capture", "heartbeat")
MOST_CAPTURES = 50_000
MOST_HISTORIES = 200_000
# Collectives kept, in all and for one capture in one group.
MOST_ROWS = 4_000_000
MOST_ROWS_IN_A_HISTORY = 65_536
FORGET_SECONDS = 900.0
# A straggler or a mismatch is over this long after its capture has ended.
LINGER_SECONDS = 30.0
# How long a group that lacks some ranks waits for them.
GATHER_SECONDS = 3.0
_LOOK_BACK = 2 * hang.MOST_RUN_AHEAD
# How much further it looks for device times, which come in bursts.
_MOST_UNTIMED = 2048


@dataclass(frozen=True, slots=True)
class ClusterOptions:
    """The thresholds below which a rank is not reported."""

    hang_seconds: float = 60.0
    straggler_ms: float = 1.0


@dataclass(frozen=True, slots=True)
class ClusterStats:
    """For metrics, as of the latest judgement. Keys begin with the job and the group."""

    lateness: Mapping[tuple[str, str, int], float] = field(default_factory=dict)
    collectives: Mapping[tuple[str, str], int] = field(default_factory=dict)
    ranks: Mapping[tuple[str, str], int] = field(default_factory=dict)
    open_findings: tuple[Fields, ...] = ()
    findings: Mapping[str, int] = field(default_factory=dict)
    skipped: int = 0


class Cluster:
    """Judges the ranks of every job, in bounded memory. `feed` it, `tick` each second, and `finish` at the end."""

    def __init__(self, options: ClusterOptions | None = None) -> None:
        self.options = options or ClusterOptions()
        self.tracker = OpenFindings()
        # Replaced whole, so another thread may read it.
        self.figures = ClusterStats()
        self._captures: dict[tuple[str, str, str], RankCapture] = {}
        self._names = NameCodes()
        self._collectives: Counter[tuple[str, str]] = Counter()
        self._histories = self._skipped = 0

    def feed(self, fields: Mapping[str, Any], now: float) -> None:
        """Takes events of any type, in any order and any number of times."""
        if fields.get("type") not in TYPES:
            return
        try:
            event = msgspec.convert(fields, RankEvent)
        except (msgspec.ValidationError, UnicodeError):
            self._skipped += 1
            return
        labels = event.labels or {}
        key = (job_of(labels), event.node, event.id.partition("-")[0])
        if (capture := self._captures.get(key)) is None:
            if len(self._captures) >= MOST_CAPTURES:
                self._skipped += 1
                return
            capture = self._captures[key] = RankCapture(*key, event.capture, labels, now)
        capture.last_event_at = now
        if event.type == "hccl_op":
            self._launched(capture, event, now)
            return
        if event.type == "hccl_run":
            if (history := capture.histories.get(event.group or "")) and event.seq is not None:
                history.time(event.seq, event.launch_ns, event.duration_ns or 0)
            return
        if event.type == "capture":
            capture.note(event)
        elif capture.heartbeat is None or event.rev > capture.heartbeat.rev:
            capture.heartbeat = event
        if event.rank is not None:
            capture.rank = event.rank

    def tick(self, now: float) -> list[Fields]:
        """The `finding` events to send."""
        for key, capture in list(self._captures.items()):
            if now - capture.last_event_at > FORGET_SECONDS + self.options.hang_seconds:
                self._histories -= len(self._captures.pop(key).histories)
        return self._judge(now, final=False)

    def finish(self, now: float) -> list[Fields]:
        """As `tick`, when no more events will come."""
        return self._judge(now, final=True)

    def forget(self) -> None:
        """Drop all that was read, and clear nothing: the same events will be read again, here or elsewhere."""
        self._captures.clear()
        self._collectives.clear()
        self._histories = 0
        self.tracker.forget()
        self.figures = ClusterStats(findings=self.figures.findings, skipped=self._skipped)

    def _launched(self, capture: RankCapture, event: RankEvent, now: float) -> None:
        if event.retracted:
            capture.retract(event)
            return
        if event.group is None or event.seq is None or capture.withdrawn.get(event.id, -1) >= event.rev:
            return
        if (history := capture.histories.get(event.group)) is None:
            if self._histories >= MOST_HISTORIES:
                self._skipped += 1
                return
            history = capture.histories[event.group] = History(capture, event.group, now)
            self._histories += 1
        ident, operator = hash(event.id), operator_of(event.op_type or event.name or "")
        if history.cell(event.seq, IDENT) == ident:
            if history.cell(event.seq, REV) == event.rev:
                return
        # A revision may have moved it to another `seq` or group.
        elif event.time_ns <= capture.latest_ns and any(
            each.withdraw(ident, event.rev) for each in capture.histories.values()
        ):
            return
        if event.seq >= history.first_seq + len(history):
            self._collectives[capture.job, event.group] += 1
        if event.time_ns >= capture.latest_ns:
            capture.latest_ns, capture.latest_is_paired = event.time_ns, is_paired(operator)
        if event.rank is not None:
            history.local_rank, history.size = event.rank, event.rank_size
        capture.device_id = event.device_id
        capture.has_pairs |= is_paired(operator)
        kind = PAIRED if is_paired(operator) else self._names.code(operator)
        # As in AllToAllV and AllGatherV.
        varies = operator is not None and operator.endswith(("v", "vc"))
        count = ANY_COUNT if varies else UNKNOWN if event.count is None else event.count
        history.put(event.seq, (event.time_ns, kind, self._names.code(event.data_type), count, ident, event.rev))
        if len(history) > self._room + self._room // 8:
            history.trim(self._room)

    @property
    def _room(self) -> int:
        return min(MOST_ROWS // max(self._histories, 1), MOST_ROWS_IN_A_HISTORY)

    def _judge(self, now: float, *, final: bool) -> list[Fields]:
        groups: dict[tuple[str, str], list[History]] = defaultdict(list)
        idle: dict[str, list[RankCapture]] = defaultdict(list)
        for capture in self._captures.values():
            if not capture.histories:
                idle[capture.job].append(capture)
            for history in capture.histories.values():
                history.trim(self._room)
                groups[capture.job, history.group].append(history)

        verdicts: list[Verdict] = []
        hangs: list[Verdict] = []
        waits: list[Verdict] = []
        by_host: dict[History, float] = {}
        by_device: dict[History, float] = {}
        reported = self.tracker.reported("straggler", self._captures.values())
        for (job, _), histories in groups.items():
            reach = _LOOK_BACK + max(max(history.fresh, min(history.untimed, _MOST_UNTIMED)) for history in histories)
            everyone = [series for history in histories if (series := series_of(history, reach))]
            for peers in split_by_job(everyone, labelled=bool(job)):
                if not (final or is_whole(peers) or _has_gathered([each.history for each in peers], now)):
                    continue
                aligned = align(peers)
                hangs += hang.hangs(aligned, idle[job], self.options.hang_seconds, self._names)
                slow, late = stragglers(aligned, self.options.straggler_ms / 1e3, reported)
                found = [*slow, *mismatches(aligned, self._names)]
                verdicts += (each for each in found if final or not _is_gone(each.capture, now))
                by_host |= late
                held_up, late = latecomers(aligned, self.options.straggler_ms / 1e3, reported, self._names)
                waits += (each for each in held_up if final or not _is_gone(each.capture, now))
                by_device |= late
                # By halves, so that a verdict on a backlog is seen again, and confirmed.
                for each in peers:
                    each.history.fresh //= 2
            for history in histories:
                history.fresh = min(history.fresh, len(history))

        # A rank that waits for a slow one in one group comes late to its others.
        slowest = list(hang.causes(waits))
        excused = {each.capture for each in waits} - {each.capture for each in slowest}
        verdicts = [each for each in verdicts if each.rule != "straggler" or each.capture not in excused]
        proven = {each.capture for each in slowest if each.end_ns is None}
        lateness: dict[tuple[str, str, int], float] = {}
        by_device = {history: seconds for history, seconds in by_device.items() if history.capture in proven}
        for history, seconds in (by_host | by_device).items():
            if history.rank is not None and not _is_gone(history.capture, now):
                key = (history.capture.job, history.group, history.rank)
                lateness[key] = max(seconds, lateness.get(key, 0))

        verdicts += [*slowest, *hang.causes(hangs)]
        findings = self.tracker.settle(verdicts, self._captures.values(), now, final=final)
        self._collectives = Counter({key: self._collectives[key] for key in groups})
        ranks = {key: sum(not _is_gone(each.capture, now) for each in histories) for key, histories in groups.items()}
        open_findings, opened = self.tracker.open_findings(), dict(self.tracker.opened)
        self.figures = ClusterStats(lateness, dict(self._collectives), ranks, open_findings, opened, self._skipped)
        return findings


def _has_gathered(histories: list[History], now: float) -> bool:
    """`replay` sends one whole rank after another, so its ranks are not judged until all are there, or none comes."""
    is_live = sum(not history.capture.ended for history in histories) > 1
    if is_live:
        return now - max(history.created for history in histories) >= GATHER_SECONDS
    return now - max(history.capture.last_event_at for history in histories) >= LINGER_SECONDS / 2


def _is_gone(capture: RankCapture, now: float) -> bool:
    return capture.ended is not None and now - capture.last_event_at > LINGER_SECONDS
