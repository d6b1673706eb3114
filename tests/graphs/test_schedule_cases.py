"""The compiler's behaviour on kernel graphs, case by case."""

import pytest

from cannstream.graphs.model import TensorDesc
from cannstream.graphs.schedule import layouts
from cannstream.graphs.schedule.layouts import dense_strides, source_of, strides_of
from cannstream.graphs.schedule.structure import full_load_reduces, has_norm_structure, schedule_order
from support.kernels import Kernel, make_unaligned, merge_broadcasts, of_type, outline


def test_case_1_norm_structure():
    k = Kernel()
    exp = k.op("Exp", k.load(4, 8))
    k.store(k.op("Sub", exp, k.expand(k.op("Max", k.op("Abs", exp), to=(4, 1)), (4, 8))))
    assert has_norm_structure(k)


def test_case_2_softmax_through_buffers_needs_a_full_load_and_is_no_norm():
    k = Kernel()

    def against_own_reduce(buffer, reduce, combine):
        return k.op(combine, k.op("Load", buffer), k.expand(k.op(reduce, k.op("Load", buffer), to=(4, 1)), (4, 8)))

    buffer = k.store(k.op("Exp", against_own_reduce(k.op("Data", to=(4, 8)), "Max", "Sub")), "Buffer")
    k.store(against_own_reduce(buffer, "Sum", "Div"))
    assert {node.type for node in full_load_reduces(k)} == {"Max", "Sum"}
    assert not has_norm_structure(k)


@pytest.mark.parametrize("shared", [True, False])
def test_case_3_reduces_sort_late_behind_a_shared_load(shared):
    k = Kernel()
    load = k.load(4, 8)
    k.store(k.op("Max", k.op("Abs", load), to=(4, 1)))
    k.store(k.op("Max", k.op("Add", load if shared else k.load(4, 8), k.load(4, 8)), to=(4, 1)))
    order = [node.type for node in schedule_order(k) if node.type in ("Abs", "Add", "Max")]
    assert order == (["Abs", "Add", "Max", "Max"] if shared else ["Abs", "Max", "Add", "Max"])


def expansion(first, *later):
    k = Kernel()
    last = k.expand(k.load(*first), *later)
    k.store(k.op("Abs", last))
    return k, last


@pytest.mark.parametrize("shapes", [[(1, 3, 1, 5), (1, 3, 4, 5)], [(2, 1, 4, 1), (2, 1, 4, 5)]])
def test_case_4_alternating_broadcasts_merge(shapes):
    k, last = expansion(*shapes, (2, 3, 4, 5))
    assert merge_broadcasts(k) == 1
    assert of_type(k, "Broadcast") == [last]
    assert layouts.broadcast_pattern(source_of(last).shape, (2, 3, 4, 5)) == "alternating"


def test_case_5_distant_broadcasts_stay():
    k, _ = expansion((2, 1, 4, 5, 1), (2, 1, 4, 5, 6), (2, 3, 4, 5, 6))
    merge_broadcasts(k)
    assert len(of_type(k, "Broadcast")) == 2


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 1, 1, 1, 6), (2, 1, 1, 5, 6), (2, 1, 4, 5, 6)],
        [(1, 1, 1, 1, 1), (1, 1, 1, 1, 6), (1, 1, 1, 5, 6), (1, 1, 4, 5, 6), (1, 3, 4, 5, 6)],
        [(1, 1, 1, 1, 1), (2, 1, 1, 1, 1), (2, 1, 4, 1, 1), (2, 1, 4, 1, 6), (2, 3, 4, 1, 6)],
    ],
)
def test_case_6_adjacent_broadcasts_merge(shapes):
    k, last = expansion(*shapes, (2, 3, 4, 5, 6))
    merge_broadcasts(k)
    assert of_type(k, "Broadcast") == [last]
    assert source_of(last).shape == shapes[0]


def test_case_7_a_shared_broadcast_stays():
    k, last = expansion((1, 1, 4), (1, 3, 4), (2, 3, 4))
    k.store(k.op("Exp", last.inputs[0].node))
    merge_broadcasts(k)
    assert len(of_type(k, "Broadcast")) == 2


def test_case_8_the_unaligned_variant_removes_padding_after_a_broadcast():
    k = Kernel()
    broadcast = k.expand(k.load(1, 3, 3), (2, 3, 3))
    k.store(k.op("Mul", k.op("Add", broadcast, k.load(2, 3, 3)), broadcast))
    assert make_unaligned(k) == 1
    [unpad] = broadcast.consumers()
    assert (unpad.type, [node.type for node in unpad.consumers()]) == ("RemovePad", ["Add", "Mul"])
    assert [strides_of(node.output_tensor()) for node in (broadcast, unpad)] == [(24, 8, 1), (9, 3, 1)]


def test_case_8_a_plain_reduce_and_an_aligned_broadcast_get_no_nodes():
    reduce = Kernel()
    reduce.store(reduce.op("Sum", reduce.load(3, 3), to=(3, 1)))
    for k in (reduce, expansion((1, 3, 8), (2, 3, 8))[0]):
        before = outline(k)
        make_unaligned(k)
        assert outline(k) == before


def test_case_9_strides():
    assert layouts.is_contiguous((2, 3, 4), (12, 4, 1)) is True
    assert layouts.is_contiguous((2, 3, 4), (24, 8, 1)) is False
    assert dense_strides((2, 1, 4)) == (4, 0, 1)
    assert layouts.is_contiguous((2, 1, 4), (4, 0, 1)) is True
    assert layouts.is_contiguous((3, 1), (2, 0)) is False


def test_case_10_tails_and_concat():
    assert layouts.is_tail_aligned(TensorDesc("FLOAT16", (16,))) is True
    assert layouts.is_tail_aligned(TensorDesc("FLOAT", (10,))) is False
    assert layouts.concat_axis((1, 3, 4), (1, 7, 4)) == (1, True)
    assert layouts.concat_axis((2, 3, 4), (2, 3, 9)) == (2, False)
