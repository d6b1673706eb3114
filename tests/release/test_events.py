"""Events that 0.1.0 wrote stay readable."""

import gzip
import json

import msgpack
import msgspec
import pytest

import cannstream
from release.surface import STORED
from support import command

CLASSES = {
    "api": "ApiEvent",
    "capture": "CaptureEvent",
    "finding": "FindingEvent",
    "fusion_op": "FusionOpEvent",
    "hccl_op": "HcclOpEvent",
    "hccl_run": "HcclRunEvent",
    "heartbeat": "HeartbeatEvent",
    "run": "RunEvent",
    "step": "StepEvent",
    "task": "TaskEvent",
}

pytestmark = pytest.mark.filterwarnings("error::cannstream.ReadWarning")


@pytest.fixture(params=["json", "msgpack"])
def stored(request, tmp_path):
    """The file, and its events as plain values."""
    path = tmp_path / "events"
    path.write_bytes(gzip.decompress((STORED / f"events.{request.param}.gz").read_bytes()))
    with path.open("rb") as file:
        return path, list(map(json.loads, file) if request.param == "json" else msgpack.Unpacker(file))


def as_written(value, written):
    """The parts of what was read that the file has. The rest are defaults."""
    if isinstance(value, msgspec.Struct):
        return {name: as_written(getattr(value, name), inner) for name, inner in written.items()}
    if isinstance(value, tuple):
        return [as_written(*pair) for pair in zip(value, written, strict=True)]
    return value


def test_every_event_is_read_whole_and_as_its_class(stored):
    path, written = stored
    events = list(cannstream.read(path))
    assert {type(event) for event in events} == {
        getattr(cannstream, name) for name in [*CLASSES.values(), "Retraction"]
    }
    for event, plain in zip(events, written, strict=True):
        assert type(event) is getattr(cannstream, "Retraction" if "retracted" in plain else CLASSES[plain["type"]])
        assert as_written(event, plain) == plain


def test_settling_keeps_each_last_revision_and_drops_what_was_retracted(stored, tmp_path):
    path, written = stored
    latest = {event["id"]: event for event in sorted(written, key=lambda event: event["rev"])}
    standing = [(event["id"], event["rev"]) for event in latest.values() if "retracted" not in event]
    assert len(standing) < len(latest) < len(written)
    assert sorted((event.id, event.rev) for event in cannstream.read(path, settled=True)) == sorted(standing)


def test_cluster_finds_the_mismatch_in_them(stored):
    result = command.cannstream("cluster", "--source", stored[0])
    assert result.returncode == 0, result.stderr
    assert "skipped" not in result.stderr
    assert "48 collectives" in result.stderr
    findings = command.winners(result.stdout)
    assert [(each["rule"], each["job"], each["ranks"]) for each in findings] == [("mismatch", "demo", [1])]
