"""Tables to count, and scrapes to look into."""

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from cannstream.events.choice import Choice
from cannstream.events.roles import Role
from cannstream.events.table import KEY, EventTemplate, SharedValue, Slot, Table


def samples(scrape):
    return [sample for family in text_string_to_metric_families(scrape.decode()) for sample in family.samples]


def series(scrape, name, *labels):
    """The metric's values, summed by the given labels."""
    found = {}
    for sample in samples(scrape):
        if sample.name == f"cannstream_{name}":
            key = tuple(sample.labels[label] for label in labels)
            key = key[0] if len(key) == 1 else key
            found[key] = found.get(key, 0) + sample.value
    return found


def value(scrape, name):
    return series(scrape, name)[()]


def _table(event_type, forms, columns, measures=None):
    distinct = {repr(fields): fields for fields in forms}
    places = {text: at for at, text in enumerate(distinct)}
    index = np.array([places[repr(fields)] for fields in forms], np.int64)
    choice = Choice([EventTemplate(fields) for fields in distinct.values()], index)
    return Table(event_type, np.zeros(len(forms), KEY), choice, columns, measures or {})


def kernel(op_type="Add", *, launches=1, launch_ns=1000, device_id=0):
    form = {"kind": "compute", "device_id": device_id, "task_type": "KERNEL_AIVEC"}
    return form | {"compute": {"op_type": op_type} if op_type else {}}, None, launches, launch_ns


def transfer(**hccl):
    return {"kind": "hccl", "device_id": 0, "task_type": "FFTS_PLUS", "hccl": Slot("hccl")}, hccl, 0, 0


def host_task(task_type="EVENT_RECORD", *, stray_cell=None):
    return {"kind": "host", "device_id": 0, "task_type": task_type}, stray_cell, 0, 0


def tasks(*rows):
    forms, hccl, launches, launch_ns = zip(*rows, strict=True)
    pieces = Choice([SharedValue(cell) for cell in hccl], np.arange(len(rows)))
    return _table("task", forms, {"hccl": pieces}, {"launches": np.array(launches), "launch_ns": np.array(launch_ns)})


def collectives(*forms):
    return _table("hccl_op", forms, {})


def spans(*rows):
    """Each row is a level, a name and a length in nanoseconds."""
    begins = np.full(len(rows), 1_790_000_000_000_000_001)
    columns = {"time_ns": begins, "end_ns": begins + [length for _, _, length in rows]}
    return _table("api", [{"level": level, "name": name} for level, name, _ in rows], columns)


def kernel_runs(op_type, *durations_ns):
    table = _table("run", [{"device_id": 0, "kind": "compute", "op_type": op_type} for _ in durations_ns], {})
    table.columns["duration_ns"] = np.array(durations_ns)
    table.measures["role"] = np.full(len(table), int(Role.KERNEL))
    table.details["task"] = table.templates
    return table
