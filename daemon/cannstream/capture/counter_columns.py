"""The counter columns of msprof's `op_summary.csv`, from the figures of runs.

`associate/counter_rows.py` calls this for a table of runs and for `run` events.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cannstream.capture.metric_sets import CORE, CUBE_CORE, CUSTOM, VECTOR_CORE, CounterSetup
from cannstream.capture.records import Ints

Floats = NDArray[np.float64]
# By msprof's names, which end in the unit.
Columns = dict[str, NDArray[Any]]

_PREFIXES = {CUBE_CORE: "aic_", VECTOR_CORE: "aiv_", CORE: ""}


def op_summary_columns(setup: CounterSetup, figures: Mapping[str, Ints], duration_ns: Ints) -> Columns:
    """The columns in msprof's order. Those of total cycles are integers, and the rest have three decimals.

    `figures` has `mhz`, `main_core` (an index into the setup's kinds), and for each kind of core `KIND.blocks`,
    `KIND.cycles` and `KIND.NAME` for each figure. They are 0 where a run did not use that kind.
    """
    columns: Columns = {}
    for number, core in enumerate(setup.kinds):
        # Without a count of its blocks, msprof leaves out a MIX kernel's second kind of core.
        is_shown = (figures["main_core"] == number) | (figures[f"{core}.blocks"] > 0)
        names = ("blocks", "cycles", *(figure.name for figure in setup.figures[core]))
        own = {name: figures[f"{core}.{name}"] * is_shown for name in names}
        columns |= _core_columns(setup, core, own, figures["mhz"])
    for suffix in ("_ratio", "_exe_ratio"):
        if "vec" + suffix in columns:
            arithmetic = np.maximum(columns["vec" + suffix], columns["mac" + suffix])
            columns["memory_bound"] = _rounded(share(columns["mte2" + suffix], arithmetic))
    core = next(iter(setup.kinds))
    if (cube := columns.get(f"{_PREFIXES[core]}mac_ratio")) is not None:
        possible = duration_ns / 1000 * setup.rated_mhz * setup.kinds[core].cores
        used = share(columns[f"{_PREFIXES[core]}total_cycles"], possible)
        columns["cube_utilization(%)"] = _rounded(100 * used * ((cube > 0) | (core != CORE)))
    return columns


def core_time_us(cycles: Ints, blocks: Ints, cores: int, mhz: Ints) -> Floats:
    """A block's mean time, times the rounds that the cores need for all blocks. 0 if the blocks are not known."""
    return share(cycles, blocks * mhz) * (-(-blocks // cores) if cores else 0)


def share(part: NDArray[Any], whole: NDArray[Any]) -> Floats:
    """0 where the whole is."""
    shares: Floats = np.divide(part, whole, out=np.zeros(len(part)), where=whole != 0)
    return shares


def _core_columns(setup: CounterSetup, core: str, own: Mapping[str, Ints], mhz: Ints) -> Columns:
    cycles, prefix = own["cycles"], _PREFIXES[core]
    time_us = core_time_us(cycles, own["blocks"], setup.kinds[core].cores, mhz)
    if core == CORE or setup.metric_set == CUSTOM:
        time_us = time_us.round(2)
    columns: Columns = {}
    for name, column, form, *_ in setup.figures[core]:
        each_cycle = share(own[name], cycles)
        match form:
            case "pipe":
                columns |= {f"{column}_time(us)": time_us * each_cycle, f"{column}_ratio": each_cycle}
            case "ratio":
                columns[column] = each_cycle
            case "bandwidth":
                columns[f"{column}(GB/s)"] = each_cycle * setup.rated_mhz * 1e6 / 2**30
            case "kilobytes":
                columns[f"{column}(KB)"] = own[name] / 1024
            case "count":
                columns[column] = own[name].astype(float)
            case "miss_rate":
                columns[column] = share(own[name], own["icache_requests"])
    first = {"aiv_time(us)" if core == VECTOR_CORE else "aicore_time(us)": _rounded(time_us)}
    return first | {f"{prefix}total_cycles": cycles} | {prefix + name: _rounded(each) for name, each in columns.items()}


def _rounded(values: Floats) -> Floats:
    """Halves go up, as in SQLite, where msprof rounds."""
    return np.where(np.abs(values) < 1e12, np.floor(values * 1000 + 0.5) / 1000, values)
