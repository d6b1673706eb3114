"""The bulk placing of stamps on spans, against the rules written out one span at a time."""

import random

import numpy as np
import pytest

from cannstream.associate.paths import NONE, Paths
from cannstream.capture.records import ACL, HCCL, MODEL, NODE, RUNTIME, SPAN, Records


def accepted(spans, thread):
    kept, last_end = [], {}
    for place, (_, level, _, owner, _, begin, end, _) in sorted(
        enumerate(spans), key=lambda entry: (entry[1][5], -entry[1][1], -entry[1][6])
    ):
        if owner == thread and level != RUNTIME and begin < end and (level == NODE or begin > last_end.get(level, -1)):
            kept.append((place, level, begin, end))
            last_end[level] = end
    return kept


@pytest.mark.parametrize("scale", [1, 2**55])
@pytest.mark.parametrize("seed", range(20))
def test_innermost_and_outermost(seed, scale):
    rng = random.Random(seed)
    spans = []
    for _ in range(rng.randrange(120)):
        begin, level = rng.randrange(1, 100), rng.choice([ACL, MODEL, NODE, NODE, NODE, HCCL, RUNTIME])
        spans.append(
            (0, level, 0, rng.randrange(3), 0, begin * scale, (begin + rng.choice([0, 1, 3, 9, 60])) * scale, 0)
        )
    paths = Paths(Records(np.array(spans, SPAN), np.arange(len(spans))))
    places = np.append(paths.spans.places, NONE)
    stamps = np.array([n * scale + nudge for n in range(170) for nudge in (0, 1)])
    for thread in range(4):
        keys, kept = paths.axis.keys(np.full(len(stamps), thread), stamps), accepted(spans, thread)
        for level, found in ((ACL, paths.acl), (MODEL, paths.model), (NODE, paths.node), (HCCL, paths.hccl)):
            holders = [
                [at for at, own, begin, end in kept if own == level and begin < stamp <= end] for stamp in stamps
            ]
            assert places[found.innermost(keys)].tolist() == [held[-1] if held else NONE for held in holders]
            assert places[found.outermost(keys)].tolist() == [held[0] if held else NONE for held in holders]
