"""Takes names out of templates and into columns, so that operators that differ only in name share a template.

A static graph gives each of its operators a name of its own. A capture's first names stay in templates, which is the
cheaper way for few. So do the names that rules and analyzers look into: a collective's, and those that `_has_meaning`
picks. Whoever reads a name that is a `Slot` can count on that.
"""

from typing import NamedTuple

import numpy as np

from cannstream.associate import rules
from cannstream.associate.details import NOTHING
from cannstream.associate.digests import Digests, FieldDigest
from cannstream.associate.operator_cache import OperatorLookup
from cannstream.associate.paths import NONE, padded
from cannstream.associate.placement import Placement
from cannstream.capture.enums import CORE_TYPE
from cannstream.capture.names import Names
from cannstream.capture.records import BASIC, NODE, SPAN, Flags, Ints
from cannstream.events.arrays import distinct, repeated_zero
from cannstream.events.choice import Choice, Vocabulary
from cannstream.events.roles import carries_collective
from cannstream.events.table import SharedValue

# One for all windows, so that their columns join at no cost.
_NO_NAMES = Vocabulary([NOTHING])
_SUBGRAPH_CORES = [number for number, name in CORE_TYPE.items() if name == "FFTS_PLUS"]
_digest_item, _digest_name = FieldDigest(SPAN, "item"), FieldDigest(BASIC, "name")


def no_names(rows: int) -> Choice[SharedValue]:
    return Choice(_NO_NAMES, repeated_zero(rows))


def _has_meaning(text: str) -> bool:
    return not text or text == rules.STEP_MARK or text.startswith(rules.LCCL) or carries_collective(text)


class NameIds:
    """Sorts name ids, in an array of any shape, into those for a column and those for templates."""

    def __init__(self, ids: Digests, names: Names) -> None:
        self._ids, _, index = distinct(ids.ravel())
        self._index, self._texts = index.reshape(ids.shape), names.get_each(self._ids)
        has_meaning = np.array([text is not None and _has_meaning(text) for text in self._texts], bool)
        is_first = np.fromiter(map(names.first.__contains__, self._ids), bool, len(self._ids))
        self.has_meaning: Flags = has_meaning[self._index]
        self.fits_column: Flags = ~(has_meaning | is_first)[self._index] & (ids != 0)

    def column(self, wanted: Flags, operators: OperatorLookup) -> Choice[SharedValue]:
        """As a `Namer` would give them, and `NOTHING` where they are not wanted."""
        used = Choice(list(range(-1, len(self._ids))), (self._index + 1) * wanted).compact()
        values = [
            NOTHING if at < 0 else SharedValue(self._texts[at] or operators.lacks(self._ids[at])) for at in used.values
        ]
        return Choice(values, used.index)


class TaskNames(NamedTuple):
    """Holds the names of a window's track records that are in columns, and their digests without those."""

    # With a row for each of `rules.NameSlots`.
    has_slot: Flags
    columns: Choice[SharedValue]
    parents: Digests
    nodes: Digests
    operators: Digests
    contexts_names: Digests


def task_names(placement: Placement, names: Names, task_types: Choice[str], lookup: OperatorLookup) -> TaskNames:
    """Follows `rules` in which name a kernel goes by."""
    tasks, paths, basics, level_zero = placement.tasks, placement.paths, placement.basics, placement.traits.level_zero
    nodes, latest, contexts = tasks.node, basics.latest[tasks.node], placement.node_contexts.latest[tasks.node]
    operator_names, op_types, cores = (padded(basics.records[f])[latest] for f in ("name", "op_type", "core_type"))
    items, contexts_names = paths.column("item")[nodes], padded(placement.node_contexts.records["name"])[contexts]
    is_subgraph = (latest != NONE) & np.isin(cores, _SUBGRAPH_CORES)
    has_operator = (latest != NONE) & ~is_subgraph
    by_contexts = (contexts != NONE) & task_types.mapped(rules.has_contexts) & level_zero
    op_names = np.where(has_operator, operator_names, np.where(by_contexts, contexts_names, items))
    ids = NameIds(np.array((tasks.records["kernel"], items, op_names), np.uint64), names)

    is_mark = is_step_mark(NODE, paths.column("type")[nodes], names)
    is_plain = (nodes != NONE) & (tasks.hccl == NONE) & ~is_mark & ~ids.has_meaning[1]
    is_other = is_plain & ~task_types.mapped(rules.may_be_kernel)
    is_odd = is_subgraph & (contexts != NONE) | has_operator & _is_named(op_types, names, "")
    is_kernel = is_plain & ~is_other & ~is_odd
    # A task with no type and no operator's name goes by its kernel's name. A record with contexts gives such a task.
    is_named = is_kernel & (contexts == NONE) & (has_operator & (not level_zero) | ids.fits_column[2])
    has_slot = ids.fits_column & np.array((is_named, is_kernel | is_other & (tasks.parent == nodes), is_kernel))

    # A record's digest is the sum of its fields', so a field can be taken out again.
    is_item_out, is_name_out = (is_kernel | is_other) & ids.fits_column[1], has_slot[2] | is_other
    node_digests = placement.span_digests[nodes] - padded(_digest_item(paths.spans.rows))[nodes] * is_item_out
    return TaskNames(
        has_slot,
        ids.column(has_slot, lookup),
        np.where(tasks.parent == nodes, node_digests, placement.span_digests[tasks.parent]),
        node_digests,
        placement.operator_digests[latest] - padded(_digest_name(basics.records.rows))[latest] * is_name_out,
        contexts_names * (~is_name_out & level_zero),
    )


def is_step_mark(levels: Ints | int, types: Ints, names: Names) -> Flags:
    is_mark: Flags = _is_named(types, names, rules.STEP_MARK, NODE) & (levels == NODE)
    return is_mark


def _is_named(numbers: Ints, names: Names, text: str, level: int | None = None) -> Flags:
    """For name ids, or for the type numbers of a level."""
    each, _, index = distinct(numbers)
    return np.array([names.get(n if level is None else (level, n)) == text for n in each], bool)[index]
