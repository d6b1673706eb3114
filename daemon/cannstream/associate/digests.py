"""64-bit digests of records, for many at once. Their weights are drawn at start, so they never leave the process."""

import secrets
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from cannstream.capture.records import Rows

Digests = NDArray[np.uint64]

# Not from `np.random`, which takes megabytes to load.
_WEIGHTS, _STIRS = np.frombuffer(secrets.token_bytes(2 * 64 * 8), np.uint64).reshape(2, 64) | np.uint64(1)
# NumPy would turn a scalar into an array at each use.
_STIR, _SALT, _HALF, _UNDER_HALF = (np.array(n, np.uint64) for n in (0x9E3779B97F4A7C15, _STIRS[-1], 32, 29))
# Up to this many words, it is quicker to go a column at a time.
_NARROW = 16


def digest_words(words: NDArray[np.uint32], weights: Digests = _WEIGHTS) -> Digests:
    """One for each row of a matrix."""
    width = words.shape[1]
    if width > _NARROW:
        return cast(Digests, np.einsum("ij,j->i", words, weights[:width], dtype=np.uint64))
    return _weighed(words.T.astype(np.uint64, order="C"), weights)


def _weighed(columns: Digests, weights: Digests) -> Digests:
    """Overwrites `columns`. NumPy multiplies matrices of integers more slowly than this."""
    columns *= weights[: len(columns), None]
    return cast(Digests, np.add.reduce(columns))


class FieldDigest:
    """Gives each record a digest of the 32-bit words in which some of its fields lie."""

    def __init__(self, layout: np.dtype[np.void], *names: str) -> None:
        assert layout.fields is not None
        is_used = np.zeros(layout.itemsize // 4, bool)
        for name in names:
            kind, offset = layout.fields[name][:2]
            is_used[offset // 4 : (offset + kind.itemsize + 3) // 4] = True
        (used,) = is_used.nonzero()
        self._width, self._words = len(is_used), slice(used[0], used[-1] + 1)
        self._weights = (_WEIGHTS[: self._width] * is_used)[self._words]

    def __call__(self, rows: Rows) -> Digests:
        return digest_words(np.frombuffer(rows, np.uint32).reshape(-1, self._width)[:, self._words], self._weights)


def digest(*columns: NDArray[Any]) -> Digests:
    """One for each row of some columns of integers. More columns at the end change nothing where they are 0."""
    parts = np.array(columns, np.uint64)
    parts *= _STIRS[: len(columns), None]
    parts ^= parts >> _HALF
    return _weighed(parts, _WEIGHTS)


def scrambled(column: NDArray[Any]) -> Digests:
    """Digests whose sum stands for the set of them. The others are too regular for that, and give 0 for zeros."""
    digests: Digests = column.astype(np.uint64)
    digests += _SALT
    for factor, shift in ((_STIR, _HALF), (_SALT, _UNDER_HALF)):
        digests *= factor
        digests ^= digests >> shift
    return digests
