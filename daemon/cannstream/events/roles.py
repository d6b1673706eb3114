"""What a device is doing during a run, and what the name of a collective says about it."""

import re
from enum import IntEnum
from functools import lru_cache

from cannstream.events.table import EventTemplate, Ints, Table, memoized

_WORKING_TYPES = ("KERNEL", "MEMCPY", "REDUCE", "FFTS", "RDMA")


class Role(IntEnum):
    """What a run counts as, when a device's time is added up."""

    # Waits, bookkeeping, and tasks that only span others.
    NOTHING = 0
    KERNEL = 1
    # Copies, and runs whose task is not known.
    OTHER_WORK = 2
    TRANSFER = 3
    PEER_WAIT = 4


def roles(runs: Table) -> Ints:
    each: Ints = runs.templates.mapped(_role, int)
    each[runs.measures["covers_contexts"] != 0] = Role.NOTHING
    return each


@memoized
def _role(template: EventTemplate) -> Role:
    run = template.fields
    kind, task_type = run.get("kind"), run.get("task_type", "")
    if kind == "compute":
        return Role.KERNEL
    if kind == "hccl":
        return Role.PEER_WAIT if "WAIT" in f"{task_type} {run.get('op_name', '')}".upper() else Role.TRANSFER
    return Role.OTHER_WORK if kind is None or any(word in task_type for word in _WORKING_TYPES) else Role.NOTHING


@lru_cache(maxsize=1024)
def operator_of(name: str) -> str | None:
    """`allreduce` for `hcom_allReduce__503_0_1` and for `HcomAllReduce`. None for a name that has not arrived."""
    found = re.match(r"(?:hcom|hccl)?_?([a-z]{1,64})", name.rpartition("/")[2].lower())
    return found[1] if found else None


def is_paired(operator: str | None) -> bool:
    """Whether it is between two ranks, so that the rest of the group need not launch it."""
    return operator is not None and any(word in operator for word in ("send", "recv", "receive"))
