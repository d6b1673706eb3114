"""However the bytes are cut and interleaved, and wherever the daemon dies, the settled events are those of `replay`."""

import os
import random
from collections import Counter
from functools import partial

import pytest

from support.engine import Live, replayed
from support.shared import CASES, CORPUS, needs_shared
from support.tangles import START, arrive, write_tangle

# More with TANGLE_SEEDS. The last ones have found faults.
SEEDS = sorted({*range(int(os.environ.get("TANGLE_SEEDS", 20))), 43, 51, 58, 127, 239, 283})


def follow(source, target, rng, *, limit=lambda: None, crashes=0.0, in_order=True):
    arrivals = arrive(source, target, rng, in_order=in_order)
    next(arrivals)
    with Live(target) as live:
        live.ticks = partial(random.Random(0).randrange, 3)
        for _ in arrivals:
            if rng.random() < 0.7:
                continue
            for _ in live.steps(limit(), seconds=rng.choice([0.1, 10])):
                if crashes and rng.random() < crashes:
                    live.save()
                if rng.random() < crashes:
                    live.crash()
                    break
        live.end()
    return live


def tangle(tmp_path, seed):
    rng, source = random.Random(seed), tmp_path / "source" / "PROF"
    length = write_tangle(source, rng)
    return source, tmp_path / "live" / "PROF", rng, lambda: START + rng.randrange(length + 50)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_order_of_arrival(tmp_path, seed):
    source, target, rng, limit = tangle(tmp_path, seed)
    live = follow(source, target, rng, limit=limit)
    assert live.facts() == replayed(source).facts()
    assert live.rereads == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_crashes_at_any_moment(tmp_path, seed):
    source, target, rng, limit = tangle(tmp_path, seed + 1_000_000)
    assert follow(source, target, rng, limit=limit, crashes=0.03).facts() == replayed(source).facts()


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_slices_that_arrive_out_of_order(tmp_path, seed):
    source, target, rng, limit = tangle(tmp_path, seed + 2_000_000)
    assert follow(source, target, rng, limit=limit, in_order=False).facts() == replayed(source).facts()


@pytest.mark.parametrize("seed", SEEDS)
def test_events_do_not_depend_on_where_windows_end(tmp_path, seed):
    rng, source = random.Random(seed), tmp_path / "PROF"
    length = write_tangle(source, rng)
    with Live(source) as live:
        for limit in sorted(rng.sample(range(length), 12)):
            live.step(START + limit)
        live.end()
    expected = replayed(source).settled()
    assert live.settled() == expected
    assert live.counters.revisions.total() == 0
    assert live.counters.events == Counter(event["type"] for event in expected)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_both_encodings_say_the_same(tmp_path, seed):
    write_tangle(tmp_path / "PROF", random.Random(seed))
    assert replayed(tmp_path / "PROF", encoding="msgpack").settled() == replayed(tmp_path / "PROF").settled() != []


@needs_shared
@pytest.mark.parametrize("case", CASES)
def test_reference_captures_in_any_order_and_with_crashes(tmp_path, case):
    (source,) = (CORPUS / case).glob("PROF_*")
    live = follow(source, tmp_path / source.name, random.Random(case), crashes=0.02)
    assert live.facts() == replayed(source).facts()


@needs_shared
@pytest.mark.parametrize("case", CASES)
def test_a_start_retracts_nothing_from_an_ordinary_capture(case):
    with Live(next((CORPUS / case).glob("PROF_*"))) as live:
        live.end()
    assert live.counters.events["task"] > 0
    assert live.counters.retractions.total() == live.counters.revisions.total() == 0
