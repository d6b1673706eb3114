"""Tables, against their events written out one by one."""

import random

import msgpack
import numpy as np
import orjson
import pytest

from cannstream.events.choice import Choice
from cannstream.events.encoding import Encoder
from cannstream.events.table import KEY, EventTemplate, SharedValue, Slot, Table

RANGES = [(7, 8), (-3, 9), (0, 60_000), (-(10**6), 10**6), (10**18, 2 * 10**18)]


def random_table(seed, rows):
    """Some templates share a slot, and some slots exclude each other."""
    rng, numbers, keys = random.Random(seed), np.random.default_rng(seed), np.zeros(rows, KEY)
    keys["place"] = np.arange(rows)
    columns = {"time_ns": numbers.integers(*rng.choice(RANGES), rows)}
    for name in "abcdef":
        values = [SharedValue([name, n]) for n in range(rng.choice([1, 3, 90]))]
        shared = Choice(values, numbers.integers(0, len(values), rows))
        columns[name] = shared if rng.random() < 0.6 else numbers.integers(*rng.choice(RANGES), rows)
    templates = []
    for number in range(rng.randint(1, 5)):
        slots = {name: Slot(name) for name in sorted(rng.sample("abcdef", rng.choice([0, 1, 1, 2, 6])))}
        templates.append(EventTemplate({"time_ns": Slot("time_ns"), **slots, "name": f"operator {number}"}))
    return Table("task", keys, Choice(templates, numbers.integers(0, len(templates), rows)), columns)


def written_out(table, row):
    def cell(column):
        return column.values[column.index[row]].value if isinstance(column, Choice) else int(column[row])

    fields = table.templates.values[table.templates.index[row]].fields
    common = {"v": 1, "type": "task", "id": f"id-t{row:016x}{0:012x}", "rev": 7, "node": "n", "capture": "c"}
    return common | {name: cell(table.columns[name]) if name in table.columns else fields[name] for name in fields}


@pytest.mark.parametrize(("encoding", "decode"), [("json", orjson.loads), ("msgpack", msgpack.unpackb)])
@pytest.mark.parametrize("rows", [1, 40, 600])
def test_each_event_is_its_template_with_its_cells(rows, encoding, decode):
    encoder = Encoder(encoding, "id", "n", "c", {})
    for seed in range(40):
        table = random_table(seed, rows)
        events = [decode(event) for chunk in encoder.table(table, 7) for event in chunk]
        assert events == [written_out(table, row) for row in range(rows)]
