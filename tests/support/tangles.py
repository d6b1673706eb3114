"""Random captures that are far more tangled than any real one, and random ways for their bytes to arrive."""

import shutil

from cannstream.demo import records as r
from cannstream.demo.records import ApiLevel, Core, TaskType, TensorSpec
from cannstream.demo.writer import CaptureWriter, Origin, Process
from support import more_records

START = Origin().stamp
_NAMES = ["Add", "Mul", "LcclSum", "hcom_allReduce_", '100% "odd"\\', "算子"]
_SPAN_TYPES = [r.acl_call("aclnnAdd"), r.acl_call("aclrtSynchronizeStream"), r.MODEL_EXECUTE, r.KERNEL_LAUNCH]
_SPAN_TYPES += [r.LAUNCH] * 5 + [r.STEP_INFO] + [r.MASTER] * 3 + [r.SLAVE]


def write_tangle(path, rng, length=None):
    length = length or rng.choice([40, 150, 600])
    process = Process(
        platform=rng.choice([5, 5, 5, 15]), driver=rng.choice([467992] * 3 + [1]), level=rng.choice([1, 1, 0])
    )
    with CaptureWriter(path, process, slice_bytes=rng.choice([700, 5000, 1 << 20])) as capture:
        for _ in range(rng.randrange(30, 250)):
            capture.add(
                *_records(rng, START + 1 + rng.randrange(length), rng.choice([1, 1, 2])), aging=rng.random() < 0.8
            )
    return length


def _records(rng, at, thread):
    name, group, stream = rng.choice(_NAMES), rng.choice("ab"), rng.choice([1, 1, 2])
    tensors = [TensorSpec((rng.randrange(1, 4),)) for _ in range(rng.choice([1, 2, 7]))]
    common = {"thread": thread}
    choice = rng.random()
    if choice < 0.35:
        kind, end = rng.choice(_SPAN_TYPES), at + rng.choice([0, 1, 2, 3, 5, 8, 13, 40])
        if kind is r.MODEL_EXECUTE:
            return [
                r.edge(kind, stamp, at % 3, request=at % 2, **common) for stamp in (at, end)[: rng.choice([2, 2, 1])]
            ]
        return [r.span(kind, at, end, name, **common)]
    if choice < 0.62:
        kind, blocks = rng.choice(list(TaskType)), rng.choice([b"", b"", more_records.blocks_extension(8, 2)])
        batch = rng.choice([0, 1, 0xFFFF]) if kind is TaskType.FLIP_TASK else 0
        kernel = rng.choice([0, name])
        return [
            r.task_track(
                at, kind, rng.randrange(5), stream=stream, batch=batch, kernel=kernel, extension=blocks, **common
            )
        ]
    first = rng.randrange(3)
    graph = {"stream": stream, "model": rng.randrange(2), "inputs": tensors[:3], "variable": rng.random() < 0.5}
    details = [
        r.node_basic_info(at, name, name, rng.choice(list(Core)), blocks=rng.randrange(9), **common),
        more_records.node_attr_info(at, name, rng.randrange(3), **common),
        r.tensor_info(at, name, tensors, tensors[:1], **common),
        r.context_id_info(at, name, rng.sample(range(4), rng.randrange(4)), **common),
        r.context_id_info(at, name, [first, first + rng.randrange(3)], level=ApiLevel.HCCL, **common),
        r.hccl_info(
            at, name, group, context=rng.choice([r.NONE, 0, 1, 2]), rank=rng.randrange(2), size=at % 7, **common
        ),
        r.hccl_op_info(at, group, rng.randrange(3), **common),
        r.fusion_op_info(at, name, _NAMES[:2], **common),
        r.memcpy_info(at, rng.choice([5, 25]), 1, most=10, **common),
        more_records.capture_stream_info(at, rng.randrange(2), stream, **common),
        more_records.capture_op_info(at, name, name, rng.randrange(5), **graph, **common),
    ]
    return [rng.choice(details)]


def arrive(source, target, rng, pieces=30, in_order=True):
    """Copy a finished capture in random pieces, cut anywhere. Yields once it is there, and after each piece."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.slice_*", "end_info*"))
    queues = {}
    slices = [path for path in source.glob("*/data/*") if path.name[-1].isdigit()]
    total = sum(path.stat().st_size for path in slices)
    for path in sorted(slices, key=lambda path: (int(path.name.rsplit("_", 1)[1]), path.name)):
        data = path.read_bytes()
        cuts = sorted(rng.randrange(len(data) + 1) for _ in range(1 + pieces * len(data) // total))
        queue = queues.setdefault(path.stem if in_order else path.name, [])
        queue += [(path, data[start:end]) for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        if (done := path.with_name(path.name + ".done")).exists():
            queue.append((done, done.read_bytes()))
    # Some files run far ahead of others.
    weights = {name: rng.choice([1, 5, 25]) for name in queues}
    yield
    while queues:
        (stream,) = rng.choices(list(queues), [weights[name] for name in queues])
        path, data = queues[stream].pop(0)
        with (target / path.relative_to(source)).open("ab") as file:
            file.write(data)
        if not queues[stream]:
            del queues[stream]
        yield
    for marker in (source / "host").glob("end_info*"):
        shutil.copy(marker, target / "host")
