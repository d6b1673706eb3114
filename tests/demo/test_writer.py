import pytest

from cannstream.demo import records as r
from cannstream.demo.records import ApiLevel, Core, TaskType, TensorSpec
from cannstream.demo.slices import SliceFolder
from cannstream.demo.writer import CaptureWriter, Origin, Process
from support import more_records
from support.command import cannstream, winners

T = Origin().stamp
WALL = Origin().wall_ns(T)


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    """What the reader makes of a capture with every kind of record, by nanoseconds from its start."""
    folder = tmp_path_factory.mktemp("writer") / "capture"
    with CaptureWriter(folder, Process(pid=7, rank=3)) as capture:
        capture.add(
            more_records.expand_stream_spec(T, True),
            more_records.graph_id_map(T, "net", 1, 5),
            r.edge(r.MODEL_LOAD, T + 100, 5, request=9),
            r.fusion_op_info(T + 110, "fused", ["a", "b"], (1, 2, 3, 4)),
            r.task_track(T + 130, TaskType.KERNEL_MIX_AIC, 11, stream=4, device=2, kernel="k"),
            r.span(r.LAUNCH, T + 120, T + 140, "op"),
            r.node_basic_info(T + 140, "op", "Op", Core.MIX_AIC, blocks=8, ratio=2, hf32=True),
            more_records.node_attr_info(T + 140, "op", 99),
            r.tensor_info(T + 140, "op", [TensorSpec((-1, n + 1)) for n in range(6)], [TensorSpec((3,), 0, 0)]),
            r.context_id_info(T + 140, "op", [6]),
            r.edge(r.MODEL_LOAD, T + 150, 5, request=9),
            r.task_track(T + 220, TaskType.FFTS_PLUS, 1),
            r.span(r.MASTER, T + 210, T + 230, "hop"),
            r.context_id_info(T + 230, "hop", [0, 0], level=ApiLevel.HCCL),
            r.hccl_info(T + 230, "Memcpy", "g", remote_rank=1, context=0, size=64, link=1, transport=0, data_type=4),
            r.span(r.LAUNCH, T + 200, T + 240, "hcom_allReduce_"),
            r.hccl_op_info(T + 240, "g", 32, retry=True),
            r.task_track(T + 300, TaskType.MEMCPY_ASYNC, 2),
            r.memcpy_info(T + 300, 10, 1),
            r.task_track(T + 400, TaskType.KERNEL_AIVEC, 3, extension=more_records.blocks_extension(5, 2)),
            r.task_track(T + 500, TaskType.KERNEL_SIMT, 4, extension=more_records.simt_extension((1, 2, 3), (4, 5, 6))),
            more_records.capture_stream_info(T + 590, 12, 8),
        )
        for task, variable in enumerate((False, True)):
            stamp = T + 600 + task
            capture.add(
                r.task_track(stamp, TaskType.KERNEL_AICORE, task, stream=8),
                more_records.capture_op_info(
                    stamp, "in graph", "Mul", task, stream=8, inputs=[TensorSpec((2,))], variable=variable
                ),
                aging=False,
            )
    result = cannstream("replay", folder)
    assert result.returncode == 0, result.stderr
    return [event | {"at": event["time_ns"] - WALL} for event in winners(result.stdout)]


def holds(event, part):
    if isinstance(part, dict):
        return isinstance(event, dict) and all(holds(event.get(name), value) for name, value in part.items())
    return event == part


def nd(*shape):
    return {"format": "ND", "dtype": "FLOAT16", "shape": list(shape)}


@pytest.mark.parametrize(
    "part",
    [
        {"state": "began", "at": 0, "pid": 7, "rank": 3, "level": 1, "platform": 5},
        {"state": "ended", "clean": True},
        {"at": 110, "name": "fused", "members": ["a", "b"], "model_id": 5, "weight_bytes": 3, "total_bytes": 10},
        {"at": 130, "context_id": 6, "device_id": 2, "stream_id": 4, "task_id": 11, "request_id": 9},
        {"kernel_name": "k", "compute": {"op_type": "Op", "mix_block_num": 16, "hf32": True, "attr_hash": "99"}},
        {"compute": {"inputs": [nd(-1, n + 1) for n in range(6)]}},
        {"compute": {"outputs": [{"format": "NCHW", "dtype": "FLOAT", "shape": [3]}]}},
        {"at": 220, "hccl": {"name": "Memcpy", "remote_rank": 1, "bytes": 64, "link": "HCCS", "data_type": "FP32"}},
        {"at": 200, "type": "hccl_op", "group": "g", "count": 32, "relay": False, "retry": True, "algorithm": "RING"},
        {"at": 300, "memcpy": {"bytes": 10, "direction": "host_to_device"}},
        {"at": 400, "compute": {"block_num": 5, "mix_block_num": 10}},
        {"at": 500, "compute": {"grid_dim": [1, 2, 3], "block_dim": [4, 5, 6]}},
        {"at": 600, "model_id": 12, "compute": {"op_name": "in graph", "dynamic": False, "inputs": [nd(2)]}},
        {"at": 601, "model_id": 12, "compute": {"op_type": "Mul", "inputs": [nd(2)]}},
    ],
)
def test_every_record_kind_reads_back(events, part):
    assert sum(holds(event, part) for event in events) == 1, events


def test_names_trail_records_until_they_are_flushed(tmp_path):
    capture = CaptureWriter(tmp_path / "c")
    data = tmp_path / "c" / "host" / "data"
    capture.add(*[r.span(r.LAUNCH, T, T + 1, "Add")] * 2)
    capture.flush()
    assert {path.name: path.stat().st_size for path in data.iterdir()} == {"aging.api_event.data.slice_0": 80}
    capture.flush_names()
    assert (data / "unaging.additional.hash_dic.slice_0").read_text() == f"{r.name_id('Add')}:Add\n"
    assert (data / "unaging.additional.type_info_dic.slice_0").read_text() == "10000_5:launch\n"
    assert not (data.parent / "end_info").exists()


def test_slices_roll_over_whole_and_only_the_oldest_aging_ones_go(tmp_path):
    folder = SliceFolder(tmp_path / "data", slice_bytes=100, storage_limit=800)
    for name, records in (("unaging.a", 3), ("aging.b", 13)):
        for _ in range(records):
            folder.add(name, b"x" * 40)
    folder.flush()
    closed = ("unaging.a.slice_0", "aging.b.slice_2", "aging.b.slice_3")
    assert {path.name: path.read_text() for path in (tmp_path / "data").iterdir()} == {
        **dict.fromkeys(closed, "x" * 120),
        **{f"{name}.done": "filesize:120\n" for name in closed},
        "aging.b.slice_4": "x" * 40,
    }
