"""Events in, findings out. No I/O and no clock: the caller says what time it is, in Unix seconds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cannstream.cluster import hang
from cannstream.cluster.describe import ANY_COUNT
from cannstream.cluster.lineup import cohorts, is_whole, line_up, series_of
from cannstream.cluster.mismatch import mismatches
from cannstream.cluster.open_findings import OpenFindings
from cannstream.cluster.ranks import IDENT, PAIRED, REV, UNKNOWN, Heard, Lane, Member, Words
from cannstream.cluster.straggler import stragglers
from cannstream.cluster.verdict import Verdict
from cannstream.cluster.waits import latecomers
from cannstream.events.labels import job_of
from cannstream.events.operators import is_paired, operator_of
from cannstream.events.table import Fields

TYPES = ("hccl_op", "hccl_run", "capture", "heartbeat")
MOST_CAPTURES = 50_000
MOST_LANES = 200_000
# Collectives kept, in all and for one capture in one group.
MOST_ROWS = 4_000_000
MOST_ROWS_IN_A_LANE = 65_536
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
    hang_seconds: float = 60.0
    straggler_ms: float = 1.0


@dataclass(frozen=True, slots=True)
class Figures:
    """For metrics, as of the latest judgement. Keys begin with the job and the group."""

    lateness: Mapping[tuple[str, str, int], float] = field(default_factory=dict)
    collectives: Mapping[tuple[str, str], int] = field(default_factory=dict)
    ranks: Mapping[tuple[str, str], int] = field(default_factory=dict)
    open_findings: tuple[Fields, ...] = ()
    findings: Mapping[str, int] = field(default_factory=dict)
    skipped: int = 0


class Cluster:
    """Call `feed` with every event, and `tick` about once a second. At the end of a file, call `finish`."""

    def __init__(self, options: ClusterOptions | None = None) -> None:
        self.options = options or ClusterOptions()
        self.ledger = OpenFindings()
        # Replaced whole, so another thread may read it.
        self.figures = Figures()
        self._members: dict[tuple[str, str, str], Member] = {}
        self._words = Words()
        self._collectives: Counter[tuple[str, str]] = Counter()
        self._lanes = self._skipped = 0

    def feed(self, event: Mapping[str, Any], now: float) -> None:
        """Takes events of any type, in any order and any number of times."""
        if event.get("type") not in TYPES:
            return
        try:
            heard = msgspec.convert(event, Heard)
        except (msgspec.ValidationError, UnicodeError):
            self._skipped += 1
            return
        labels = heard.labels or {}
        key = (job_of(labels), heard.node, heard.id.partition("-")[0])
        if (member := self._members.get(key)) is None:
            if len(self._members) >= MOST_CAPTURES:
                self._skipped += 1
                return
            member = self._members[key] = Member(*key, heard.capture, labels, now)
        member.heard_at = now
        if heard.type == "hccl_op":
            self._launched(member, heard, now)
            return
        if heard.type == "hccl_run":
            if (lane := member.lanes.get(heard.group or "")) and heard.seq is not None:
                lane.time(heard.seq, heard.launch_ns, heard.duration_ns or 0)
            return
        if heard.type == "capture":
            member.note(heard)
        elif member.heartbeat is None or heard.rev > member.heartbeat.rev:
            member.heartbeat = heard
        if heard.rank is not None:
            member.rank = heard.rank

    def tick(self, now: float) -> list[Fields]:
        """The `finding` events to send."""
        for key, member in list(self._members.items()):
            if now - member.heard_at > FORGET_SECONDS + self.options.hang_seconds:
                self._lanes -= len(self._members.pop(key).lanes)
        return self._judge(now, final=False)

    def finish(self, now: float) -> list[Fields]:
        """As `tick`, when no more events will come."""
        return self._judge(now, final=True)

    def forget(self) -> None:
        """Drop all that was heard, and clear nothing: the same events will be read again, here or elsewhere."""
        self._members.clear()
        self._collectives.clear()
        self._lanes = 0
        self.ledger.forget()
        self.figures = Figures(findings=self.figures.findings, skipped=self._skipped)

    def _launched(self, member: Member, heard: Heard, now: float) -> None:
        if heard.retracted:
            member.retract(heard)
            return
        if heard.group is None or heard.seq is None or member.withdrawn.get(heard.id, -1) >= heard.rev:
            return
        if (lane := member.lanes.get(heard.group)) is None:
            if self._lanes >= MOST_LANES:
                self._skipped += 1
                return
            lane = member.lanes[heard.group] = Lane(member, heard.group, now)
            self._lanes += 1
        ident, operator = hash(heard.id), operator_of(heard.op_type or heard.name or "")
        if lane.cell(heard.seq, IDENT) == ident:
            if lane.cell(heard.seq, REV) == heard.rev:
                return
        # A revision may have moved it to another `seq` or group.
        elif heard.time_ns <= member.latest_ns and any(
            each.withdraw(ident, heard.rev) for each in member.lanes.values()
        ):
            return
        if heard.seq >= lane.first_seq + len(lane):
            self._collectives[member.job, heard.group] += 1
        if heard.time_ns >= member.latest_ns:
            member.latest_ns, member.latest_is_paired = heard.time_ns, is_paired(operator)
        if heard.rank is not None:
            lane.local_rank, lane.size = heard.rank, heard.rank_size
        member.device_id = heard.device_id
        member.has_pairs |= is_paired(operator)
        kind = PAIRED if is_paired(operator) else self._words.number(operator)
        # As in AllToAllV and AllGatherV.
        varies = operator is not None and operator.endswith(("v", "vc"))
        count = ANY_COUNT if varies else UNKNOWN if heard.count is None else heard.count
        lane.put(heard.seq, (heard.time_ns, kind, self._words.number(heard.data_type), count, ident, heard.rev))
        if len(lane) > self._room + self._room // 8:
            lane.trim(self._room)

    @property
    def _room(self) -> int:
        return min(MOST_ROWS // max(self._lanes, 1), MOST_ROWS_IN_A_LANE)

    def _judge(self, now: float, *, final: bool) -> list[Fields]:
        groups: dict[tuple[str, str], list[Lane]] = defaultdict(list)
        idle: dict[str, list[Member]] = defaultdict(list)
        for member in self._members.values():
            if not member.lanes:
                idle[member.job].append(member)
            for lane in member.lanes.values():
                lane.trim(self._room)
                groups[member.job, lane.group].append(lane)

        verdicts: list[Verdict] = []
        stalls: list[hang.Stall] = []
        waits: list[hang.Stall] = []
        by_host: dict[Lane, float] = {}
        by_device: dict[Lane, float] = {}
        accused = self.ledger.accused("straggler", self._members.values())
        for (job, _), lanes in groups.items():
            reach = _LOOK_BACK + max(max(lane.fresh, min(lane.untimed, _MOST_UNTIMED)) for lane in lanes)
            everyone = [series for lane in lanes if (series := series_of(lane, reach))]
            for cohort in cohorts(everyone, labelled=bool(job)):
                if not (final or is_whole(cohort) or _has_gathered([each.lane for each in cohort], now)):
                    continue
                lined = line_up(cohort)
                stalls += hang.stalls(lined, idle[job], self.options.hang_seconds, self._words)
                slow, late = stragglers(lined, self.options.straggler_ms / 1e3, accused)
                found = [*slow, *mismatches(lined, self._words)]
                verdicts += (each for each in found if final or not _is_gone(each.member, now))
                by_host |= late
                held_up, late = latecomers(lined, self.options.straggler_ms / 1e3, accused, self._words)
                waits += (each for each in held_up if final or not _is_gone(each.verdict.member, now))
                by_device |= late
                # By halves, so that a verdict on a backlog is seen again, and confirmed.
                for each in cohort:
                    each.lane.fresh //= 2
            for lane in lanes:
                lane.fresh = min(lane.fresh, len(lane))

        # A rank that waits for a slow one in one group comes late to its others.
        slowest = list(hang.causes(waits))
        excused = {each.verdict.member for each in waits} - {each.member for each in slowest}
        verdicts = [each for each in verdicts if each.rule != "straggler" or each.member not in excused]
        proven = {each.member for each in slowest if each.end_ns is None}
        lateness: dict[tuple[str, str, int], float] = {}
        for lane, seconds in (by_host | {lane: by_device[lane] for lane in by_device if lane.member in proven}).items():
            if lane.rank is not None and not _is_gone(lane.member, now):
                key = (lane.member.job, lane.group, lane.rank)
                lateness[key] = max(seconds, lateness.get(key, 0))

        said = self.ledger.settle([*verdicts, *slowest, *hang.causes(stalls)], self._members.values(), now, final=final)
        self._collectives = Counter({key: self._collectives[key] for key in groups})
        ranks = {key: _running(lanes, now) for key, lanes in groups.items()}
        ledger = self.ledger
        self.figures = Figures(
            lateness, dict(self._collectives), ranks, ledger.open_findings(), dict(ledger.opened), self._skipped
        )
        return said


def _has_gathered(lanes: list[Lane], now: float) -> bool:
    """`replay` sends one whole rank after another, so its ranks are not judged until all are there, or none comes."""
    is_live = sum(not lane.member.ended for lane in lanes) > 1
    if is_live:
        return now - max(lane.created for lane in lanes) >= GATHER_SECONDS
    return now - max(lane.member.heard_at for lane in lanes) >= LINGER_SECONDS / 2


def _is_gone(member: Member, now: float) -> bool:
    return member.ended is not None and now - member.heard_at > LINGER_SECONDS


def _running(lanes: Iterable[Lane], now: float) -> int:
    return sum(not _is_gone(lane.member, now) for lane in lanes)
