import random
from collections import defaultdict

import pytest

from cannstream.sinks.base import Chunk, PendingAck
from cannstream.sinks.send_queue import ROUND_BYTES, SendQueue


@pytest.mark.parametrize("seed", range(30))
def test_whichever_batches_fail_each_key_gets_its_events_once_and_in_order(seed):
    rng, queue, acks = random.Random(seed), SendQueue(), []
    sent, got = defaultdict(list), defaultdict(list)
    while len(acks) < 40 or queue:
        if len(acks) < 40:
            topic, key = rng.choice("ab"), bytes([rng.randrange(5)])
            events = [rng.randbytes(rng.choice([8, 8, 900])) for _ in range(rng.choice([1, 3, 128, 300]))]
            acks.append(PendingAck(len(events), sum(map(len, events)), 0))
            sent[topic, key] += events
            queue.add(topic, Chunk("task", key, events), acks[-1])
        limit = rng.choice([100, 3000, 200_000])
        batches = queue.plan(lambda _, key: key[0] % 2, lambda _, limit=limit: limit)
        assert len({(batch.topic, batch.partition) for batch in batches}) == len(batches)
        for batch in batches:
            assert batch.events == 1 or 0 < batch.size <= limit
            if rng.random() < 0.7:
                for queued, events in batch.parts:
                    got[batch.topic, queued.chunk.key] += events
                for ack, count, size in queue.confirm(batch):
                    ack.events -= count
                    ack.bytes -= size
    assert got == sent
    assert not any(ack.events or ack.bytes for ack in acks)


def test_a_round_is_bounded_and_busy_captures_take_turns():
    queue, served = SendQueue(), set()
    for number in range(12):
        queue.add("t", Chunk("task", bytes([number]), [bytes(1000)] * 9000), PendingAck(9000, 0, 0))
    for _ in range(3):
        batches = queue.plan(lambda _, key: key[0], lambda _: 1_000_000)
        assert sum(batch.size for batch in batches) <= ROUND_BYTES + 1_000_000
        for batch in batches:
            served.add(batch.partition)
            list(queue.confirm(batch))
    assert len(served) == 12
