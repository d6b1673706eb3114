"""What a device is doing during a run."""

from enum import IntEnum

import numpy as np

from cannstream.events.table import Fields, Ints, Table

_WORKING_TYPES = ("KERNEL", "MEMCPY", "REDUCE", "FFTS", "RDMA")


class Role(IntEnum):
    # Waits, bookkeeping, and tasks that only span others.
    NOTHING = 0
    KERNEL = 1
    # Copies, and runs whose task is not known.
    OTHER_WORK = 2
    TRANSFER = 3
    PEER_WAIT = 4


def roles(runs: Table) -> Ints:
    templates = runs.templates.compact()
    for template in templates.values:
        if "role" not in template.derived:
            template.derived["role"] = int(_role(template.fields))
    each: Ints = np.array([template.derived["role"] for template in templates.values], np.int64)[templates.index]
    each[runs.measures["covers_contexts"] != 0] = Role.NOTHING
    return each


def _role(run: Fields) -> Role:
    kind, task_type = run.get("kind"), run.get("task_type", "")
    if kind == "compute":
        return Role.KERNEL
    if kind == "hccl":
        return Role.PEER_WAIT if "WAIT" in f"{task_type} {run.get('op_name', '')}".upper() else Role.TRANSFER
    return Role.OTHER_WORK if kind is None or any(word in task_type for word in _WORKING_TYPES) else Role.NOTHING
