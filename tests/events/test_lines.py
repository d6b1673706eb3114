import numpy as np
import orjson
import pytest

from cannstream.events import encoding
from cannstream.events.choice import Choice
from cannstream.events.encoding import Encoder
from cannstream.events.table import KEY, EventTemplate, SharedValue, Slot, Table

NAMES = ["plain", 'two\nlines, "quoted"\r', "\0,]\u2028"]


def random_table(rows):
    rng, keys = np.random.default_rng(rows), np.zeros(rows, KEY)
    keys["place"] = np.arange(rows)
    templates = [EventTemplate({"time_ns": Slot("time_ns"), "name": name, "inputs": Slot("inputs")}) for name in NAMES]
    inputs = [SharedValue([{"shape": [n], "format": NAMES[n % 3]}] * (n % 4)) for n in range(200)]
    columns = {"time_ns": rng.integers(0, 10**7, rows), "inputs": Choice(inputs, rng.integers(0, 200, rows))}
    return Table("task", keys, Choice(templates, rng.integers(0, 3, rows)), columns)


@pytest.mark.parametrize("rows", [1, 40, 3000])
@pytest.mark.parametrize("limit", [2000, 1 << 20])
def test_lines_hold_the_events_that_are_encoded_one_by_one(rows, limit, monkeypatch):
    monkeypatch.setattr(encoding, "_MAX_TEMPLATE_BYTES", limit)
    monkeypatch.setattr(encoding, "_CHUNK_BYTES", limit)
    table, encoder = random_table(rows), Encoder("json", "id", "node", "capture", {"job": NAMES[1]})
    chunks = list(encoder.lines(table, 7))
    events = [event for chunk in encoder.table(table, 7) for event in chunk]
    assert b"".join(chunk.text for chunk in chunks) == b"".join(event + b"\n" for event in events)
    assert [event for chunk in chunks for event in chunk] == events
    assert sum(map(len, chunks)) == rows
    inputs = table.shared("inputs")
    assert [orjson.loads(event)["inputs"] for event in events] == [inputs.values[at].value for at in inputs.index]
