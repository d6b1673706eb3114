"""Checkpoints that users have stored must open, whole, in every later release."""

import random
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest

from cannstream.events.table import DEFAULT_TYPES
from cannstream.state import checkpoint
from cannstream.state.checkpoint import CheckpointError
from cannstream.state.revisions import Revisions
from support.engine import Live, replayed
from support.stored import CUT, write_stored_capture, write_stored_capture_with_runs

# Written by the release that brought each version, part-way through that capture. Never make them again.
VERSION_1 = Path(__file__).parent / "stored/v1.checkpoint"
VERSION_1_WITH_RUNS = VERSION_1.with_name("v1-runs.checkpoint")


def test_a_stored_checkpoint_is_resumed_from(tmp_path):
    path = write_stored_capture(tmp_path)
    with Live(path, VERSION_1.read_bytes()) as live:
        live.end()
    cut_ns = live.engine.clock.at(CUT)
    everything = replayed(path).settled("task", "hccl_op")
    sent = live.settled("task", "hccl_op")
    assert live.rereads == 0
    assert [event for event in sent if event["time_ns"] > cut_ns] == [e for e in everything if e["time_ns"] > cut_ns]
    assert all(event in everything for event in sent)
    assert 0 < len(sent) < len(everything)


def test_stored_device_state_analyses_and_labels_are_resumed_from(tmp_path, caplog):
    path = write_stored_capture_with_runs(tmp_path)
    with Live(path, VERSION_1_WITH_RUNS.read_bytes(), types=DEFAULT_TYPES) as live:
        live.end()
    assert (live.rereads, live.observed["run"], caplog.text) == (0, 79, "")
    whole = replayed(path, types=DEFAULT_TYPES)
    for event_type in ("run", "hccl_run", "step"):
        sent, everything = live.settled(event_type), whole.settled(event_type)
        assert all(event.pop("labels") == {"job": "stored"} for event in sent)
        assert sent and sent == everything[-len(sent) :]
    # Without the saved pattern of launches, steps would be counted from the checkpoint on.
    assert sent[-1]["index"] > 30


@pytest.mark.parametrize("path", [VERSION_1, VERSION_1_WITH_RUNS], ids=lambda path: path.name)
def test_nothing_in_version_1_is_dropped(path):
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        if isinstance(old, tuple):
            return len(new) >= len(old) and all(map(holds, new, old))
        return new == old

    stored = path.read_bytes()
    old, new = (
        msgpack.unpackb(data[9:], use_list=False, strict_map_key=False)
        for data in (stored, checkpoint.dump(checkpoint.load(stored)))
    )
    assert holds(new, old)


def test_every_cut_and_flipped_bit_is_noticed():
    stored, rng = VERSION_1.read_bytes(), random.Random(1)
    for at in range(len(stored)):
        flipped = stored[:at] + bytes([stored[at] ^ 1 << rng.randrange(8)]) + stored[at + 1 :]
        for damaged in (stored[:at], flipped):
            with pytest.raises(CheckpointError):
                checkpoint.load(damaged)


def test_revisions_rise_across_restarts_whatever_the_clock_does():
    rng, now, leases, last = random.Random(1), [10**15], [0], 0
    time = SimpleNamespace(unix_ns=lambda: now[0] * 1000)
    for _ in range(200):
        source = Revisions(leases[-1], leases.append, time)
        for _ in range(rng.randrange(2000)):
            now[0] += rng.choice([0, 0, 5, 10**6, -(10**7)])
            assert last < (last := source.next())
