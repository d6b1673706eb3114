"""The events of one window, as one view gives them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from cannstream.associate import plain_events, sequence
from cannstream.associate.collectives import Collectives
from cannstream.associate.operator_cache import OperatorLookup
from cannstream.associate.placement import Placement
from cannstream.associate.surplus import Surplus, of_collectives, of_fusions
from cannstream.associate.tasks import TaskBuilder
from cannstream.associate.view import View
from cannstream.associate.window import Window
from cannstream.capture.names import NameKey
from cannstream.capture.records import Ints
from cannstream.events.table import Table

# Stands among the event types for `api` events of the acl level alone, which is all that metrics need.
ACL_CALLS = "acl_calls"


@dataclass(slots=True)
class Outcome:
    # By type. No table is empty.
    tables: dict[str, Table] = field(default_factory=dict)
    missing: set[NameKey] = field(default_factory=set)
    # The stream, task id and stamp of the kernels that a late ACL graph record could describe.
    outside_nodes: tuple[Ints, Ints, Ints] | None = None
    # By type, the keys and stamps of events that an earlier view may have had and this one has not.
    surplus: dict[str, Surplus] = field(default_factory=dict)


class Evaluation:
    """Any method may raise `Overfull`."""

    def __init__(self, view: View, after: int, until: int) -> None:
        self.view = view
        self.window = Window(view.source, after, until)
        self.placement = Placement(self.window, view.traits)

    @cached_property
    def collectives(self) -> Collectives:
        return Collectives(self.placement)

    def outcome(self, types: Collection[str], counts: sequence.Counts, *, surplus: bool = False) -> Outcome:
        """`counts` are each group's collectives before the window."""
        view, placement = self.view, self.placement
        operators = OperatorLookup(view.cache, view.names, self.window.shorten)
        outcome, tables = Outcome(missing=operators.missing), []
        if "task" in types and len(placement.tasks):
            builder = TaskBuilder(placement, view, operators)
            tables.append(builder.table())
            outcome.outside_nodes = builder.outside_nodes()
            if surplus:
                outcome.surplus["task"] = builder.surplus()
        if "hccl_op" in types:
            if len(self.collectives):
                tables.append(
                    self.collectives.table(view, operators, sequence.number(self.collectives.groups, counts)[0])
                )
            if surplus:
                outcome.surplus["hccl_op"] = of_collectives(placement, self.collectives.nodes)
        if "fusion_op" in types and len(placement.fusions.records):
            tables.append(plain_events.fusion_table(placement, view, operators))
            if surplus:
                outcome.surplus["fusion_op"] = of_fusions(placement)
        if "api" in types or ACL_CALLS in types:
            tables.append(plain_events.api_table(self.window, view, operators, acl_only="api" not in types))
        outcome.tables = {table.type: table for table in tables if len(table)}
        return outcome
