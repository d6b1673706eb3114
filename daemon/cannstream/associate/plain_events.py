"""The events that are each made of one record: `fusion_op` and `api`."""

import numpy as np

from cannstream.associate import digest
from cannstream.associate.naming import Namer, Span, known, level_name
from cannstream.associate.operator_cache import OperatorLookup
from cannstream.associate.paths import NONE
from cannstream.associate.placement import Placement
from cannstream.associate.view import View, event_keys
from cannstream.associate.window import Window
from cannstream.capture.records import ACL, FUSION_SIZES
from cannstream.events.table import Column, EventTemplate, Slot, Table, present


def fusion_table(placement: Placement, view: View, operators: OperatorLookup) -> Table:
    fusions = placement.fusions
    rows = np.flatnonzero((fusions.holders != NONE) & placement.window.owns(fusions.records["stamp"]))
    records, models = fusions.records.take(rows), placement.paths.column("item")[fusions.holders[rows]]

    def make(row: int, namer: Namer) -> EventTemplate:
        *_, name, count = records.rows[row].item()[:8]
        fields = present(
            time_ns=Slot("time_ns"),
            model_id=known(min(int(models[row]), 2**63 - 1)),
            name=namer.text(name),
            members=[namer.text(member) for member in records["members"][row, :count].tolist()],
            **{part: min(int(records[part][row]), 2**63 - 1) for part in FUSION_SIZES},
        )
        return EventTemplate(fields)

    templates = operators.choose(
        operators.templates, digest.combine(digest.of_bytes(records.rows, 24, 140), models), make
    )
    stamps = records["stamp"]
    return Table("fusion_op", event_keys(records.places, stamps), templates, {"time_ns": view.clock.wall_ns(stamps)})


def api_table(window: Window, view: View, operators: OperatorLookup, *, acl_only: bool) -> Table:
    spans = window.own_spans
    spans = spans.where(window.owns(spans.last) & ((spans["level"] == ACL) | (not acl_only)))
    if (spans.last[1:] < spans.last[:-1]).any():
        spans = spans.take(np.argsort(spans.last, kind="stable"))
    levels, types, items = spans["level"], spans["type"], np.where(spans["level"] == ACL, 0, spans["item"])

    def make(row: int, namer: Namer) -> EventTemplate:
        span = Span(int(levels[row]), int(types[row]), int(items[row]))
        fields = {
            "time_ns": Slot("time_ns"),
            "end_ns": Slot("end_ns"),
            "level": level_name(span.level),
            "name": namer.span_name(span),
            "span_type": namer.span_type(span),
            "thread_id": Slot("thread_id"),
        }
        return EventTemplate(fields)

    columns: dict[str, Column] = {
        "time_ns": view.clock.wall_ns(spans.first),
        "end_ns": view.clock.wall_ns(spans.last),
        "thread_id": spans["thread"].astype(np.int64),
    }
    templates = operators.choose(operators.templates, digest.combine(levels, types, items), make)
    return Table("api", event_keys(spans.places, spans.last), templates, columns)
