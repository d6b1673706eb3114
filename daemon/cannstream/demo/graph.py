"""A small static graph with something for each of the advisor's rules: its dump, and a capture of it running."""

from pathlib import Path

from cannstream.demo import records
from cannstream.demo.records import Core, TaskType
from cannstream.demo.writer import CaptureWriter
from cannstream.graphs.kinds import is_launched
from cannstream.graphs.model import Graph, Node, Port, TensorDesc
from cannstream.graphs.reading.writer import DumpWriter

DUMP = "ge_proto_00000001_graph_1_Build.txt"
CAPTURE = "PROF_000001_20270115080000000_DEMOGRAPH"
RUNS = 200
FUSED, MEMBERS = "dense/MatMuldense/Relu", ("dense/MatMul", "dense/Relu")
_MODEL, _STREAM, _HOST_STREAM = 1, 2, 1

# Made-up nanoseconds on the device, for each task that runs. The If's other branch never does.
DURATIONS = {
    "weight/Cast": 92_000,
    "weight/TransData": 118_000,
    FUSED: 640_000,
    "gate/Mul": 41_000,
    "gate/Add": 43_000,
    "gate/Sigmoid": 52_000,
    "gate/Square": 38_000,
    "head/Softmax": 150_000,
    "head/Softmax__VECTORCORE__": 30_000,
    "top/Cast": 61_000,
    "top/ArgMax": 85_000,
    "sum/Cast": 59_000,
    "sum/Cumsum": 110_000,
    "keep/Sort": 240_000,
}
# The fused operator's output is cleared first.
CLEARING_NS = 9_000
# Each run is slower than the one before by this much for each task, over a cycle of five.
JITTER_NS = 500

_HALF, _FLOAT = TensorDesc("FLOAT16", (2048, 4096)), TensorDesc("FLOAT", (2048, 4096))
# The Graph Engine's numbers for `dst_type`.
_TO_FLOAT, _TO_HALF = 0, 1


def write(folder: Path, *, device_logs: bool = True) -> None:
    root = _graph()
    with CaptureWriter(folder / CAPTURE) as capture:
        tasks = _load(capture, root)
        _execute(capture, tasks, device_logs=device_logs)
    (folder / DUMP).write_bytes(DumpWriter().text_of(root))


def _add(graph: Graph, name: str, op_type: str, output: TensorDesc | None, *inputs: Node, **attrs: object) -> Node:
    ports = [Port(node) for node in inputs]
    given, made = [port.tensor for port in ports], [output] if output else []
    return graph.add(Node(name, op_type, ports, input_tensors=given, output_tensors=made, attrs=attrs))


def _graph() -> Graph:
    root = Graph("demo")
    tokens = _add(root, "tokens", "Data", _HALF, index=0)
    sampling = _add(root, "sampling", "Data", TensorDesc("BOOL"), index=1)
    weight = _add(root, "weight", "Const", TensorDesc("FLOAT", (4096, 4096)))
    weight = _add(root, "weight/Cast", "Cast", TensorDesc("FLOAT16", (4096, 4096)), weight, dst_type=_TO_HALF)
    weight = _add(
        root, "weight/TransData", "TransData", TensorDesc("FLOAT16", (256, 256, 16, 16), "FRACTAL_NZ"), weight
    )
    dense = _add(root, FUSED, "MatMulV2", _HALF, tokens, weight, _datadump_original_op_names=MEMBERS)
    gate = _add(root, "gate/Mul", "Mul", _HALF, dense, _add(root, "scale", "Const", TensorDesc("FLOAT16", (4096,))))
    gate = _add(root, "gate/Add", "Add", _HALF, gate, tokens)
    gate = _add(root, "gate/Square", "Square", _HALF, _add(root, "gate/Sigmoid", "Sigmoid", _HALF, gate))
    scores = _add(root, "head/Softmax", "SoftmaxV2", _HALF, gate)
    top = _add(root, "top/Cast", "Cast", _FLOAT, scores, dst_type=_TO_FLOAT)
    top = _add(root, "top/ArgMax", "ArgMaxD", TensorDesc("INT32", (2048,)), top)
    sums = _add(
        root, "sum/Cumsum", "CumsumD", _FLOAT, _add(root, "sum/Cast", "Cast", _FLOAT, scores, dst_type=_TO_FLOAT)
    )
    choice = _add(root, "choose", "If", _FLOAT, sampling, sums)
    choice.add_subgraph(_branch("sample", "Multinomial"))
    choice.add_subgraph(_branch("keep", "Sort"))
    _add(root, "output", "NetOutput", None, top, choice)
    return root


def _branch(name: str, op_type: str) -> Graph:
    branch = Graph(name)
    data = _add(branch, f"{name}/input", "Data", _FLOAT, _parent_node_index=1)
    output = _add(branch, f"{name}/output", "NetOutput", None, _add(branch, f"{name}/{op_type}", op_type, _FLOAT, data))
    output.input_tensors = [TensorDesc(_FLOAT.dtype, _FLOAT.shape, attrs={"_parent_node_index": 0})]
    return branch


def _load(capture: CaptureWriter, root: Graph) -> list[tuple[int | None, bool]]:
    """Launch each task once. Gives, by task id, how long it will run and whether it has a context."""
    tasks: list[tuple[int | None, bool]] = []
    began = at = capture.origin.stamp + 1_000_000

    def launch(name: str, op_type: str, duration_ns: int | None, *, is_mix: bool = False) -> None:
        nonlocal at
        at += 10_000
        kind, core = (TaskType.KERNEL_MIX_AIC, Core.MIX_AIC) if is_mix else (TaskType.KERNEL_AIVEC, Core.AI_VECTOR_CORE)
        capture.add(
            records.span(records.LAUNCH, at, at + 5_000, name),
            records.task_track(at + 2_000, kind, len(tasks), stream=_STREAM),
            records.node_basic_info(at + 5_000, name, op_type, core, blocks=24),
            *[records.context_id_info(at + 5_000, name, [0])] * is_mix,
            aging=False,
        )
        tasks.append((duration_ns, is_mix))

    for node in filter(is_launched, root.all_nodes()):
        if node.name == FUSED:
            launch(FUSED, "MemSet", CLEARING_NS)
        launch(node.name, node.type, DURATIONS.get(node.name), is_mix=node.name == FUSED)
        if (half := f"{node.name}__VECTORCORE__") in DURATIONS:
            launch(half, node.type, DURATIONS[half])
    capture.add(
        records.fusion_op_info(at + 8_000, FUSED, MEMBERS),
        records.edge(records.MODEL_LOAD, began, _MODEL),
        records.edge(records.MODEL_LOAD, at + 10_000, _MODEL),
        aging=False,
    )
    return tasks


def _execute(capture: CaptureWriter, tasks: list[tuple[int | None, bool]], *, device_logs: bool) -> None:
    for number in range(RUNS):
        at = capture.origin.stamp + (number + 1) * 4_000_000
        capture.add(
            records.edge(records.MODEL_EXECUTE, at, _MODEL, request=number + 1),
            records.task_track(at + 5_000, TaskType.MODEL_EXECUTE, number, stream=_HOST_STREAM),
            records.edge(records.MODEL_EXECUTE, at + 10_000, _MODEL, request=number + 1),
        )
        at += 20_000
        for task, (duration_ns, has_context) in enumerate(tasks):
            if duration_ns is None or not device_logs:
                continue
            end = at + duration_ns + number % 5 * JITTER_NS
            if has_context:
                capture.device().add(records.run(at, end, task, stream=_STREAM, context=0))
            margin = 500 * has_context
            capture.device().add(records.run(at - margin, end + margin, task, stream=_STREAM))
            at = end + 2_000
