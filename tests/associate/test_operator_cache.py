"""The cache of what digests mean, against the function that it stands for."""

import random
import weakref

import numpy as np
import pytest

from cannstream.associate.operator_cache import Cache
from cannstream.events.table import SharedValue

DIGESTS = [0, 2**64 - 1, *(random.Random(n).getrandbits(64) for n in range(300))]


class Maker:
    def __init__(self, capacity, weigh=lambda _: 1):
        self.cache, self._weigh = Cache(capacity), weigh
        self.made, self.alive = [], weakref.WeakSet()

    def look_up(self, digests):
        def make(rows):
            values = [SharedValue(digests[row]) for row in rows]
            self.made += [each.value for each in values]
            self.alive.update(values)
            return values, [self._weigh(each.value) for each in values]

        column = self.cache.lookup(np.array(digests, np.uint64), make)
        assert [column.values[at].value for at in column.index] == digests
        return column


@pytest.mark.parametrize("seed", range(10))
def test_any_windows_get_their_own_values_from_a_cache_that_stays_small(seed):
    rng, maker = random.Random(seed), Maker(40, lambda digest: digest % 7 > 0)
    for _ in range(200):
        start = rng.randrange(len(DIGESTS))
        maker.look_up(rng.choices(DIGESTS[start : start + rng.choice([1, 10, 60])], k=rng.choice([0, 1, 20, 100])))
        assert len(maker.alive) <= 2 * 60


def test_windows_share_a_vocabulary_in_which_each_value_is_made_once():
    maker = Maker(100)
    first, second, third = (maker.look_up(DIGESTS[at : at + 20] * 2) for at in (0, 10, 5))
    assert first.values is second.values is third.values
    assert sorted(maker.made) == sorted(DIGESTS[:30])


def test_a_value_that_stays_in_use_outlasts_those_that_fill_the_cache():
    maker = Maker(10)
    for at in range(1, 300, 3):
        maker.look_up([*DIGESTS[at : at + 3], *DIGESTS[:1] * (at % 2)])
    assert maker.made.count(DIGESTS[0]) == 1


def test_a_value_that_weighs_nothing_is_made_anew_for_each_window():
    maker = Maker(100, lambda digest: digest != 0)
    for _ in range(3):
        maker.look_up(DIGESTS[:3])
    assert sorted(maker.made) == sorted([*DIGESTS[:3], 0, 0])


def test_windows_that_keep_growing_do_not_take_the_cache_with_them():
    maker = Maker(20)
    for count in range(10, 300, 10):
        maker.look_up(DIGESTS[:count])
        assert len(maker.alive) <= 4 * 20
