"""Places a window's track records and details on its spans."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cannstream.associate.paths import NONE, Paths, padded
from cannstream.associate.window import Traits, Window
from cannstream.capture.records import HCCL, NODE, Ints, Records

FLIP_TASK, MAINTENANCE = 98, 6
_DPU = 1


def only_tasks(tracks: Records) -> Records:
    task_type = tracks["task_type"]
    return tracks.where((task_type != FLIP_TASK) & (task_type != MAINTENANCE) & (tracks["device"] >> 12 != _DPU))


class Attached:
    """Details of one kind, in order of stamp, and the span that holds each."""

    def __init__(self, records: Records, holders: Ints, span_count: int) -> None:
        self.records, self.holders, self._slots = records, holders, span_count + 1

    @cached_property
    def latest(self) -> Ints:
        """For each span, the row of its last detail, or NONE."""
        rows = np.full(self._slots, NONE)
        np.maximum.at(rows, self.holders, np.arange(len(self.holders)))
        rows[NONE] = NONE
        return rows

    @cached_property
    def earliest(self) -> Ints:
        rows = self.latest.copy()
        np.minimum.at(rows, self.holders, np.arange(len(self.holders)))
        return rows

    def of_latest(self, column: NDArray[Any]) -> NDArray[Any]:
        """For each span, its last detail's entry in a column, or 0."""
        picked: NDArray[Any] = padded(column)[self.latest]
        return picked

    def summed(self, column: NDArray[Any]) -> NDArray[Any]:
        sums = np.zeros(self._slots, column.dtype)
        np.add.at(sums, self.holders, column)
        sums[NONE] = 0
        return sums

    def rows_of(self, span: int) -> Ints:
        order, holders = self._by_holder
        return order[np.searchsorted(holders, span) : np.searchsorted(holders, span, "right")]

    @cached_property
    def _by_holder(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.holders, kind="stable")
        return order, self.holders[order]


@dataclass(frozen=True, slots=True)
class Placed:
    """Track records that are tasks, each with its path."""

    records: Records
    keys: Ints
    model: Ints
    node: Ints
    hccl: Ints
    parent: Ints

    def __len__(self) -> int:
        return len(self.records)

    def take(self, rows: Ints) -> "Placed":
        paths = (self.keys, self.model, self.node, self.hccl, self.parent)
        return Placed(self.records.take(rows), *(column[rows] for column in paths))


class Placement:
    """Everything is worked out when it is first asked for, so that a question about collectives reads no tensors."""

    def __init__(self, window: Window, traits: Traits) -> None:
        self.window, self.traits = window, traits

    @property
    def paths(self) -> Paths:
        return self.window.paths

    @cached_property
    def all_tasks(self) -> Placed:
        """Those just outside the window too."""
        records, paths = only_tasks(self.window.records("task_track")), self.paths
        keys = paths.keys(records)
        acl, model, node, hccl = (level.innermost(keys) for level in (paths.acl, paths.model, paths.node, paths.hccl))
        return Placed(records, keys, model, node, hccl, np.maximum.reduce([acl, model, node, hccl]))

    @cached_property
    def own_rows(self) -> Ints:
        return np.flatnonzero(self.window.owns(self.all_tasks.records["stamp"]))

    @cached_property
    def tasks(self) -> Placed:
        return self.all_tasks if len(self.own_rows) == len(self.all_tasks) else self.all_tasks.take(self.own_rows)

    @cached_property
    def basics(self) -> Attached:
        return self._attach(self.window.records("node_basic_info"), self.paths.node.innermost)

    @cached_property
    def attributes(self) -> Attached:
        return self._attach(self.window.records("node_attr_info"), self.paths.node.outermost)

    @cached_property
    def tensors(self) -> Attached:
        return self._attach(self.window.records("tensor_info"), self.paths.node.outermost)

    @cached_property
    def node_contexts(self) -> Attached:
        return self._attach(self._contexts(NODE), self.paths.node.outermost)

    @cached_property
    def collectives(self) -> Attached:
        return self._attach(self.window.records("hccl_op_info"), self.paths.node.outermost)

    @cached_property
    def transfers(self) -> Attached:
        return self._attach(self.window.records("hccl_info"), self.paths.hccl.innermost)

    @cached_property
    def transfers_by_node(self) -> Attached:
        return self._attach(self.window.records("hccl_info"), self.paths.node.innermost)

    @cached_property
    def hccl_contexts(self) -> Attached:
        return self._attach(self._contexts(HCCL), self.paths.hccl.innermost)

    @cached_property
    def fusions(self) -> Attached:
        return self._attach(self.window.records("fusion_op_info"), self.paths.model.innermost)

    def orphans(self) -> dict[str, int]:
        """The window's details that no span holds, by tag."""
        details = {
            "node_basic_info": [self.basics],
            "node_attr_info": [self.attributes],
            "tensor_info": [self.tensors],
            "context_id_info": [self.node_contexts, self.hccl_contexts],
            "hccl_op_info": [self.collectives],
            "hccl_info": [self.transfers],
            "fusion_op_info": [self.fusions],
        }
        return {tag: sum(map(self._orphans_among, parts)) for tag, parts in details.items()}

    def _orphans_among(self, details: Attached) -> int:
        stamps = details.records["stamp"][details.holders == NONE]
        return int(self.window.owns(stamps).sum()) if len(stamps) else 0

    def _contexts(self, level: int) -> Records:
        records = Records.none("context_id_info") if self.traits.v6 else self.window.records("context_id_info")
        return records.where(records["level"] == level)

    def _attach(self, records: Records, find: Any) -> Attached:
        holders = find(self.paths.keys(records)) if len(records) else records.places
        return Attached(records, holders, len(self.paths.spans))
