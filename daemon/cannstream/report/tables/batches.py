"""Tasks, runs, collectives and steps as flat tables: in batches for files, or whole for Python."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from cannstream.events.choice import Choice
from cannstream.kafka.connection import KafkaOptions
from cannstream.report.tables.collectives import Executions
from cannstream.report.tables.columns import TABLES, Cells, columns_of
from cannstream.report.tables.input import BATCH_ROWS, NO_SINGLE_EVENTS, Capture, captures
from cannstream.report.tables.rows import Batch, Numbers, Rows, listed


class Part(NamedTuple):
    """Holds some rows of a table. A later part can have counter columns that an earlier one lacks."""

    table: str
    rows: int
    columns: dict[str, Cells]


def parts(sources: Sequence[str], kafka: KafkaOptions, problems: list[str]) -> Iterator[Part]:
    """At least one part for each table, even if it is empty. None at all if there is neither a task nor a run."""
    nothing = Rows.of_events([])
    empty = [_part(Capture("", ""), Batch(event_type, nothing, nothing)) for event_type in TABLES]
    held = empty
    has_single_events = False
    for capture, batches in captures(sources, kafka, TABLES, problems):
        for batch in _with_executions(batches):
            has_single_events |= batch.type in ("task", "run")
            held.append(_part(capture, batch))
            if has_single_events:
                yield from held
                held = []
    if not has_single_events:
        problems.append(NO_SINGLE_EVENTS)


def _part(capture: Capture, batch: Batch) -> Part:
    return Part(TABLES[batch.type][0], len(batch.events), columns_of(capture, batch))


def _with_executions(batches: Iterator[Batch]) -> Iterator[Batch]:
    executions = Executions()
    for batch in batches:
        executions.add(batch)
        if batch.type == "step":
            # One with no duration only says that the steps cannot be told.
            steps = batch.events[batch.events.numbers("duration_ns").known]
            yield Batch("step", steps, steps)
        elif batch.type != "hccl_op":
            yield batch
    collectives = executions.rows()
    while rows := Rows.of_events(list(islice(collectives, BATCH_ROWS))):
        yield Batch("hccl_op", rows, rows)


def in_memory(sources: Sequence[str], kafka: KafkaOptions, problems: list[str]) -> dict[str, dict[str, Any]]:
    """Each table as NumPy arrays and lists, which pandas and Polars read alike."""
    by_table: dict[str, list[Part]] = {}
    for part in parts(sources, kafka, problems):
        by_table.setdefault(part.table, []).append(part)
    tables = {}
    for table, own in by_table.items():
        names = dict.fromkeys(name for part in own for name in part.columns)
        tables[table] = {name: _joined([_taken(part, name) for part in own]) for name in names}
    return tables


def _taken(part: Part, name: str) -> Any:
    return part.columns.pop(name).cells if name in part.columns else np.full(part.rows, np.nan)


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], Choice):
        return list(chain.from_iterable(map(listed, pieces)))
    if not isinstance(pieces[0], Numbers):
        return np.concatenate(pieces)
    values, known = map(np.concatenate, zip(*pieces, strict=True))
    if known.all():
        return values
    # Polars takes no masked array, and an array of objects stays one in both. Equal numbers share an object.
    distinct, index = np.unique(values, return_inverse=True)
    return listed(Choice([*distinct.tolist(), None], np.where(known, index, len(distinct))))
