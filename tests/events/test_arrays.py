"""The quick steps on columns, against NumPy's general functions."""

import numpy as np
import pytest

from cannstream.events import arrays


@pytest.mark.parametrize("dtype", [np.int64, np.uint32, np.uint64])
@pytest.mark.parametrize("length", [0, 1, 2, 7, 500])
def test_they_give_what_numpy_gives(length, dtype):
    rng = np.random.default_rng(length)
    limits = np.iinfo(dtype)
    column = rng.choice(np.array([limits.min, 0, 1, 5, limits.max - 1, limits.max], dtype), length)
    expected, inverse = np.unique(column, return_inverse=True)
    values, examples, positions = arrays.distinct(column)
    assert arrays.unique(column).tolist() == values == column[examples].tolist() == expected.tolist()
    assert positions.tolist() == inverse.tolist()
    assert arrays.differs_from_previous(column).tolist() == [
        n == 0 or column[n] != column[n - 1] for n in range(length)
    ]
    for flags in (column == 5, column != 5, column == 3, column != 3):
        assert (arrays.any_of(flags), arrays.all_of(flags)) == (flags.any(), flags.all())
    if length:
        assert arrays.extremes(column) == (column.min(), column.max())


@pytest.mark.parametrize("spread", [0, 5, 2**16 - 1, 2**16, 2**64 - 1])
@pytest.mark.parametrize("length", [0, 1, 500])
def test_the_stable_order_holds_however_far_apart_the_values_are(length, spread):
    lowest = -(2**63)
    column = np.random.default_rng(length).choice([lowest, lowest + spread // 2, lowest + spread], length)
    assert arrays.stable_order(column).tolist() == sorted(range(length), key=column.__getitem__)
