"""msprof's counter columns for runs, whether those are a table or events. Both give the same.

    rows, columns = counter_columns_of_table(table)     # or counter_columns_of_events(runs)

`rows` are the indexes of the runs that have counters, and each column has one cell for each of those. msprof writes N/A
for the other runs. `columns` has msprof's names in its order, to follow `Context ID`, and is empty if `rows` is. Total
cycles are integers, and the rest are floats, already rounded. Impossible counters are included, as msprof has them.
"""

import base64
from collections.abc import Sequence

import msgspec
import numpy as np

from cannstream.capture.counter_columns import Columns, op_summary_columns
from cannstream.capture.metric_sets import CORE, CUBE_CORE, VECTOR_CORE, CoreKind, CounterSetup
from cannstream.capture.records import Ints
from cannstream.events.choice import Choice
from cannstream.events.table import Table
from cannstream.events.types import RunCounters, RunEvent


def counter_columns_of_table(runs: Table) -> tuple[Ints, Columns]:
    """For a `run` table of one device, or any rows of it."""
    rows = np.flatnonzero(runs.measures.get("has_counters", ()))
    if not len(rows):
        return rows, {}
    figures = {name: runs.numbers(name)[rows] for name, each in runs.columns.items() if not isinstance(each, Choice)}
    figures["main_core"] = runs.measures["main_core"][rows]
    return rows, op_summary_columns(runs.details["counter_setup"].values[0], figures, figures["duration_ns"])


def counter_columns_of_events(runs: Sequence[RunEvent]) -> tuple[Ints, Columns]:
    """For `run` events of one device of one capture."""
    found = {row: own for row, run in enumerate(runs) if (own := _unpacked(run.counters))}
    rows, counters = np.array(list(found), np.int64), list(found.values())
    if not counters:
        return rows, {}
    names = (CORE,) if counters[0].core else (CUBE_CORE, VECTOR_CORE)
    by_core: dict[str, list[dict[str, int]]] = {
        core: [getattr(each, core) or {} for each in counters] for core in names
    }
    either = next((own for core in names for own in by_core[core] if own), {})
    events = tuple(int(name.removeprefix("event_"), 16) for name in either if name.startswith("event_0x"))
    kinds = {core: CoreKind(max(own.get("cores", 0) for own in by_core[core]), events) for core in names}
    setup = CounterSetup(counters[0].metric_set, counters[0].rated_mhz or 0, kinds)
    on_vector = [each.main_core == VECTOR_CORE or not (each.cube_core or each.core) for each in counters]
    figures = {"mhz": np.array([each.mhz or 0 for each in counters]), "main_core": np.array(on_vector, np.int64)}
    for core in names:
        for name in ("blocks", "cycles", *(figure.name for figure in setup.figures[core])):
            figures[f"{core}.{name}"] = np.array([own.get(name, 0) for own in by_core[core]])
    return rows, op_summary_columns(setup, figures, np.array([runs[row].duration_ns for row in found]))


def _unpacked(counters: RunCounters | None) -> RunCounters | None:
    if counters is None or counters.rejected is None:
        return counters
    try:
        return msgspec.json.decode(base64.b64decode(counters.rejected), type=RunCounters)
    except ValueError:
        return None
