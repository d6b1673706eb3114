"""A window's `task` events: finds the distinct operators, applies the rules to each once, and spreads the result."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from cannstream.associate import details, rules, stale_ids
from cannstream.associate.batches import stream_keys
from cannstream.associate.operator_cache import Digests, OperatorLookup, digest, digest_bytes, digest_words
from cannstream.associate.paths import NONE, padded, spread_ranges
from cannstream.associate.placement import Attached, Placed, Placement
from cannstream.associate.rules import Namer, SpanKey
from cannstream.associate.view import View, event_keys
from cannstream.capture.records import NO_ID, RUNTIME, TRACK_WITH_LAUNCH, UNAGING, Flags, Ints
from cannstream.events.table import Choice, Column, EventTemplate, Table

MAX_TASKS = 1 << 18
_TOO_MANY_TASKS = f"Past {MAX_TASKS:,} tasks at one stamp, each track record gave only its first."
_TOO_MANY_CONTEXTS = f"Contexts past the first {details.MAX_CONTEXTS:,} of one hccl span were passed over."


@dataclass(frozen=True, slots=True)
class Plan:
    """What every record with one digest becomes."""

    templates: list[EventTemplate]
    # For each task: its context, and the position of its template.
    tasks: Ints
    api_is_node: bool
    complete: bool
    weight: int


def model_columns(placement: Placement, tasks: Placed, batches: Ints, view: View) -> tuple[Ints, Ints]:
    """Each record's model id and request id, or NO_ID."""
    in_model = tasks.model != NONE
    items = placement.paths.column("item")[tasks.model]
    own = np.where(items < 2**63, items, NO_ID).astype(np.int64)
    models = np.where(in_model, own, view.graphs.model_ids(tasks.records, batches))
    return models, np.where(in_model, placement.paths.column("request")[tasks.model].astype(np.int64), NO_ID)


def span_at(placement: Placement, position: int) -> SpanKey:
    _, level, span_type, *_, item = placement.paths.spans.rows[position].item()
    return SpanKey(level, span_type, item)


def span_digests(placement: Placement) -> Digests:
    spans = placement.paths.spans
    return padded(digest(spans["level"].astype(np.uint64) << np.uint64(32) | spans["type"], spans["item"]))


def operator_digests(basics: Attached) -> Digests:
    return digest(digest_bytes(basics.records.rows, 24, 52), basics.records.places < UNAGING)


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
        self._transfers = details.Transfers(placement)
        self._batches, self._task_ids = view.batches.ids(self._tracks, view.traits)
        self._models, self._requests = model_columns(placement, self._tasks, self._batches, view)
        numbers, index = np.unique(self._tracks["task_type"], return_inverse=True)
        self._types = Choice([view.names.get((RUNTIME, number)) or "" for number in numbers.tolist()], index)
        is_copy = self._of_type(lambda name: name == "MEMCPY_ASYNC")
        infos = placement.window.records("memcpy_info")
        self._copies = details.copy_column(self._tracks, is_copy, self._batches << 32 | self._task_ids, infos)
        self._graph_kernels = np.zeros(len(self._tracks), np.int64)
        if view.graphs.count:
            rows = np.flatnonzero(self._of_type(rules.is_bare_kernel_type))
            streams = stream_keys(self._tracks)[rows]
            self._graph_kernels[rows] = view.graphs.kernels(streams, self._task_ids[rows], self._tracks["stamp"][rows])
        self._past_limit = self._rows_past_limit()
        self._plans = operators.choose(operators.cache.plans, self._digests(), self._plan)
        self._api_is_node = np.array([plan.api_is_node for plan in self._plans.values])[self._plans.index]
        self._counts = self._task_counts()

    def table(self) -> Table:
        placement, tracks, plans, clock = self._placement, self._tracks, self._plans, self._view.clock
        lengths = np.array([len(plan.tasks) for plan in plans.values])
        plan_starts = (np.cumsum(lengths) - lengths)[plans.index]
        record, planned = spread_ranges(plan_starts, self._counts)
        numbers = planned - plan_starts[record]
        contexts, template_at = np.concatenate([plan.tasks for plan in plans.values])[planned].T
        template_counts = np.array([len(plan.templates) for plan in plans.values])
        all_templates = list(chain.from_iterable(plan.templates for plan in plans.values))
        template_starts = (np.cumsum(template_counts) - template_counts)[plans.index]
        templates = Choice(all_templates, template_starts[record] + template_at)

        api = np.where(self._api_is_node, self._tasks.node, self._tasks.parent)
        begins, ends = (clock.wall_ns(placement.paths.column(end)[api]) for end in ("begin", "end"))
        inputs, outputs = details.tensor_columns(placement, self._operators)
        columns: dict[str, Column] = {
            "time_ns": clock.wall_ns(tracks["stamp"])[record],
            "thread_id": tracks["thread"].astype(np.int64)[record],
            "stream_id": tracks["stream"].astype(np.int64)[record],
            "batch_id": self._batches[record],
            "task_id": self._task_ids[record],
            "context_id": np.where(contexts == NO_ID, 0, contexts),
            "request_id": np.where(self._requests == NO_ID, 0, self._requests)[record],
            "begin_ns": np.where(api == NONE, 0, begins)[record],
            "end_ns": np.where(api == NONE, 0, ends)[record],
            "inputs": inputs[record],
            "outputs": outputs[record],
            "hccl": self._hccl_column(templates, record, contexts),
            "memcpy": self._copies[record],
        }
        computes = np.array([template.fields["kind"] == "compute" for template in all_templates])[templates.index]
        launches = (computes & (numbers == 0)).astype(np.int64)
        node_ns = np.where(self._api_is_node & self._first_in_node(), ends - begins, 0)
        keys = event_keys(tracks.places[record], tracks["stamp"][record], numbers)
        has_context = np.array(["context_id" in template.fields for template in all_templates])[templates.index]
        measures = {
            "launches": launches,
            "launch_ns": launches * node_ns[record],
            "stamp": tracks["stamp"][record],
            "device": tracks["device"].astype(np.int64)[record],
            "context": np.where(has_context, contexts, NO_ID),
            "covers_contexts": (~has_context & (numbers > 0) & np.roll(has_context, 1)).astype(np.int64),
        }
        return Table("task", keys, templates, columns, measures)

    def outside_nodes(self) -> tuple[Ints, Ints, Ints]:
        """The stream, task id and stamp of each kernel that an ACL graph's record could describe."""
        rows = np.flatnonzero(~self._api_is_node & self._of_type(rules.is_bare_kernel_type))
        return stream_keys(self._tracks)[rows], self._task_ids[rows], self._tracks["stamp"][rows]

    def stale(self) -> stale_ids.StaleIds:
        is_ffts = self._of_type(lambda name: name == "FFTS_PLUS")
        return stale_ids.of_tasks(self._placement, self._counts, self._of_type(rules.may_be_kernel), is_ffts)

    def _of_type(self, test: Callable[[str], bool]) -> Flags:
        return np.array(list(map(test, self._types.values)), bool)[self._types.index]

    def _first_in_node(self) -> Flags:
        """Whether each record is the first of its node span that may be a kernel."""
        everything = self._placement.all_tasks
        names, numbers = self._view.names, np.unique(everything.records["task_type"]).tolist()
        kernel_types = [number for number in numbers if rules.may_be_kernel(names.get((RUNTIME, number)) or "")]
        rows = np.flatnonzero(np.isin(everything.records["task_type"], np.array(kernel_types, np.uint64)))
        first = np.full(len(self._placement.paths.spans) + 1, len(everything))
        np.minimum.at(first, everything.node[rows], rows)
        is_first: Flags = first[self._tasks.node] == self._placement.own_rows
        return is_first

    def _rows_past_limit(self) -> Flags:
        """Context ranges are weighed before any is spelled out."""
        ranges = self._placement.hccl_contexts
        ids = ranges.records["ids"][:, :2].astype(np.int64)
        sizes = np.minimum(ranges.summed(ids[:, 1] - ids[:, 0] + 1), details.MAX_CONTEXTS)[self._tasks.hccl]
        past: Flags = np.cumsum(sizes) > MAX_TASKS
        if past.any():
            self._placement.window.overflow(self._tracks["stamp"][past][:1] - 1, "tasks", _TOO_MANY_TASKS)
        return past

    def _digests(self) -> Digests:
        """Covers all that `_track` reads."""
        placement, tasks, tracks = self._placement, self._tasks, self._tracks
        spans, contexts, ranges = span_digests(placement), placement.node_contexts, placement.hccl_contexts
        ids = contexts.records["ids"] * (np.arange(55) < contexts.records["count"][:, None])
        context_lists = digest(digest_words(ids), contexts.records["count"], contexts.records["name"])
        nodes = digest(
            spans,
            padded(operator_digests(placement.basics))[placement.basics.latest],
            padded(digest(placement.attributes.records["attr_hash"]))[placement.attributes.latest],
            padded(context_lists)[contexts.latest],
        )
        range_sets = ranges.summed(digest(digest_bytes(ranges.records.rows, 36, 44)))
        communication = digest(spans, range_sets, np.where(range_sets, 0, self._transfers.context_sets()))
        has_launch = tracks["length"] == TRACK_WITH_LAUNCH
        flags = has_launch | (self._requests != NO_ID) << 1 | (self._copies.index > 0) << 2 | self._past_limit << 3
        return digest(
            digest_bytes(tracks.rows, 32, 48) + digest(digest_bytes(tracks.rows, 48, 60) * has_launch),
            self._graph_kernels << 20 | flags << 16 | tracks["device"],
            self._models,
            spans[tasks.parent],
            nodes[tasks.node],
            communication[tasks.hccl],
        )

    def _plan(self, row: int, namer: Namer) -> Plan:
        track, complete = self._track(row)
        graph_tensors = details.tensors_in(track.graph_kernel.tensors) if track.graph_kernel else {}
        tasks = rules.tasks_of(track, self._view.traits, namer, graph_tensors)
        positions = {id(task.template): task.template for task in tasks}
        order = list(positions)
        rows = np.array([(task.context, order.index(id(task.template))) for task in tasks], np.int64)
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
        if not all(plan.complete for plan in plans.values):
            window.limits["contexts"] = _TOO_MANY_CONTEXTS
        counts: Ints = np.array([len(plan.tasks) for plan in plans.values])[plans.index]
        if counts.sum() > MAX_TASKS:
            window.overflow(self._tracks["stamp"], "tasks", _TOO_MANY_TASKS)
            counts[np.cumsum(counts) > MAX_TASKS] = 1
        return counts

    def _hccl_column(self, templates: Choice[EventTemplate], record: Ints, contexts: Ints) -> Column:
        rows = np.flatnonzero(np.array(["hccl" in template.fields for template in templates.values])[templates.index])
        index = np.zeros(len(record), np.int64)
        if not len(rows):
            return Choice([details.NOTHING], index)
        described = self._transfers.describe(self._tasks.hccl[record[rows]], contexts[rows], self._operators)
        index[rows] = described.index + 1
        return Choice([details.NOTHING, *described.values], index)
