"""The tables of a `summary`: device time by operator, shape and collective, and transfers and waits by peer."""

import zlib
from collections.abc import Iterator, Sequence
from operator import add
from typing import Any, NamedTuple

import numpy as np
import orjson
from msgspec import Struct

from cannstream.events.choice import Choice, paired
from cannstream.events.roles import UNKNOWN, Role, operator_type, with_names
from cannstream.events.table import EventTemplate, Fields, Ints, SharedValue, Table, memoized
from cannstream.events.types import BOUNDS, OTHER

# With the common fields, an event stays under 8 kB.
MAX_BYTES = 6800
MAX_NAME = 96
# While a summary is gathered, each table keeps this many rows, and adds later ones to its last.
MAX_KEYS = 2048
_MAX_SUM = 2**63 - 1
_LINK_NAMES = {"ON_CHIP": "LOCAL", "HCCS_SW": "HCCS"}
# A kind of link with no name goes by its number. Each kind keeps a row, so damaged numbers must share one.
_MAX_LINK_NUMBER = 15

Key = tuple[str | int | None, ...]


class _Layout(NamedTuple):
    """The columns of one table. The second figure is a time, by which rows are ranked."""

    keys: tuple[str, ...]
    figures: tuple[str, ...]
    # The rows that an event has, if there is room.
    rows: int
    # The keys that the row for all others keeps, whose values are few.
    kept: tuple[str, ...] = ()

    def other(self, key: Key) -> Key:
        named = zip(self.keys, key, strict=True)
        return tuple([own if name in self.kept else _OTHER_VALUES.get(name) for name, own in named])


_OTHER_VALUES = {"op_type": OTHER}
_LAYOUTS = {
    "operators": _Layout(("op_type",), ("count", "total_ns", *(f"{bound}_bound_ns" for bound in BOUNDS)), 160),
    "shapes": _Layout(("op_type", "shape"), ("count", "total_ns"), 64),
    "collectives": _Layout(("op_type", "group", "rank", "rank_size"), ("count", "total_ns"), 32),
    "links": _Layout(("link", "group", "peer"), ("count", "transfer_ns", "bytes"), 64, kept=("link",)),
    "waits": _Layout(("group", "peer"), ("count", "total_ns"), 32),
}
# The key of the row for all others, in tables that have only one.
_OTHER_KEYS = {name: layout.other(layout.keys) for name, layout in _LAYOUTS.items() if not layout.kept}


class _Part(NamedTuple):
    """What the totals need to know of one task of a collective."""

    group: str | None = None
    rank: int | None = None
    rank_size: int | None = None
    peer: int | None = None
    link: str | None = None
    plane: int | None = None
    bytes: int = 0
    # `copy`, `send` for an RDMA payload, `wait`, or nothing.
    action: str = ""


class Totals(Struct):
    """Sums runs by several keys. What it gives does not depend on how the runs were cut into tables."""

    sums: dict[str, dict[Key, list[int]]] = {}
    # By group and plane, the RDMA payloads that no wait has followed yet: their link's key, begin and bytes.
    sending: dict[Key, tuple[Key, int, int]] = {}

    def add(self, runs: Table, main_rows: Ints, previous_ends: Ints) -> None:
        is_kernel = runs.measures["role"] == int(Role.KERNEL)
        self._add_kernels(runs.only(("duration_ns", "task", "op_name", "inputs")).where(is_kernel))
        parts = runs.details["hccl"].classified(_part)
        begins, lengths = runs.numbers("time_ns"), runs.numbers("duration_ns")
        # Each run adds to its collective the time since the run before it.
        added = np.where(previous_ends > 0, (begins + lengths)[main_rows] - previous_ends, lengths[main_rows])
        pairs = paired(runs.details["task"][main_rows].classified(_name), parts[main_rows].classified(_member))
        for (name, member), _, count, total_ns in _summed(pairs, previous_ends == 0, np.maximum(added, 0)):
            self._add("collectives", (name, *member), count, total_ns)
        (plain,) = (~self._add_rdma(parts, begins, begins + lengths) & parts.mapped(_has_action)).nonzero()
        for part, count, total_ns in _summed(parts[plain], lengths[plain]):
            if part.action == "copy":
                self._add("links", (part.link, part.group, part.peer), count, total_ns, count * part.bytes)
            else:
                self._add("waits", (part.group, part.peer), count, total_ns)

    def take(self) -> Fields:
        """The tables, as columns, with as many rows as fit. The totals start again."""
        sums, self.sums, share = self.sums, {}, 1.0
        ranked = {name: sorted(rows.items(), key=_largest_first) for name, rows in sorted(sums.items())}
        operators = "\n".join(sorted(str(name) for name, *_ in sums.get("operators", ())))
        kernel_set = {"kernel_set": zlib.crc32(operators.encode(errors="replace"))} if operators else {}
        while True:
            tables = {name: _columns(name, rows, share) for name, rows in ranked.items()}
            if len(orjson.dumps(tables)) <= MAX_BYTES or share < 0.001:
                return kernel_set | tables
            share *= 0.85

    def _add_kernels(self, kernels: Table) -> None:
        tasks, lengths = kernels.details["task"], kernels.numbers("duration_ns")
        names = with_names(tasks.classified(_name), kernels.details, _short)
        for (name, bound), count, total_ns in _summed(paired(names, kernels.templates.classified(_bound)), lengths):
            self._add("operators", (name,), count, total_ns, *[total_ns * (bound == each) for each in BOUNDS])
        shapes = paired(tasks.classified(_own_shape), kernels.details["inputs"].classified(_shared_shape))
        for (name, (own, shared)), count, total_ns in _summed(paired(names, shapes), lengths):
            if shape := shared if own is None else own:
                self._add("shapes", (name, shape), count, total_ns)

    def _add_rdma(self, parts: Choice[_Part], begins: Ints, ends: Ints) -> Any:
        """A send only rings a bell, so a transfer lasts until its plane's next wait ends. Returns the rows used."""
        used = parts.mapped(_sends)
        if not (planes := {(part.group, part.plane) for part in parts[used].compact().values} | self.sending.keys()):
            return used
        rows = np.flatnonzero(parts.mapped(lambda p: p.action in ("send", "wait") and (p.group, p.plane) in planes))
        for row, at, begin, end in zip(
            *(a.tolist() for a in (rows, parts.index[rows], begins[rows], ends[rows])), strict=True
        ):
            part = parts.values[at]
            plane, sent = (part.group, part.plane), self.sending.pop((part.group, part.plane), None)
            if part.action == "send" and len(self.sending) < MAX_KEYS:
                key, since, size = sent or ((part.link, part.group, part.peer), begin, 0)
                self.sending[plane] = (key, since, size + part.bytes)
            elif sent:
                self._add("links", sent[0], 1, max(end - sent[1], 0), sent[2])
                used[row] = True
        return used

    def _add(self, table: str, key: Key, *figures: int) -> None:
        rows = self.sums.setdefault(table, {})
        if len(rows) >= MAX_KEYS and key not in rows:
            key = _other_key(table, key)
        rows[key] = _plus(rows.get(key), figures)


def _plus(sums: list[int] | None, figures: Any) -> list[int]:
    """Damaged records must not take a sum past what an event can hold."""
    added = list(map(add, sums, figures) if sums else figures)
    return added if max(added) <= _MAX_SUM else [min(each, _MAX_SUM) for each in added]


def _largest_first(row: tuple[Key, list[int]]) -> tuple[int, str]:
    return -row[1][1], repr(row[0])


def _other_key(table: str, key: Key) -> Key:
    return _OTHER_KEYS.get(table) or _LAYOUTS[table].other(key)


def _columns(table: str, ranked: list[tuple[Key, list[int]]], share: float) -> Fields:
    layout, shown, others = _LAYOUTS[table], {}, dict[Key, list[int]]()
    for number, (key, figures) in enumerate(ranked):
        other = _other_key(table, key)
        if number < layout.rows * share and key != other:
            shown[key] = figures
        else:
            others[other] = _plus(others.get(other), figures)
    columns = zip(*((*key, *figures) for key, figures in (shown | others).items()), strict=True)
    named = zip((*layout.keys, *layout.figures), columns, strict=True)
    return {name: list(column) for name, column in named if any(column) or not name.endswith("_bound_ns")}


def _summed(column: Choice[Any], *weights: Any) -> Iterator[tuple[Any, ...]]:
    """Each value in use with its count and its sums, in the order in which the values first occur."""
    counts, firsts = np.bincount(column.index), np.full(len(column.values), len(column.index))
    np.minimum.at(firsts, column.index, np.arange(len(column.index)))
    sums = np.zeros((len(weights), len(column.values)), np.int64)
    for row, weight in zip(sums, weights, strict=True):
        np.add.at(row, column.index, weight.astype(np.int64, copy=False))
    used = np.argsort(firsts)[: np.count_nonzero(counts)]
    values = (column.values[at] for at in used.tolist())
    return zip(values, counts[used].tolist(), *sums[:, used].tolist(), strict=True)


def _short(text: str) -> str:
    """Two long names that begin alike stay apart."""
    return text if len(text) <= MAX_NAME else f"{text[: MAX_NAME - 9]}…{zlib.crc32(text.encode()):08x}"


def _member(part: _Part) -> Key:
    return part.group, part.rank, part.rank_size


def _has_action(part: _Part) -> bool:
    return bool(part.action)


def _sends(part: _Part) -> bool:
    return part.action == "send"


def _bound(run: EventTemplate) -> str | None:
    return run.fields.get("bound")


@memoized
def _name(task: EventTemplate) -> str:
    return _short(operator_type(task))


def _shape(tensors: Sequence[Fields] | None) -> str:
    return _short(";".join(",".join(map(str, tensor["shape"])) for tensor in tensors or ()))


@memoized
def _own_shape(task: EventTemplate) -> str | None:
    """None where the task's inputs are in a column, and not in its template."""
    inputs = task.fields["compute"].get("inputs", [])
    return _shape(inputs) if isinstance(inputs, list | tuple) else None


@memoized
def _shared_shape(inputs: SharedValue) -> str:
    return _shape(inputs.value)


@memoized
def _part(shared: SharedValue) -> _Part:
    if not (hccl := shared.value) or "name" not in hccl:
        return _Part()
    is_copy = hccl.get("transport") == "SDMA" and hccl["name"] in ("Memcpy", "Reduce_Inline")
    is_send = hccl.get("rdma_type") == "RDMA_SEND_PAYLOAD"
    action = "send" if is_send else "copy" if is_copy else "wait" if hccl["name"] == "Notify_Wait" else ""
    rank, link = hccl.get("local_rank"), hccl.get("link")
    peer, size = hccl.get("remote_rank", rank if is_copy else None), hccl.get("bytes", 0) * (is_copy or is_send)
    is_damaged = link and link.isdigit() and int(link) > _MAX_LINK_NUMBER
    group, link = _short(hccl["group"]), UNKNOWN if is_damaged else _LINK_NAMES.get(link, link)
    return _Part(group, rank, hccl.get("rank_size"), peer, link, hccl.get("plane_id"), size, action)
