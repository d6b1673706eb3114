import copy
import json
import re
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from jsonschema import Draft202012Validator

import cannstream
from cannstream.events.table import EVENT_TYPES
from support.shared import CASES, CORPUS, needs_shared

ROOT = Path(__file__).parents[1]
SCHEMAS = {name: json.loads((ROOT / "schemas" / f"{name}.schema.json").read_text()) for name in EVENT_TYPES}
COMMON = {"v": 1, "id": "x", "rev": 1, "node": "n", "capture": "c", "time_ns": 1}


def objects(schema):
    if "properties" in schema:
        yield schema
        for field in schema["properties"].values():
            yield from objects(field.get("items", field))


def closed(schema):
    """The published schemas allow the fields of later releases. Our own output may have only those they name."""
    schema = copy.deepcopy(schema)
    for part in objects(schema):
        part["additionalProperties"] = False
    return Draft202012Validator(schema)


CLOSED = {name: closed(schema) for name, schema in SCHEMAS.items()}


def test_the_files_match_the_event_classes():
    generated = runpy.run_path(ROOT / "schemas" / "generate.py")["files"]()
    on_disk = {path.name: path.read_text() for path in (ROOT / "schemas").glob("*.json")}
    assert on_disk == generated, "run schemas/generate.py"


@pytest.mark.parametrize("event_type", EVENT_TYPES)
def test_every_field_is_described_in_the_schema_and_named_in_the_manual(event_type):
    Draft202012Validator.check_schema(SCHEMAS[event_type])
    manual = (ROOT / "docs" / "events.md").read_text()
    for part in objects(SCHEMAS[event_type]):
        for name, field in part["properties"].items():
            assert field["description"]
            assert f"`{name}`" in manual


@pytest.mark.parametrize("event_type", EVENT_TYPES)
def test_a_retraction_needs_only_the_common_fields(event_type):
    retraction = COMMON | {"type": event_type, "retracted": True}
    CLOSED[event_type].validate(retraction)
    assert not CLOSED[event_type].is_valid({name: retraction[name] for name in retraction.keys() - {"rev"}})


def test_wrong_events_fail_and_newer_ones_pass():
    published = Draft202012Validator(SCHEMAS["task"])
    task = COMMON | {"type": "task", "kind": "host", "thread_id": 1}
    for change in ({"type": "api"}, {"v": 2}, {"retracted": False}, {"compute": {"inputs": [{"shape": ["2"]}]}}):
        assert not published.is_valid(task | change)
    assert not published.is_valid(COMMON | {"type": "task"})
    for newer in ({"new": 1}, {"compute": {"inputs": [{"new": 1}]}}):
        published.validate(task | newer)
        assert not CLOSED["task"].is_valid(task | newer)


def test_the_manuals_examples_are_valid():
    examples = re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "events.md").read_text(), re.DOTALL)
    assert examples
    for event in map(json.loads, examples):
        CLOSED[event["type"]].validate(event)


def test_the_manuals_sql_keeps_the_winning_revision():
    script = re.search(r"```sql\n(.*?)```", (ROOT / "docs" / "events.md").read_text(), re.DOTALL)[1]
    create, keep, select, _ = script.split(";")
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(create)
        for event_id, rev, retracted in [("a", 1, 0), ("a", 3, 0), ("a", 2, 0), ("b", 2, 1), ("b", 1, 0)]:
            database.execute(keep, {"id": event_id, "rev": rev, "retracted": retracted, "body": f"{event_id}{rev}"})
        assert database.execute(select).fetchall() == [("a3",)]


def outline(value):
    """All that a schema without value limits can tell apart."""
    if isinstance(value, dict):
        return frozenset((name, outline(field)) for name, field in value.items())
    return ("list", frozenset(map(outline, value))) if isinstance(value, list) else type(value)


def holds(typed, sent):
    if isinstance(sent, dict):
        return all(holds(typed[name], field) for name, field in sent.items())
    if isinstance(sent, list):
        return len(typed) == len(sent) and all(map(holds, typed, sent))
    return typed == sent


@needs_shared
@pytest.mark.filterwarnings("error::cannstream.ReadWarning")
@pytest.mark.parametrize("case", CASES)
def test_real_output_fits_the_schemas_and_the_reader(case, tmp_path):
    paths = {encoding: tmp_path / encoding for encoding in ("json", "msgpack")}
    for encoding, path in paths.items():
        flags = ["--types", ",".join(EVENT_TYPES), "--label", "team=a", "--encoding", encoding, "--sink", path]
        subprocess.run([sys.executable, "-m", "cannstream", "replay", CORPUS / case, *flags], check=True)
    events = [json.loads(line) for line in paths["json"].read_bytes().splitlines()]
    assert {"capture", "task"} <= {event["type"] for event in events}
    for event in {(event["v"], event["type"], outline(event)): event for event in events}.values():
        CLOSED[event["type"]].validate(event)
    # The reader finds the next event after damage by these openings.
    assert paths["json"].read_bytes().count(b'{"v":1,"type":') == len(events)
    assert paths["msgpack"].read_bytes().count(b"\xa1v\x01\xa4type") == len(events)
    for path in paths.values():
        for typed, sent in zip(cannstream.read(path), events, strict=True):
            # Two readings need not agree on `rev`.
            assert holds(msgspec.to_builtins(typed) | {"rev": sent["rev"]}, sent)
