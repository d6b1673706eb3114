"""On the node: says that a host has paused, and where, so that `cluster` can tell a hang from a daemon that is down."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec
import numpy as np

from cannstream.analysis.analyzer import AnalyzerOutput
from cannstream.analysis.position import Call, PositionTracker, SavedPosition, call_codes, kind_of
from cannstream.events.roles import is_paired, operator_of
from cannstream.events.table import Fields, Ints, Table, present

MOST_GROUPS = 256
# While collectives or graphs come more often than this, they are sign of life enough.
_PAUSE_SECONDS = 1.0
# A pause of this length gets a heartbeat of its own once it is over.
_LONG_PAUSE_NS = 2 * 10**9
# The columns that are read of each type, beginning with the one that it is in order of.
_COLUMNS = {"hccl_op": ("time_ns", "seq"), "api": ("end_ns", "time_ns")}
_MOST_HELD_ROWS = 16_384
_NONE = np.zeros(0, np.int64)


class _Saved(msgspec.Struct):
    """What `Heartbeat` keeps in a checkpoint."""

    last_seqs: dict[str, int] = {}
    latest_ns: int = 0
    paired: bool = False
    host: SavedPosition = msgspec.field(default_factory=SavedPosition)


class Heartbeat:
    """Emits `heartbeat` while nothing is launched. It tells of the daemon, so it sees events as first sent."""

    def __init__(self, rank: int | None, saved: bytes | None) -> None:
        state = _Saved()
        with suppress(msgspec.DecodeError):
            state = msgspec.json.decode(saved or b"", type=_Saved)
        self._rank, self._host = rank, PositionTracker(state.host)
        self._last_seqs, self._latest_ns, self._paired = state.last_seqs, state.latest_ns, state.paired
        # Whether the last one may have told of a pause, so that another must tell of its end.
        self._is_due = bool(self._last_seqs)
        self._has_beaten = False
        # A poll's few events cost as much to follow as thousands, so they wait for more.
        self._held: dict[str, list[Table]] = {}
        self._held_rows = 0

    def follow(self, tables: Mapping[str, Table]) -> Iterator[AnalyzerOutput]:
        """Takes a range of the host's events, new or revised. Gives a heartbeat for each long pause that they end."""
        own = {name: table for name in _COLUMNS if (table := tables.get(name))}
        self._held_rows += sum(map(len, own.values()))
        if self._held_rows <= _MOST_HELD_ROWS and all(map(self._can_hold, own.values())):
            for name, table in own.items():
                self._held.setdefault(name, []).append(table.only(_COLUMNS[name]))
        else:
            self._follow_held()
            yield from self._follow(own)

    def tick(self, published_ns: int, quiet_seconds: float, *, caught_up: bool) -> list[AnalyzerOutput]:
        held = None if self._is_due else self._held.get("hccl_op")
        if held and quiet_seconds + max(published_ns - held[-1].numbers("time_ns")[-1], 0) / 1e9 < _PAUSE_SECONDS:
            return []
        self._follow_held()
        latest_ns = max(self._latest_ns, self._host.graph_ns)
        is_paused = quiet_seconds + ((published_ns - latest_ns) / 1e9 if self._last_seqs else 0) >= _PAUSE_SECONDS
        if not is_paused and not self._is_due:
            return []
        self._is_due = is_paused
        return self._beat(published_ns, int(quiet_seconds * 1e9), caught_up=caught_up)

    def end(self, last_ns: int) -> list[AnalyzerOutput]:
        """Where the host stopped, if it has peers that may be waiting for it."""
        self._follow_held()
        return self._beat(last_ns, 0, caught_up=True) if self._host.has_groups else []

    def state(self) -> bytes:
        self._follow_held()
        return msgspec.json.encode(_Saved(self._last_seqs, self._latest_ns, self._paired, self._host.saved()))

    def _can_hold(self, table: Table) -> bool:
        """Whether it comes after those that are held, and too soon to end a long pause."""
        column, held = _COLUMNS[table.type][0], self._held.get(table.type)
        times = table.numbers(column)
        is_next = not held or held[-1].numbers(column)[-1] < times[0]
        return bool(is_next and times.max() - self._host.last_ns < _LONG_PAUSE_NS)

    def _follow_held(self) -> None:
        joined = {name: Table.join(tables) for name, tables in self._held.items()}
        self._held, self._held_rows = {}, 0
        if collectives := joined.get("hccl_op"):
            self._add_collectives(collectives)
        if calls := joined.get("api"):
            self._host.add_calls(calls, call_codes(calls))

    def _follow(self, tables: Mapping[str, Table]) -> Iterator[AnalyzerOutput]:
        host, collectives, calls = self._host, tables.get("hccl_op"), tables.get("api")
        codes = call_codes(calls) if calls else _NONE
        launches = collectives.numbers("time_ns") if collectives else _NONE
        ends = calls.numbers("end_ns") if calls else _NONE
        launch_at = call_at = 0
        for resumed_ns in (*_pause_ends(host.last_ns, launches, ends[codes != 0]), None):
            launch_end, call_end = (
                len(each) if resumed_ns is None else int(np.searchsorted(each, resumed_ns)) for each in (launches, ends)
            )
            if collectives and launch_end > launch_at:
                self._add_collectives(_rows(collectives, launch_at, launch_end))
            if calls and call_end > call_at:
                host.add_calls(_rows(calls, call_at, call_end), codes[call_at:call_end])
            launch_at, call_at = launch_end, call_end
            if resumed_ns is not None and host.has_groups:
                # By now the records tell what the host did: a call that spans the pause is what it waited in.
                begins = calls.numbers("time_ns")[call_at:] if calls else _NONE
                spanning = codes[call_at:][begins < (host.last_ns + resumed_ns) // 2][:64].tolist()
                kind = max(map(kind_of, spanning), default=Call.PASSIVE)
                place = "synchronize" if kind >= Call.EVENT_WAIT else "unknown" if kind else None
                position = host.position() | present(place=place)
                fields = self._fields(host.last_ns, resumed_ns - host.last_ns, position, caught_up=True)
                yield AnalyzerOutput("heartbeat", f"heartbeat-{host.last_ns}", fields | {"end_ns": resumed_ns})

    def _add_collectives(self, table: Table) -> None:
        self._host.add_collectives(table)
        templates, times = table.templates.compact(), table.numbers("time_ns")
        last_seqs = np.zeros(len(templates.values), np.int64)
        np.maximum.at(last_seqs, templates.index, table.numbers("seq"))
        for template, seq in zip(templates.values, last_seqs.tolist(), strict=True):
            if (group := template.fields.get("group")) is not None:
                self._last_seqs[group] = max(seq, self._last_seqs.pop(group, 0))
        self._last_seqs = dict(list(self._last_seqs.items())[-MOST_GROUPS:])
        if times.max() >= self._latest_ns:
            fields = templates.values[templates.index[times.argmax()]].fields
            self._latest_ns = int(times.max())
            self._paired = is_paired(operator_of(fields.get("op_type") or fields.get("name") or ""))

    def _beat(self, time_ns: int, quiet_ns: int, *, caught_up: bool) -> list[AnalyzerOutput]:
        position = self._host.position() if self._host.has_groups else None
        fields = self._fields(time_ns, quiet_ns, position, caught_up=caught_up)
        output = AnalyzerOutput("heartbeat", "heartbeat", fields, is_revision=self._has_beaten)
        self._has_beaten = True
        return [output]

    def _fields(self, time_ns: int, quiet_ns: int, position: Fields | None, *, caught_up: bool) -> Fields:
        status = {"time_ns": time_ns, "caught_up": caught_up, "quiet_ns": quiet_ns, "last_seqs": self._last_seqs.copy()}
        return present(**status, paired=self._paired, rank=self._rank, position=position)


def _pause_ends(last_ns: int, launches: Ints, calls: Ints) -> list[int]:
    times = np.concatenate((launches, calls))
    if not len(times) or times.max() - (last_ns or times.min()) < _LONG_PAUSE_NS:
        return []
    times = np.sort(times[times > last_ns])
    ends: list[int] = times[np.diff(times, prepend=last_ns or times[0]) >= _LONG_PAUSE_NS].tolist()
    return ends


def _rows(table: Table, first: int, end: int) -> Table:
    return table if end - first == len(table) else table[first:end]
