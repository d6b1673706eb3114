"""Rules that the reference captures do not show, and what is kept where msprof drops it."""

import pytest

from cannstream.demo import records as r
from cannstream.demo.records import ApiLevel, Core, TaskType, TensorSpec
from cannstream.demo.writer import CaptureWriter, Origin, Process
from support import more_records
from support.engine import replayed

T = Origin().stamp


@pytest.fixture
def events(tmp_path):
    def of(*records, kind="task", **process):
        with CaptureWriter(tmp_path / "PROF", Process(**process)) as capture:
            capture.add(*records)
        return replayed(tmp_path / "PROF").settled(kind)

    return of


def collective(begin, group, thread=r.THREAD):
    return [
        r.task_track(begin + 3, TaskType.NOTIFY_WAIT, 1, thread=thread),
        r.span(r.MASTER, begin + 2, begin + 4, "Notify_Wait", thread=thread),
        r.hccl_info(begin + 4, "Notify_Wait", group, rank=3, rank_size=8, thread=thread),
        r.span(r.LAUNCH, begin, begin + 9, "hcom_allReduce_", thread=thread),
        r.hccl_op_info(begin + 9, group, 100, data_type=4, thread=thread),
    ]


def test_communication_outside_any_node_is_a_host_task(events):
    (task,) = events(r.span(r.MASTER, T + 1, T + 5, "Reduce_TBE"), r.task_track(T + 2, TaskType.KERNEL_AICORE, 0))
    assert (task["kind"], task["api"]["level"], task["api"]["name"]) == ("host", "hccl", "Reduce_TBE")


def test_a_kernel_with_no_basic_info_keeps_what_is_known(events):
    (task,) = events(
        r.span(r.LAUNCH, T + 1, T + 5, "Add"),
        r.task_track(T + 2, TaskType.KERNEL_AIVEC, 0),
        r.tensor_info(T + 2, "Add", [TensorSpec((2, -1))]),
    )
    inputs = [{"format": "ND", "dtype": "FLOAT16", "shape": [2, -1]}]
    assert task["kind"] == "compute"
    assert task["compute"] == {"op_name": "Add", "block_num": 0, "mix_block_num": 0, "inputs": inputs, "outputs": []}


def test_a_kernel_with_no_name_is_still_compute(events):
    (task,) = events(r.task_track(T + 2, TaskType.KERNEL_AICPU, 0))
    assert (task["kind"], task["compute"]["core_type"], "op_name" in task["compute"]) == ("compute", "AI_CPU", False)


def test_without_dictionaries_types_come_from_the_built_in_table_and_names_are_digits(events):
    tasks = events(r.task_track(T + 1, 66, 0, kernel=12345), r.task_track(T + 2, 9999, 1))
    assert [(task["task_type"], task.get("kernel_name")) for task in tasks] == [
        ("KERNEL_AIVEC", "12345"),
        ("9999", None),
    ]


@pytest.mark.parametrize("second_model", [8, 7])
def test_each_graph_on_a_reused_stream_keeps_its_own_kernels(events, second_model):
    def graph(at, model, name):
        return [
            more_records.capture_stream_info(at, model, 1),
            r.task_track(at + 1, TaskType.KERNEL_AIVEC, 0),
            more_records.capture_op_info(at + 1, name, name, 0, model=model),
            r.task_track(at + 5, TaskType.FLIP_TASK, 1, batch=0xFFFF),
        ]

    tasks = events(*graph(T + 10, 7, "Old"), *graph(T + 20, second_model, "New"))
    assert [(t["model_id"], t["batch_id"], t["compute"]["op_name"]) for t in tasks] == [
        (7, 0, "Old"),
        (second_model, 1, "New"),
    ]


def test_collectives_are_numbered_by_begin_in_each_group_across_threads(events):
    ops = events(*collective(T + 50, "a"), *collective(T + 20, "b"), *collective(T + 10, "a", thread=7), kind="hccl_op")
    assert [(op["group"], op["seq"], op["thread_id"]) for op in ops] == [("a", 0, 7), ("b", 0, 1000), ("a", 1, 1000)]
    assert {(op["rank"], op["rank_size"], op["bytes"]) for op in ops} == {(3, 8, 400)}


def test_the_latest_details_describe_the_kernel_and_the_earliest_the_collective(tmp_path):
    with CaptureWriter(tmp_path / "PROF") as capture:
        capture.add(r.span(r.LAUNCH, T + 1, T + 20, "op"), r.span(r.MASTER, T + 2, T + 4, "Reduce"))
        capture.add(r.task_track(T + 3, TaskType.KERNEL_AICORE, 0))
        for at, name in ((T + 9, "late"), (T + 5, "early")):
            capture.add(r.node_basic_info(at, name, name), r.hccl_op_info(at, name, 1))
            capture.add(r.tensor_info(at, name, [TensorSpec((at - T,))] * 6))
    events = replayed(tmp_path / "PROF")
    (task,), (op,) = events.settled("task"), events.settled("hccl_op")
    assert (task["kind"], task["compute"]["op_name"], task["compute"]["op_type"]) == ("hccl", "Reduce", "late")
    assert [tensor["shape"] for tensor in task["compute"]["inputs"]] == [[9]] * 6
    assert (op["op_type"], op["group"]) == ("early", "early")


def test_a_subgraph_mark_with_contexts_leaves_only_the_placeholder(events):
    tasks = events(
        r.span(r.LAUNCH, T + 1, T + 9, "graph"),
        r.task_track(T + 2, TaskType.FFTS_PLUS, 0),
        r.context_id_info(T + 9, "graph", [0, 1]),
        r.node_basic_info(T + 9, "graph", "ffts_plus", Core.FFTS_PLUS),
    )
    assert [(task["kind"], task.get("context_id")) for task in tasks] == [("host", None)]


def test_context_ranges_are_joined(events):
    ranges = [r.context_id_info(T + 4, "op", ids, level=ApiLevel.HCCL) for ids in ([4, 5], [0, 1], [1, 2])]
    spans = [r.span(r.LAUNCH, T + 1, T + 9, "op"), r.span(r.SLAVE, T + 2, T + 5, "Launch_Ffts")]
    tasks = events(*spans, *ranges, r.task_track(T + 3, TaskType.FFTS_PLUS, 0))
    assert [task.get("context_id") for task in tasks] == [0, 1, 2, 4, 5, None]
    assert tasks[0]["hccl"] == {"master": False}


def test_transfers_with_no_context_record_have_no_context(events):
    infos = [r.hccl_info(T + 4, name, "group", context=context) for context, name in ((3, "a"), (0, "b"), (3, "c"))]
    spans = [r.span(r.LAUNCH, T + 1, T + 9, "op"), r.span(r.MASTER, T + 2, T + 5, "Memcpy")]
    tasks = events(*spans, *infos, r.task_track(T + 3, TaskType.MEMCPY_ASYNC, 0))
    assert [(task.get("context_id"), task["hccl"]["name"]) for task in tasks] == [(None, "b"), (None, "c")]


def test_copies_share_their_bytes_in_task_order(events):
    tracks = [r.task_track(T + 1, TaskType.MEMCPY_ASYNC, task) for task in (2, 0, 3, 1)]
    tasks = events(*tracks, r.memcpy_info(T + 1, 25, 1, most=10))
    assert {task["task_id"]: task.get("memcpy", {}).get("bytes") for task in tasks} == {0: 10, 1: 10, 2: 5, 3: None}


@pytest.mark.parametrize(
    ("process", "ids"),
    [({"driver": 467472}, (9, 5)), ({"platform": 2}, (9, 5)), ({}, (1, 5)), ({"platform": 16}, (0, 9 << 16 | 5))],
)
def test_where_the_batch_id_comes_from(events, process, ids):
    flip, track = r.task_track(T + 1, TaskType.FLIP_TASK, 0, batch=1), r.task_track(T + 2, 2, 5, batch=9)
    (task,) = events(flip, track, **process)
    assert (task["batch_id"], task["task_id"]) == ids


def test_a_flip_that_lost_the_race_parts_tasks_with_one_stamp(events):
    tracks = [r.task_track(T + 1, TaskType.MEMCPY_ASYNC, task) for task in (0xFFFF, 0, 1)]
    tasks = events(*tracks, r.task_track(T + 2, TaskType.FLIP_TASK, 2, batch=1))
    assert {task["task_id"]: task["batch_id"] for task in tasks} == {0xFFFF: 0, 0: 1, 1: 1}


def test_details_that_no_span_holds_are_counted(tmp_path):
    with CaptureWriter(tmp_path / "PROF") as capture:
        capture.add(r.span(r.LAUNCH, T + 1, T + 5, "Add"), r.node_basic_info(T + 5, "Add", "Add"))
        capture.add(r.node_basic_info(T + 1, "Add", "Add"), r.hccl_info(T + 3, "Memcpy", "group"))
    assert +replayed(tmp_path / "PROF").counters.orphans == {"node_basic_info": 1, "hccl_info": 1}


def test_ids_are_those_that_consumers_have_stored(events):
    (task,) = events(r.task_track(T + 1, TaskType.EVENT_RECORD, 0))
    assert task["id"] == "3249f91767ad7998-t00000000000000003b9aca010000"


@pytest.mark.parametrize(
    ("described", "launched", "blocks"),
    [
        ((0xFFFF, 0xFFFF), None, (0, 0)),
        ((0xFFFF, 2), None, (0, 0)),
        ((20, 0xFFFF), None, (20, 0)),
        ((20, 2), (0xFFFF, 7), (20, 40)),
        ((0xFFFF, 0xFFFF), (0xFFFF, 7), (0, 0)),
        ((0xFFFF, 0xFFFF), (20, 2), (20, 40)),
    ],
)
def test_a_block_count_that_the_host_did_not_know_is_not_recorded(events, described, launched, blocks):
    extension = more_records.blocks_extension(*launched) if launched else b""
    tasks = events(
        r.span(r.LAUNCH, T + 1, T + 5, "Attention"),
        r.task_track(T + 2, TaskType.KERNEL_AICORE, 0, extension=extension),
        r.node_basic_info(T + 5, "Attention", "Attention", blocks=described[0], ratio=described[1]),
        more_records.capture_stream_info(T + 10, 7, 2),
        r.task_track(T + 11, TaskType.KERNEL_AICORE, 0, stream=2, extension=extension),
        more_records.capture_op_info(T + 11, "A", "A", 0, stream=2, model=7, blocks=described[1] << 16 | described[0]),
    )
    assert [(task["compute"]["block_num"], task["compute"]["mix_block_num"]) for task in tasks] == [blocks] * 2


@pytest.mark.parametrize(("number", "shown"), [(2**32 - 1, None), (2**64 - 1, None), (2**32, 2**32)])
def test_a_size_that_was_never_filled_in_is_left_out(tmp_path, number, shown):
    with CaptureWriter(tmp_path / "PROF") as capture:
        capture.add(r.span(r.MODEL_LOAD, T + 1, T + 30, number), r.span(r.LAUNCH, T + 2, T + 9, "op"))
        capture.add(r.span(r.MASTER, T + 3, T + 5, "Memcpy"), r.task_track(T + 4, TaskType.NOTIFY_WAIT, 0))
        capture.add(r.hccl_info(T + 5, "Memcpy", "g", size=number, estimated_us=-1 if shown is None else shown / 1000))
        capture.add(
            r.hccl_op_info(T + 9, "g", number, data_type=0), r.fusion_op_info(T + 10, "f", [], (number, 0, 0, 0))
        )
        capture.add(r.task_track(T + 20, TaskType.MEMCPY_ASYNC, 1), r.memcpy_info(T + 20, number, 1, most=2**40))
    events = replayed(tmp_path / "PROF")
    (transfer, copy), (op,), (fusion,) = (events.settled(kind) for kind in ("task", "hccl_op", "fusion_op"))
    sizes = [transfer["hccl"].get("bytes"), transfer["hccl"].get("estimated_ns"), copy.get("memcpy", {}).get("bytes")]
    sizes += [op.get("count"), op.get("bytes"), fusion.get("input_bytes"), fusion.get("total_bytes")]
    assert [*sizes, *(event.get("model_id") for event in (copy, op, fusion))] == [shown] * 10
