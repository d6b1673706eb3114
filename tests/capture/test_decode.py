import random

import pytest

from cannstream.capture.decode import decode
from cannstream.capture.records import KINDS
from cannstream.demo import records as r
from support import more_records

MAX_STAMP = 10**15
SAMPLES = {
    "api_event.data": lambda at: r.span(r.LAUNCH, at, at + 1, "Add"),
    "compact.task_track": lambda at: r.task_track(at, 0, 1, kernel="Add"),
    "additional.tensor_info": lambda at: r.tensor_info(at, "Add", [r.TensorSpec((4, 4))]),
    "variable.capture_op_info": lambda at: more_records.capture_op_info(
        at, "Add", "Add", 1, inputs=[r.TensorSpec((1,))] * (at % 6), variable=True
    ),
}


def stamps(stream, data):
    return decode(KINDS[stream], data, 0, MAX_STAMP).records.first.tolist()


def written(stream, *wanted):
    return b"".join(SAMPLES[stream](at).data for at in wanted)


@pytest.mark.parametrize("stream", SAMPLES)
def test_half_a_record_is_left_for_later(stream):
    whole, last = written(stream, 1, 2), written(stream, 3)
    for cut in range(len(last)):
        decoded = decode(KINDS[stream], whole + last[:cut], 0, MAX_STAMP)
        assert (decoded.records.first.tolist(), decoded.consumed) == ([1, 2], len(whole))


@pytest.mark.parametrize("stream", SAMPLES)
def test_a_short_write_costs_that_record(stream):
    short = written(stream, 2)
    for cut in range(1, len(short)):
        assert stamps(stream, written(stream, 1) + short[:cut] + written(stream, 3, 4)) == [1, 3, 4], cut


@pytest.mark.parametrize("stream", SAMPLES)
@pytest.mark.parametrize("size", [1, 7, 40, 64, 4096])
def test_zeros_and_noise_cost_no_record(stream, size):
    for junk in (bytes(size), random.Random(size).randbytes(size)):
        assert stamps(stream, written(stream, 1, 2) + junk + written(stream, 3, 4)) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("stream", "record", "offset"),
    [
        ("additional.tensor_info", r.tensor_info(2, "a", [r.TensorSpec(())]), 32),
        ("additional.context_id_info", r.context_id_info(2, "a", [0]), 32),
        ("additional.context_id_info", r.context_id_info(2, "a", [0, 1], level=r.ApiLevel.HCCL), 32),
        ("additional.fusion_op_info", r.fusion_op_info(2, "a", ["b"]), 32),
        ("additional.capture_op_info", more_records.capture_op_info(2, "a", "a", 0), 84),
        ("variable.capture_op_info", more_records.capture_op_info(2, "a", "a", 0, variable=True), 84),
    ],
)
@pytest.mark.parametrize("count", [56, 2**32 - 1])
def test_a_count_past_its_array_costs_that_record(stream, record, offset, count):
    bad = record.data[:offset] + count.to_bytes(4, "little") + record.data[offset + 4 :]
    decoded = decode(KINDS[stream], record.data + bad + record.data, 0, MAX_STAMP)
    assert decoded.records.places.tolist() == [0, 2 * len(bad)]


def test_impossible_stamps_cost_their_records():
    spans = [(5, 6), (7, 6), (5, MAX_STAMP + 1), (2**63, 2**63 + 1), (0, 9), (8, 8)]
    assert stamps("api_event.data", b"".join(r.span(r.LAUNCH, *ends).data for ends in spans)) == [5, 0, 8]
