"""Checkpoints that users have stored must open, whole, in every later release."""

import random
from pathlib import Path

import msgpack
import pytest

from cannstream.pipeline import checkpoint, revisions
from cannstream.pipeline.checkpoint import CheckpointError
from cannstream.pipeline.revisions import Revisions
from support.engine import Live, replayed
from support.stored import CUT, write_stored_capture

# Written by the release that brought each version, part-way through that capture. Never make them again.
STORED = sorted(Path(__file__).parent.glob("stored/v*.checkpoint"))
VERSION_1 = Path(__file__).parent / "stored/v1.checkpoint"


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_checkpoint_is_resumed_from(tmp_path, stored):
    path = write_stored_capture(tmp_path)
    with Live(path, stored.read_bytes()) as live:
        live.end()
    cut_ns = live.engine.clock.at(CUT)
    everything = replayed(path).settled("task", "hccl_op")
    sent = live.settled("task", "hccl_op")
    assert live.rereads == 0
    assert [event for event in sent if event["time_ns"] > cut_ns] == [e for e in everything if e["time_ns"] > cut_ns]
    assert all(event in everything for event in sent)
    assert 0 < len(sent) < len(everything)


def test_nothing_in_version_1_is_dropped():
    def holds(new, old):
        if isinstance(old, dict):
            return all(holds(new[key], value) for key, value in old.items())
        if isinstance(old, tuple):
            return len(new) >= len(old) and all(map(holds, new, old))
        return new == old

    stored = VERSION_1.read_bytes()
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


def test_revisions_rise_across_restarts_whatever_the_clock_does(monkeypatch):
    rng, now, leases, last = random.Random(1), [10**15], [0], 0
    monkeypatch.setattr(revisions, "_now_us", lambda: now[0])
    for _ in range(200):
        source = Revisions(leases[-1], leases.append)
        for _ in range(rng.randrange(2000)):
            now[0] += rng.choice([0, 0, 5, 10**6, -(10**7)])
            assert last < (last := source.next())
