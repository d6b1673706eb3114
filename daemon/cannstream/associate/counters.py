"""Finds each run's counter records, judges them, and puts their figures on a table of runs.

A record is a run's if it names the same stream, task and context, and is stamped within the run. So the many runs of a
graph's task need no counting, and a lost record costs no other run its own.
"""

import base64
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import orjson

from cannstream.capture.counter_columns import core_time_us, share
from cannstream.capture.counters import CUBE_BLOCK, MIX_ON_CUBE, MIX_ON_VECTOR, ON_VECTOR, VECTOR_BLOCK
from cannstream.capture.device_log import streams_and_tasks
from cannstream.capture.metric_sets import CORE, CUSTOM, EVENTS_AT_ONCE, CounterSetup
from cannstream.capture.records import LAST_STAMP, Flags, Ints, Records
from cannstream.events.choice import Choice
from cannstream.events.table import Column, EventTemplate, Fields, SharedValue, Slot, Table, memoized, present
from cannstream.events.types import BOUNDS

# The units that move data are all `memory`.
_BOUND_BY = {"cube_cycles": "cube", "vector_cycles": "vector", "scalar_cycles": "scalar"}
# Cores may run above their rated clock, and counters do not all stop in the same cycle.
MAX_EXCESS = 2
_MAX_EVENTS_IN_A_CYCLE = 256
_SPARE_NS = 1000


class Counts(NamedTuple):
    """Holds what was counted for each of some runs. A row of counts is the cycles, and then each event."""

    # The `level` of the kernel's record, or 0 if there is none.
    levels: Ints
    stamps: Ints
    overflowed: Flags
    main: Ints
    # A MIX kernel's blocks on its second kind of core, added up.
    second: Ints


class _Search:
    """Finds, among some records, those with a run's key and within its time."""

    def __init__(self, records: Records, runs: Records, *, expanded: bool) -> None:
        keys, own = np.unique(_keys(records, expanded=expanded), return_inverse=True)
        wanted, stamps = _keys(runs, expanded=expanded), np.sort(records.first)
        at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        # Ranks, since a key and a stamp do not fit one number.
        ranks = own * (len(stamps) + 1) + np.searchsorted(stamps, records.first)
        self.order = np.argsort(ranks, kind="stable")
        ranks, base = ranks[self.order], at * (len(stamps) + 1)
        # Each run's records are `order[start:stop]`, earliest first.
        self.start = np.searchsorted(ranks, base + np.searchsorted(stamps, runs.first))
        stop = np.searchsorted(ranks, base + np.searchsorted(stamps, runs.last, "right"))
        self.stop = np.where(keys[at] == wanted, stop, self.start)
        self.found: Flags = self.stop > self.start


def _keys(records: Records, *, expanded: bool) -> Ints:
    streams, tasks = streams_and_tasks(records, expanded=expanded)
    keys: Ints = (streams << 16 | tasks) << 17 | records["request"] & 0x1FFFF
    return keys


def have_records(runs: Records, records: Records, *, expanded: bool) -> Flags:
    return _Search(records, runs, expanded=expanded).found


def counts_of(runs: Records, parts: Iterable[Records], *, expanded: bool) -> Counts:
    """The result does not depend on how the records are cut into parts."""
    levels, stamps, overflowed = (
        np.zeros(len(runs), np.int64),
        np.full(len(runs), LAST_STAMP),
        np.zeros(len(runs), bool),
    )
    main, on_vector, on_cube = np.zeros((3, len(runs), 1 + EVENTS_AT_ONCE), np.int64)
    for part in parts:
        if len(kernels := part.where(part["level"] < VECTOR_BLOCK)):
            search = _Search(kernels, runs, expanded=expanded)
            rows = np.flatnonzero(search.found)
            own = kernels.take(search.order[search.start[rows]])
            earlier = own.first < stamps[rows]
            rows, own = rows[earlier], own.where(earlier)
            levels[rows], stamps[rows], overflowed[rows] = own["level"], own.first, own["overflowed"]
            main[rows] = own["counts"]
        for level, sums in ((VECTOR_BLOCK, on_vector), (CUBE_BLOCK, on_cube)):
            if len(blocks := part.where(part["level"] == level)):
                search = _Search(blocks, runs, expanded=expanded)
                running = np.zeros((len(blocks) + 1, sums.shape[1]), np.int64)
                np.cumsum(blocks["counts"][search.order], axis=0, out=running[1:])
                sums += running[search.stop] - running[search.start]
    second = on_vector * (levels == MIX_ON_CUBE)[:, None] + on_cube * (levels == MIX_ON_VECTOR)[:, None]
    return Counts(levels, stamps, overflowed, main, second)


class _Variant(NamedTuple):
    """What decides which fields a run's counters have. The last two have a bit for each kind of core."""

    rejected: int
    # 0 for none, or 1 more than an index into BOUNDS.
    bound: int
    main_core: int
    used: int
    timed: int


_VARIANT_SIZES = _Variant(2, len(BOUNDS) + 1, 2, 4, 4)
_VARIANTS = int(np.prod(_VARIANT_SIZES))


class CounterFields:
    """Gives one device's runs their `counters` and `bound`.

    A table gains the columns that `op_summary_columns` takes, the measures `has_counters` and `main_core`, and the
    detail `counter_setup`. The columns keep impossible figures too, though no template has a slot for those.
    """

    def __init__(self, setup: CounterSetup) -> None:
        self._setup = setup
        self._templates = memoized(_no_templates)

    def add(self, table: Table, counts: Counts, mhz: Ints) -> Table:
        setup, tasks = self._setup, table.details["task"]
        has_counters, is_split = counts.levels > 0, CORE not in setup.kinds
        if not is_split or setup.metric_set == CUSTOM:
            # Here msprof drops a record that has overflowed, so not even its table needs it.
            has_counters &= ~counts.overflowed
        main_core = np.isin(counts.levels, (ON_VECTOR, MIX_ON_VECTOR)) * np.int64(is_split)
        blocks = tasks.mapped(_blocks, np.int64)
        columns, impossible = {"mhz": mhz}, counts.overflowed.copy()
        used, timed = np.zeros((2, len(table)), np.int64)
        busiest = np.zeros((1 + len(BOUNDS), len(table)))
        for number, core in enumerate(setup.kinds):
            is_main = main_core == number
            own_counts = np.where(is_main[:, None], counts.main, counts.second) * has_counters[:, None]
            is_used = has_counters & (is_main | own_counts.any(axis=1))
            own_blocks = np.where(is_main, blocks[:, 0], blocks[:, 1]) * is_used
            figures, is_possible = self._figures(core, own_counts, own_blocks, mhz, table.numbers("duration_ns"))
            columns |= {f"{core}.{name}": column for name, column in figures.items()}
            impossible |= ~is_possible
            used |= is_used << number
            timed |= (figures["duration_ns"] > 0) << number
            for name in (figure.name for figure in setup.figures[core] if figure.form == "pipe"):
                shares = busiest[1 + BOUNDS.index(_BOUND_BY.get(name, "memory"))]
                np.maximum(shares, share(figures[name], figures["cycles"]), out=shares)
        rejected = impossible & has_counters
        variant = (rejected, busiest.argmax(axis=0) * ~rejected, main_core, used, timed)
        variants = np.ravel_multi_index(variant, _VARIANT_SIZES) * has_counters
        pairs, index = np.unique(table.templates.index * _VARIANTS + variants, return_inverse=True)
        templates = [self._template(table.templates.values[n // _VARIANTS], n % _VARIANTS) for n in pairs.tolist()]
        texts = [self._packed(variants[row], columns, row) for row in np.flatnonzero(rejected).tolist()]
        packed: Column = Choice([*map(SharedValue, ["", *texts])], np.where(rejected, np.cumsum(rejected), 0))
        return replace(
            table,
            templates=Choice(templates, index),
            columns={**table.columns, **columns, "rejected": packed},
            measures=table.measures | {"has_counters": has_counters.astype(np.int64), "main_core": main_core},
            details=table.details | {"counter_setup": Choice([setup], np.zeros(len(table), np.int64))},
        )

    def _figures(
        self, core: str, counts: Ints, blocks: Ints, mhz: Ints, duration_ns: Ints
    ) -> tuple[dict[str, Ints], Flags]:
        """With whether the cores can have counted that much in that time."""
        (cores, events), cycles = self._setup.kinds[core], counts[:, 0]
        most_cycles = (duration_ns + _SPARE_NS) / 1000 * np.maximum(mhz, self._setup.rated_mhz) * cores
        is_possible = (cycles >= 0) & (cycles <= MAX_EXCESS * most_cycles)
        time_ns = np.clip(1000 * core_time_us(cycles, blocks, cores, mhz), 0, 2.0**62).round().astype(np.int64)
        figures = {"blocks": blocks, "cycles": cycles, "duration_ns": time_ns}
        for figure in self._setup.figures[core]:
            total = figures[figure.name] = np.zeros(len(counts), np.int64)
            for event in figure.weights.keys() & events:
                count = counts[:, 1 + events.index(event)]
                total += count * figure.weights[event]
                is_possible &= (count >= 0) & (count / _MAX_EVENTS_IN_A_CYCLE <= cycles)
            is_possible &= total >= 0
            if figure.form in ("pipe", "ratio"):
                is_possible &= total / MAX_EXCESS <= cycles
        return figures, is_possible

    def _template(self, run: EventTemplate, number: int) -> EventTemplate:
        """Never `run` itself, since a template is encoded for one list of columns."""
        known = self._templates(run)
        if number not in known:
            variant, fields = _variant(number), {}
            if variant.rejected:
                fields = {"counters": {"metric_set": self._setup.metric_set, "rejected": Slot("rejected")}}
            elif variant.used:
                fields = present(bound=(None, *BOUNDS)[variant.bound], counters=self._counters(variant))
            known[number] = EventTemplate(run.fields | fields)
        return known[number]

    def _counters(self, variant: _Variant) -> Fields:
        setup = self._setup
        fields: Fields = {"metric_set": setup.metric_set, "rated_mhz": setup.rated_mhz, "mhz": Slot("mhz")}
        if variant.used.bit_count() > 1:
            fields["main_core"] = list(setup.kinds)[variant.main_core]
        for number, (core, (cores, events)) in enumerate(setup.kinds.items()):
            if variant.used >> number & 1:
                names = ["blocks", "cycles", *["duration_ns"] * (variant.timed >> number & 1)]
                names += [figure.name for figure in setup.figures[core] if figure.weights.keys() & events]
                fields[core] = {"cores": cores} | {name: Slot(f"{core}.{name}") for name in names}
        return fields

    def _packed(self, number: int, columns: dict[str, Ints], row: int) -> str:
        """The counters that a run would have had, as text that no consumer will take for figures."""

        def cell(slot: Any) -> int:
            return int(columns[slot.column][row])

        text = orjson.dumps(self._counters(_variant(number)), cell, orjson.OPT_PASSTHROUGH_DATACLASS)
        return base64.b64encode(text).decode()


def _variant(number: int) -> _Variant:
    return _Variant(*map(int, np.unravel_index(number, _VARIANT_SIZES)))


def _no_templates(_: EventTemplate) -> dict[int, EventTemplate]:
    return {}


def _blocks(task: EventTemplate) -> tuple[int, int]:
    compute = task.fields.get("compute", {})
    return compute.get("block_num", 0), compute.get("mix_block_num", 0)
