"""A stream gives the same records whether its blocks are in memory, on disk or some of each."""

import random

import numpy as np
import pytest

from cannstream.capture.files import CaptureFiles
from cannstream.capture.folder import Folder
from cannstream.capture.outliers import MAX_STRAYS, NewestStamps
from cannstream.capture.records import LAST_STAMP, TENSORS, Records
from cannstream.capture.stream import BLOCK_BYTES
from cannstream.demo.slices import SliceFolder

STREAM = "aging.additional.tensor_info"
RECORDS_A_BLOCK = BLOCK_BYTES // TENSORS.itemsize


class GrowingStream:
    def __init__(self, path, folder):
        self._slices, self._polls = SliceFolder(path / "data"), 0
        self.data = folder.enter("data")
        self.files, self.stamps = CaptureFiles(self.data, LAST_STAMP, 1.0, NewestStamps()), []
        self.append([1])

    def append(self, stamps):
        rows = np.zeros(len(stamps), TENSORS)
        rows["magic"], rows["stamp"] = 0x5A5A, stamps
        for start in range(0, len(rows), 1000):
            self._slices.add(STREAM, rows[start : start + 1000].tobytes())
        self._slices.flush()
        self.stamps += stamps
        self._polls += 1
        for _ in self.files.follow(self._polls * 100.0, finished=False):
            pass


@pytest.fixture
def stream(tmp_path):
    with Folder.open(tmp_path) as folder, (growing := GrowingStream(tmp_path, folder)).data:
        yield growing


def fetched(prefix, first, last):
    return [stamp for part in prefix.fetch("tensor_info", first, last) for stamp in part["stamp"].tolist()]


@pytest.mark.parametrize("seed", range(5))
def test_any_range_of_any_prefix_has_its_records_once_and_in_order(stream, seed):
    rng, prefixes = random.Random(seed), []
    for _ in range(12):
        count = rng.choice([1, 300, RECORDS_A_BLOCK, 5 * RECORDS_A_BLOCK])
        stream.append([len(stream.stamps) + number + rng.randrange(200) for number in range(count)])
        prefixes.append((stream.files.prefix(), len(stream.stamps)))
        if rng.random() < 0.6:
            stream.files.trim_caches(rng.randrange(len(stream.stamps)))
        for prefix, end in (prefixes[-1], rng.choice(prefixes)):
            first = rng.randrange(end)
            last = rng.choice([first, rng.randrange(first, end), LAST_STAMP])
            assert fetched(prefix, first, last) == [stamp for stamp in stream.stamps[:end] if first <= stamp <= last]


def test_a_large_poll_is_read_once_and_little_of_it_outlasts_the_turn(stream, monkeypatch):
    stream.append(list(range(2, 12 * RECORDS_A_BLOCK)))
    read, sizes = stream.data.read, []
    monkeypatch.setattr(stream.data, "read", lambda name, size, offset: sizes.append(size) or read(name, size, offset))
    assert fetched(stream.files.prefix(), 0, LAST_STAMP) == stream.stamps
    assert not sizes
    stream.files.trim_caches(0)
    assert fetched(stream.files.prefix(), 0, LAST_STAMP) == stream.stamps
    assert 10 * BLOCK_BYTES <= sum(sizes) < 11.5 * BLOCK_BYTES


@pytest.mark.parametrize("seed", range(20))
def test_the_newest_stamps_are_found_among_any_number(seed):
    rng = np.random.default_rng(seed)
    rows = np.zeros(rng.choice([5, 5000]), TENSORS)
    rows["stamp"] = rng.permutation(len(rows)) * rng.choice([0, 1]) + np.arange(len(rows)) * len(rows) + 1
    rows["stamp"][rng.integers(-20, 0, 2) % len(rows)] = rng.choice([0, 7, 2**40, 2**50], 2)
    sound = [stamp for stamp in rows["stamp"].tolist() if 0 < stamp <= 2**40]
    newest = NewestStamps()
    newest.add(STREAM, Records(rows, np.arange(len(rows))), max(sound))
    assert newest.highest[STREAM] == sorted(set(sorted(sound)[-MAX_STRAYS:]))
    assert newest.last_written[STREAM] == sound[-1]
