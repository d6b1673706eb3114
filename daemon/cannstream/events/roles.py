"""What a device is doing during a run, and what the name of a collective says about it."""

import re
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cannstream.events.choice import Choice
from cannstream.events.table import EventTemplate, Ints, SharedValue, Slot, memoized

UNKNOWN, IN_COLUMN = "unknown", ""
_WORKING_TYPES = ("KERNEL", "MEMCPY", "REDUCE", "FFTS", "RDMA")


class Role(IntEnum):
    """What a run counts as, when a device's time is added up."""

    # Waits and bookkeeping.
    NOTHING = 0
    # A task that only spans its contexts.
    PLACEHOLDER = 1
    KERNEL = 2
    # Copies, and runs whose task or kernel is not known.
    OTHER_WORK = 3
    TRANSFER = 4
    PEER_WAIT = 5


def roles(tasks: Choice[EventTemplate], hccl: Choice[SharedValue], covers_contexts: Ints) -> Ints:
    """The role of each run, given its task."""
    each: Ints = tasks.mapped(_role, int)
    each[hccl.mapped(_waits_for_peer)] = Role.PEER_WAIT
    each[covers_contexts != 0] = Role.PLACEHOLDER
    return each


def _waits_for_peer(hccl: SharedValue) -> bool:
    return bool(hccl.value) and hccl.value.get("name") == "Notify_Wait"


def is_work(roles: Ints) -> NDArray[np.bool_]:
    return np.asarray((roles >= int(Role.KERNEL)) & (roles != int(Role.PEER_WAIT)))


def is_communication(task: EventTemplate) -> bool:
    return "hccl" in task.fields


def is_on_main_stream(hccl: SharedValue) -> bool:
    return bool(hccl.value and hccl.value["master"])


def carries_collective(name: str | Slot) -> bool:
    """Whether a kernel of this name is how HCCL runs a collective, and so no computing. No name in a column is."""
    return isinstance(name, str) and name.endswith(("AicpuKernel", "AivKernel"))


@memoized
def operator_type(task: EventTemplate) -> str:
    """What a task's device time is added up under. Profiling level 0 records no types, so there it is the name.

    It is `IN_COLUMN` if that name is in one. See `with_names`.
    """
    compute, call = task.fields.get("compute", {}), task.fields.get("api", {}).get("name", "")
    if is_communication(task):
        return operator_of(call) or UNKNOWN
    name = compute.get("op_type") or compute.get("op_name") or task.fields.get("kernel_name") or UNKNOWN
    return IN_COLUMN if isinstance(name, Slot) else str(name)


def with_names(types: Choice[str], columns: Mapping[str, Any], form: Callable[[str], str] = str) -> Choice[str]:
    """Operator types, with this form of the name in the `op_name` column wherever they are `IN_COLUMN`."""
    if IN_COLUMN not in types.values:
        return types
    in_column, names = types.index == types.values.index(IN_COLUMN), columns["op_name"].compact()
    values = types.values + [form(name.value or "") for name in names.values]
    return Choice(values, np.where(in_column, names.index + len(types.values), types.index)).classified(str)


@memoized
def _role(template: EventTemplate) -> Role:
    task = template.fields
    kind, task_type = task.get("kind"), task.get("task_type", "")
    if kind == "compute":
        name = task["compute"].get("op_name") or task["compute"].get("op_type")
        # msprof leaves a kernel with no name out of its tables.
        return Role.OTHER_WORK if not name else Role.TRANSFER if carries_collective(name) else Role.KERNEL
    if kind == "hccl":
        return Role.PEER_WAIT if "WAIT" in task_type else Role.TRANSFER
    return Role.OTHER_WORK if kind is None or any(word in task_type for word in _WORKING_TYPES) else Role.NOTHING


@lru_cache(maxsize=1024)
def operator_of(name: str) -> str | None:
    """`allreduce` for `hcom_allReduce__503_0_1` and for `HcomAllReduce`. None for a name that has not arrived."""
    found = re.match(r"(?:hcom|hccl)?_?([a-z]{1,64})", name.rpartition("/")[2].lower())
    return found[1] if found else None


@lru_cache(maxsize=1024)
def is_paired(operator: str | None) -> bool:
    """Whether it is between two ranks, so that the rest of the group need not launch it."""
    return is_one_sided(operator) or any(word in (operator or "") for word in ("send", "recv", "receive"))


def is_one_sided(operator: str | None) -> bool:
    """Whether it reads or writes a peer's memory, with no call on the peer."""
    return operator is not None and operator.endswith(("get", "put", "read", "write"))
