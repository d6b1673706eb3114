"""A window's `task` events: finds the distinct operators, applies the rules to each once, and spreads the result.

A process can launch 240,000 tasks a second, so no Python object is made for a record. Each track record gets a digest
of all that decides what it becomes, and the rules run only for digests that the cache does not have.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from cannstream.associate import details, rules, stale_ids
from cannstream.associate.batches import stream_keys
from cannstream.associate.digests import Digests, FieldDigest, digest, digest_words, scrambled
from cannstream.associate.name_columns import TaskNames, no_names, task_names
from cannstream.associate.operator_cache import OperatorLookup
from cannstream.associate.paths import NONE, spread_ranges
from cannstream.associate.placement import Attached, Placed, Placement
from cannstream.associate.plans import Plan, PlanColumns, planned_tasks
from cannstream.associate.rules import Namer, SpanKey
from cannstream.associate.tensor_lists import tensors_in
from cannstream.associate.view import View, event_keys
from cannstream.capture.records import NO_ID, RUNTIME, TRACK, TRACK_WITH_LAUNCH, UNAGING, Flags, Ints, Records
from cannstream.events.arrays import all_of, any_of, extremes, filled, unique
from cannstream.events.choice import Choice
from cannstream.events.table import Column, Table

MAX_TASKS = 1 << 18
_TOO_MANY_TASKS = f"Past {MAX_TASKS:,} tasks at one stamp, each track record gave only its first."
_TOO_MANY_CONTEXTS = f"Contexts past the first {details.MAX_CONTEXTS:,} of one hccl span were passed over."
_CONTEXT_POSITIONS = np.arange(55)
_digest_kernel = FieldDigest(TRACK, "task_type", "kernel")
_digest_task_type = FieldDigest(TRACK, "task_type")


def model_columns(placement: Placement, tasks: Placed, view: View) -> tuple[Ints, Ints]:
    """Each record's model id and request id, or NO_ID."""
    if view.graphs.count:
        models = view.graphs.model_ids(tasks.records, view.batches.ids(tasks.records, view.traits)[0])
    else:
        models = filled(len(tasks), NO_ID)
    requests = filled(len(tasks), NO_ID)
    if len(placement.paths.model.members):
        (rows,) = (tasks.model != NONE).nonzero()
        spans, holders = placement.paths.spans, tasks.model[rows]
        items = spans["item"][holders]
        models[rows], requests[rows] = np.where(items < 2**63, items, NO_ID), spans["request"][holders]
    return models, requests


def span_at(placement: Placement, position: int) -> SpanKey:
    _, level, span_type, *_, item = placement.paths.spans.rows[position].item()
    return SpanKey(level, span_type, item)


def operator_at(basics: Attached, row: int) -> rules.Operator | None:
    if row == NONE:
        return None
    *_, name, core_type, op_type, blocks, hf32, _ = basics.records.rows[row].item()
    return rules.Operator(name, op_type, core_type, blocks, bool(hf32), bool(basics.records.places[row] < UNAGING))


class TaskBuilder:
    """Works out the tasks of a window that has some, and gives them as a table. It may raise `Overfull`."""

    def __init__(self, placement: Placement, view: View, operators: OperatorLookup) -> None:
        self._placement, self._view, self._operators = placement, view, operators
        self._tasks, self._tracks = placement.tasks, placement.tasks.records
        self._batches, self._task_ids = view.batches.ids(self._tracks, view.traits)
        self._models, self._requests = model_columns(placement, self._tasks, view)
        self._has_request = self._requests != NO_ID
        task_types = placement.all_tasks.records["task_type"]
        numbers = unique(task_types)
        names = [view.names.get((RUNTIME, number)) or "" for number in numbers.tolist()]
        self._all_types = Choice(names, numbers.searchsorted(task_types))
        self._types = self._all_types[placement.own_rows]
        is_copy = self._of_type(lambda name: name == "MEMCPY_ASYNC")
        infos = placement.window.records("memcpy_info")
        self._copies = details.copy_column(self._tracks, is_copy, self._batches << 32 | self._task_ids, infos)
        self._graph_kernels = np.zeros(len(self._tracks), np.int64)
        if view.graphs.count:
            rows = np.flatnonzero(self._of_type(rules.is_bare_kernel_type))
            streams = stream_keys(self._tracks)[rows]
            self._graph_kernels[rows] = view.graphs.kernels(streams, self._task_ids[rows], self._tracks["stamp"][rows])
        self._past_limit = self._rows_past_limit()
        self._names: TaskNames | None = None
        if view.names.are_many:
            self._names = task_names(placement, view.names, self._types, operators)
        plans: Choice[Plan] = operators.choose(operators.cache.plans, self._digests(), self._plan)
        self._plans, self._plan_at = PlanColumns.of(plans), plans.index
        self._api_is_node = self._plans.api_is_node[self._plan_at]
        self._counts = self._task_counts()

    def table(self) -> Table:
        placement, tracks, plans = self._placement, self._tracks, self._plans
        record, planned = spread_ranges(plans.firsts[self._plan_at], self._counts)
        numbers, template_at, contexts, context_ids, named_contexts, covers_contexts, launches, has_hccl = plans.tasks
        templates = Choice(plans.templates, template_at[planned])

        api, paths = np.where(self._api_is_node, self._tasks.node, self._tasks.parent), placement.paths
        times = self._view.clock.wall_ns(
            np.array((tracks["stamp"], paths.column("begin")[api], paths.column("end")[api]))
        )
        times[1:] *= api != NONE
        time_ns, begins, ends = times[0], times[1], times[2]
        inputs, outputs = details.tensor_columns(placement, self._operators)
        tensors_at = inputs.index[record]
        kernel_names, api_names, op_names = (
            [self._names.columns[at, record] for at in range(3)] if self._names else [no_names(len(record))] * 3
        )
        columns: dict[str, Column] = {
            "time_ns": time_ns[record],
            "thread_id": tracks["thread"].astype(np.int64)[record],
            "stream_id": tracks["stream"].astype(np.int64)[record],
            "batch_id": self._batches[record],
            "task_id": self._task_ids[record],
            "context_id": context_ids[planned],
            "kernel_name": kernel_names,
            "request_id": (self._requests * self._has_request)[record],
            "api_name": api_names,
            "begin_ns": begins[record],
            "end_ns": ends[record],
            "op_name": op_names,
            "inputs": Choice(inputs.values, tensors_at),
            "outputs": Choice(outputs.values, tensors_at),
            "hccl": self._hccl_column(has_hccl[planned], record, contexts[planned]),
            "memcpy": self._copies[record],
        }
        launches, stamps = launches[planned], tracks["stamp"][record]
        node_ns = (ends - begins) * (self._api_is_node & self._first_in_node())
        measures = {
            "launches": launches,
            "launch_ns": launches * node_ns[record],
            "stamp": stamps,
            "device": tracks["device"].astype(np.int64)[record],
            "context": named_contexts[planned],
            "covers_contexts": covers_contexts[planned],
        }
        return Table("task", event_keys(tracks.places[record], stamps, numbers[planned]), templates, columns, measures)

    def outside_nodes(self) -> tuple[Ints, Ints, Ints] | None:
        """The stream, task id and stamp of each kernel that an ACL graph's record could describe, if there is one."""
        (rows,) = (~self._api_is_node & self._of_type(rules.is_bare_kernel_type)).nonzero()
        if not len(rows):
            return None
        return stream_keys(self._tracks)[rows], self._task_ids[rows], self._tracks["stamp"][rows]

    def stale(self) -> stale_ids.StaleIds:
        is_ffts = self._of_type(lambda name: name == "FFTS_PLUS")
        return stale_ids.of_tasks(self._placement, self._counts, self._of_type(rules.may_be_kernel), is_ffts)

    @cached_property
    def _transfers(self) -> details.Transfers:
        return details.Transfers(self._placement)

    def _of_type(self, test: Callable[[str], bool]) -> Flags:
        return np.array(list(map(test, self._types.values)), bool)[self._types.index]

    def _first_in_node(self) -> Flags:
        """Whether each record is the first of its node span that may be a kernel."""
        nodes, types = self._placement.all_tasks.node, self._all_types
        (rows,) = np.array(list(map(rules.may_be_kernel, types.values)), bool)[types.index].nonzero()
        first = filled(len(self._placement.paths.spans) + 1, len(nodes))
        np.minimum.at(first, nodes[rows], rows)
        is_first: Flags = first[self._tasks.node] == self._placement.own_rows
        return is_first

    def _rows_past_limit(self) -> Flags:
        """Context ranges are weighed before any is spelled out."""
        ranges = self._placement.hccl_contexts
        if not len(ranges.records):
            return np.zeros(len(self._tracks), bool)
        ids = ranges.records["ids"]
        sizes = ranges.summed((ids[:, 1] - ids[:, 0]).astype(np.int64) + 1)[self._tasks.hccl]
        past: Flags = np.minimum(sizes, details.MAX_CONTEXTS).cumsum() > MAX_TASKS
        if past[-1]:
            self._placement.window.overflow(self._tracks["stamp"][past][:1] - 1, "tasks", _TOO_MANY_TASKS)
        return past

    def _digests(self) -> Digests:
        """Covers all that `_track` reads."""
        placement, tasks, tracks = self._placement, self._tasks, self._tracks
        spans, has_launch = placement.span_digests, tracks["length"] == TRACK_WITH_LAUNCH
        flags = has_launch | self._has_request << 1 | (self._copies.index > 0) << 2 | self._past_limit << 3
        kernels = _digest_kernel(tracks.rows)
        if names := self._names:
            kernels = np.where(names.has_slot[0], _digest_task_type(tracks.rows), kernels)
            flags |= names.has_slot[0] << 4 | names.has_slot[1] << 5 | names.has_slot[2] << 6
            parents, nodes, operators = names.parents, names.nodes, names.operators
            contexts = placement.node_contexts.digest_of_latest(_digest_context_ids, tasks.node) + names.contexts_names
        else:
            parents, nodes = spans[tasks.parent], spans[tasks.node]
            operators = placement.operator_digests[placement.basics.latest[tasks.node]]
            contexts = placement.node_contexts.digest_of_latest(_digest_context_lists, tasks.node)
        return digest(
            kernels,
            digest_words(tracks["launch"].view(np.uint32)[:, :3]) * has_launch,
            self._graph_kernels << 23 | flags << 16 | tracks["device"],
            self._models,
            parents,
            nodes,
            operators,
            placement.attributes.digest_of_latest(_digest_attributes, tasks.node),
            contexts,
            *self._communication_digests(),
        )

    def _communication_digests(self) -> list[Digests]:
        """Without the last columns, if they would be all zeros."""
        placement, spans = self._placement, self._tasks.hccl
        if not len(placement.paths.hccl.members):
            return []
        ranges = placement.hccl_contexts
        range_sets = ranges.summed(scrambled(digest_words(ranges.records["ids"][:, :2])))[spans]
        columns = [placement.span_digests[spans], range_sets]
        if any_of(lacks_ranges := (range_sets == 0) & (spans != NONE)):
            columns.append(self._transfers.context_sets(spans) * lacks_ranges)
        return columns

    def _plan(self, row: int, namer: Namer) -> Plan:
        track, complete = self._track(row)
        graph_tensors = tensors_in(track.graph_kernel.tensors) if track.graph_kernel else {}
        tasks = rules.tasks_of(track, self._view.traits, namer, graph_tensors)
        positions = {id(task.template): task.template for task in tasks}
        rows = planned_tasks(tasks, list(positions))
        in_node = rules.api_is_node(track, namer)
        weight = rows.nbytes + len(track.graph_kernel.tensors if track.graph_kernel else b"") * 10
        return Plan(list(positions.values()), rows, in_node, complete, weight)

    def _track(self, row: int) -> tuple[rules.Track, bool]:
        placement, tasks = self._placement, self._tasks
        *_, length, _, device, _, _, task_type, kernel, launch = self._tracks.rows[row].item()
        parent, node, hccl = int(tasks.parent[row]), int(tasks.node[row]), int(tasks.hccl[row])
        communication, complete = self._communication(hccl, row) if hccl != NONE else (None, True)
        track = rules.Track(
            device=device,
            task_type=task_type,
            kernel=kernel,
            launch=launch.tolist() if length == TRACK_WITH_LAUNCH else None,
            model=int(self._models[row]),
            has_request=bool(self._requests[row] != NO_ID),
            has_copy=bool(self._copies.index[row]),
            parent=None if parent == NONE else span_at(placement, parent),
            node=None if node == NONE else self._node(node),
            communication=communication,
            graph_kernel=self._view.graphs.catalog.kernels[self._graph_kernels[row]],
            slots=rules.NameSlots(*(self._names.has_slot[:, row].tolist() if self._names else ())),
        )
        return track, complete

    def _node(self, span: int) -> rules.NodeSpan:
        placement = self._placement
        attribute, context = placement.attributes.latest[span], placement.node_contexts.latest[span]
        contexts, contexts_name = None, 0
        if context != NONE:
            *_, contexts_name, count, ids = placement.node_contexts.records.rows[context].item()
            contexts = ids[:count].tolist()
        attr_hash = None if attribute == NONE else int(placement.attributes.records["attr_hash"][attribute])
        operator = operator_at(placement.basics, placement.basics.latest[span])
        return rules.NodeSpan(span_at(placement, span), operator, attr_hash, contexts, contexts_name)

    def _communication(self, span: int, row: int) -> tuple[rules.Communication, bool]:
        if self._past_limit[row]:
            return rules.Communication(span_at(self._placement, span), [], []), True
        contexts, complete = details.range_contexts(self._placement.hccl_contexts, span)
        described = [] if contexts else self._transfers.contexts(span)
        communication = rules.Communication(span_at(self._placement, span), contexts, described[: details.MAX_CONTEXTS])
        return communication, complete and len(described) <= details.MAX_CONTEXTS

    def _task_counts(self) -> Ints:
        window, plans = self._placement.window, self._plans
        if not all_of(plans.complete) and not all_of(plans.complete[self._plan_at]):
            window.limits["contexts"] = _TOO_MANY_CONTEXTS
        counts: Ints = plans.lengths[self._plan_at]
        if (running := counts.cumsum())[-1] > MAX_TASKS:
            window.overflow(self._tracks["stamp"], "tasks", _TOO_MANY_TASKS)
            counts[running > MAX_TASKS] = 1
        return counts

    def _hccl_column(self, has_hccl: Ints, record: Ints, contexts: Ints) -> Column:
        (rows,) = has_hccl.nonzero()
        index = np.zeros(len(record), np.int64)
        if len(rows):
            described = self._transfers.describe(self._tasks.hccl[record[rows]], contexts[rows], self._operators)
        else:
            described = self._operators.cache.transfers.no_rows()
        described = described.with_first(details.NOTHING)
        index[rows] = described.index
        return Choice(described.values, index)


def _digest_attributes(attributes: Records) -> Digests:
    return scrambled(attributes["attr_hash"])


def _digest_context_lists(contexts: Records) -> Digests:
    digests: Digests = _digest_context_ids(contexts) + contexts["name"]
    return digests


def _digest_context_ids(contexts: Records) -> Digests:
    counts = contexts["count"]
    width = max(extremes(counts)[1], 1) if len(counts) else 1
    ids = contexts["ids"][:, :width] * (counts[:, None] > _CONTEXT_POSITIONS[:width])
    return digest(digest_words(ids), counts + 1)
