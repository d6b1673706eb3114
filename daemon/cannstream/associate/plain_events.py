"""The events that are each made of one record: `fusion_op` and `api`."""

import numpy as np

from cannstream.associate import digest
from cannstream.associate.naming import Namer, Span, known, level_name
from cannstream.associate.operator_cache import Meanings
from cannstream.associate.paths import NONE
from cannstream.associate.placement import Scene
from cannstream.associate.view import View, event_keys
from cannstream.associate.window import Window
from cannstream.capture.records import ACL, FUSION_SIZES
from cannstream.events.table import Column, Form, Slot, Table, present


def fusion_table(scene: Scene, view: View, meanings: Meanings) -> Table:
    fusions = scene.fusions
    rows = np.flatnonzero((fusions.holders != NONE) & scene.window.owns(fusions.records["stamp"]))
    records, models = fusions.records.take(rows), scene.paths.column("item")[fusions.holders[rows]]

    def make(row: int, namer: Namer) -> Form:
        *_, name, count = records.rows[row].item()[:8]
        fields = present(
            time_ns=Slot("time_ns"),
            model_id=known(min(int(models[row]), 2**63 - 1)),
            name=namer.text(name),
            members=[namer.text(member) for member in records["members"][row, :count].tolist()],
            **{part: min(int(records[part][row]), 2**63 - 1) for part in FUSION_SIZES},
        )
        return Form(fields)

    forms = meanings.choose(meanings.forms, digest.combine(digest.of_bytes(records.rows, 24, 140), models), make)
    stamps = records["stamp"]
    return Table("fusion_op", event_keys(records.places, stamps), forms, {"time_ns": view.clock.wall_ns(stamps)})


def api_table(window: Window, view: View, meanings: Meanings, *, acl_only: bool) -> Table:
    spans = window.own_spans
    spans = spans.where(window.owns(spans.last) & ((spans["level"] == ACL) | (not acl_only)))
    if (spans.last[1:] < spans.last[:-1]).any():
        spans = spans.take(np.argsort(spans.last, kind="stable"))
    levels, types, items = spans["level"], spans["type"], np.where(spans["level"] == ACL, 0, spans["item"])

    def make(row: int, namer: Namer) -> Form:
        span = Span(int(levels[row]), int(types[row]), int(items[row]))
        fields = {
            "time_ns": Slot("time_ns"),
            "end_ns": Slot("end_ns"),
            "level": level_name(span.level),
            "name": namer.span_name(span),
            "span_type": namer.span_type(span),
            "thread_id": Slot("thread_id"),
        }
        return Form(fields)

    columns: dict[str, Column] = {
        "time_ns": view.clock.wall_ns(spans.first),
        "end_ns": view.clock.wall_ns(spans.last),
        "thread_id": spans["thread"].astype(np.int64),
    }
    forms = meanings.choose(meanings.forms, digest.combine(levels, types, items), make)
    return Table("api", event_keys(spans.places, spans.last), forms, columns)
