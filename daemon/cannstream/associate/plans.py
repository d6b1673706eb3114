"""What the track records with one digest become, kept so that NumPy can spread it over their rows."""

from dataclasses import dataclass

import numpy as np

from cannstream.associate import rules
from cannstream.capture.records import NO_ID, Ints
from cannstream.events.choice import Choice, Vocabulary
from cannstream.events.table import EventTemplate

_TEMPLATE, _WIDTH = 1, 8


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """What every record with one digest becomes."""

    templates: list[EventTemplate]
    # A row for each task, as `planned_tasks` gives them.
    tasks: Ints
    api_is_node: bool
    complete: bool
    weight: int


def planned_tasks(tasks: list[rules.Task], template_ids: list[int]) -> Ints:
    """For each task of one record, all that its row in a table owes to the plan alone."""
    rows, follows_context = [], False
    for number, task in enumerate(tasks):
        fields, context = task.template.fields, task.context
        has_context = "context_id" in fields
        template_at, context_id = template_ids.index(id(task.template)), 0 if context == NO_ID else context
        named_context, covers_contexts = context if has_context else NO_ID, follows_context and not has_context
        launches, has_hccl = number == 0 and fields["kind"] == "compute", "hccl" in fields
        rows.append((number, template_at, context, context_id, named_context, covers_contexts, launches, has_hccl))
        follows_context = has_context
    return np.array(rows, np.int64)


class PlanColumns:
    """Holds the plans of one vocabulary side by side, with the tasks of them all."""

    def __init__(self) -> None:
        self.templates = Vocabulary[EventTemplate]()
        # A column for each task, whose template is a position in `templates`.
        self.tasks = np.zeros((_WIDTH, 0), np.int64)
        # For each plan.
        self.firsts = self.lengths = np.zeros(0, np.int64)
        self.api_is_node = self.complete = np.zeros(0, bool)

    @staticmethod
    def of(plans: Choice[Plan]) -> "PlanColumns":
        assert isinstance(plans.values, Vocabulary)
        columns = plans.values.derived(PlanColumns, PlanColumns)
        if new := plans.values[len(columns.lengths) :]:
            columns._add(new)
        return columns

    def _add(self, plans: list[Plan]) -> None:
        tasks, lengths = np.concatenate([plan.tasks for plan in plans]).T, [len(plan.tasks) for plan in plans]
        template_counts = [len(self.templates), *(len(plan.templates) for plan in plans[:-1])]
        tasks[_TEMPLATE] += np.cumsum(template_counts).repeat(lengths)
        self.templates.extend(template for plan in plans for template in plan.templates)
        self.tasks, self.lengths = np.hstack([self.tasks, tasks]), np.append(self.lengths, lengths)
        self.firsts = self.lengths.cumsum() - self.lengths
        self.api_is_node = np.append(self.api_is_node, [plan.api_is_node for plan in plans])
        self.complete = np.append(self.complete, [plan.complete for plan in plans])
