"""ACL graphs: which model a stream belongs to, and what its kernels are.

These records are tied to a device and stream, not to a time, so they are kept in memory. The catalog only grows, and an
`AclGraphs` sees as much of it as there was when it was made.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cannstream.associate.batches import by_stream, stream_keys
from cannstream.associate.rules import GraphKernel, Operator
from cannstream.capture.records import NO_ID, UNAGING, Ints, Records

GRAPH_TAGS = ("capture_stream_info", "capture_op_info")
MAX_ENTRIES = 500_000
MAX_TENSOR_BYTES = 64 << 20

_BEGUN = 0


class GraphStart(NamedTuple):
    """Says that a stream belongs to a graph from this stamp on."""

    stamp: int
    model: int
    original_stream: int


class Entry(NamedTuple):
    """One record. `task` is None where it begins a graph."""

    stamp: int
    place: int
    stream: int
    task: int | None
    model: int
    # A position in `Catalog.kernels`, or the original stream.
    subject: int


class Catalog:
    """Keeps a capture's ACL graph records, up to a limit. An entry never moves or changes."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        # Position 0 stands for no description.
        self.kernels: list[GraphKernel | None] = [None]
        self.by_task: dict[tuple[int, int | None], list[int]] = defaultdict(list)
        self._positions: dict[GraphKernel, int] = {}
        self._tensor_bytes = self._newest_description = 0

    def add(self, tag: str, records: Records) -> bool:
        """Returns whether there was room for all."""
        if tag == "capture_stream_info":
            records = records.where(records["status"] == _BEGUN)
        else:
            records = records.where((records["device"] <= 0xFFFF) & (records["stream"] <= 0xFFFF))
        columns = (records["stamp"], records.places, stream_keys(records), records["model"])
        for row, (stamp, place, stream, model) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
            if len(self.entries) >= MAX_ENTRIES or self._tensor_bytes > MAX_TENSOR_BYTES:
                return False
            if tag == "capture_stream_info":
                task, subject = None, int(records["original_stream"][row])
            else:
                task, subject = int(records["task"][row]), self._position(records, row)
                self._newest_description = max(self._newest_description, stamp)
            self.by_task[stream, task].append(len(self.entries))
            self.entries.append(Entry(stamp, place, stream, task, model, subject))
        return True

    def now(self) -> "AclGraphs":
        return AclGraphs(self, len(self.entries), self._newest_description)

    def _position(self, records: Records, row: int) -> int:
        assert records.tails is not None
        *_, core_type, blocks, name, op_type, attr_hash, _, hf32, _ = records.rows[row].item()
        operator = Operator(name, op_type, core_type, blocks, bool(hf32), bool(records.places[row] < UNAGING))
        kernel = GraphKernel(operator, attr_hash, records.tails[row])
        if kernel not in self._positions:
            self._positions[kernel] = len(self.kernels)
            self.kernels.append(kernel)
            self._tensor_bytes += len(kernel.tensors)
        return self._positions[kernel]


@dataclass(frozen=True, slots=True)
class AclGraphs:
    """Answers from the catalog's first `count` entries, so later records do not change what it says."""

    catalog: Catalog
    count: int
    newest_description: int

    def entries(self, stream: int, task: int | None) -> list[Entry]:
        return [self.catalog.entries[at] for at in self.catalog.by_task.get((stream, task), ()) if at < self.count]

    def graphs(self, stream: int) -> list[GraphStart]:
        """The graphs that a stream has belonged to, in order."""
        return sorted({GraphStart(entry.stamp, entry.model, entry.subject) for entry in self.entries(stream, None)})

    def model_ids(self, tracks: Records, batches: Ints) -> Ints:
        """A stream's n-th graph gives its model to the tasks of batch n."""
        models = np.full(len(tracks), NO_ID)
        for stream, own in by_stream(stream_keys(tracks)) if self.count else ():
            if graphs := self.graphs(stream):
                begins, graph_models, _ = np.array(graphs).T
                rows = own[batches[own] < len(graphs)]
                rows = rows[tracks["stamp"][rows] >= begins[batches[rows]]]
                models[rows] = graph_models[batches[rows]]
        return models

    def kernels(self, streams: Ints, tasks: Ints, stamps: Ints) -> Ints:
        """For each task, the position of the latest description that its own graph gave it."""
        found = np.zeros(len(tasks), np.int64)
        if not self.count:
            return found
        graphs = {stream: self.graphs(stream) for stream in np.unique(streams).tolist()}
        latest: dict[tuple[int, int], dict[int, int]] = {}
        launches = zip(streams.tolist(), tasks.tolist(), stamps.tolist(), strict=True)
        for row, (stream, task, stamp) in enumerate(launches):
            if (stream, task) not in latest:
                in_order = sorted(self.entries(stream, task), key=self._age)
                latest[stream, task] = {era_of(entry, graphs[stream]): entry.subject for entry in in_order}
            found[row] = latest[stream, task].get(era_at(stamp, graphs[stream]), 0)
        return found

    def _age(self, entry: Entry) -> tuple[int, int, GraphKernel | None]:
        return entry.stamp, entry.place, self.catalog.kernels[entry.subject]


def era_at(stamp: int, graphs: list[GraphStart]) -> int:
    """The stamp from which a stream has had the graph that it has at `stamp`. The first graph's era is 0."""
    at = bisect_right(graphs, stamp, key=lambda graph: graph.stamp) - 1
    return graphs[at].stamp if at > 0 else 0


def era_of(entry: Entry, graphs: list[GraphStart]) -> int:
    """A description belongs to the last graph before it with its model id, or else to the last graph before it."""
    last = bisect_right(graphs, entry.stamp, key=lambda graph: graph.stamp) - 1
    own = next((at for at in range(last, max(last - 16, -1), -1) if graphs[at].model == entry.model), last)
    return graphs[own].stamp if own > 0 else 0
