"""Large dumps for the graph benchmark: `python graph_shapes.py SHAPE SIZE PATH` writes one."""

import itertools
import json
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cannstream.graphs.model import Graph, Node, Payload, Port, TensorDesc
from cannstream.graphs.reading.writer import escaped, lines_of
from support.dumps import dump_text, json_of, op_of

HALF, FULL = TensorDesc("FLOAT16", (8, 512, 1024)), TensorDesc("FLOAT", (8, 512, 1024))
ROWS = TensorDesc("FLOAT", (8, 512, 1))
_numbers = itertools.count()


def add(graph, kind, *inputs, gives=HALF, name=None, **attrs):
    """A node of a compute graph; with `gives=None`, of an execute graph."""
    node = Node(name or f"{kind}_{next(_numbers)}", kind, inputs, attrs=attrs)
    if gives:
        node.input_tensors, node.output_tensors = [port.tensor for port in inputs], [gives]
    return Port(graph.add(node))


def kernel(graph, kind, *inputs, **attrs):
    return add(graph, kind, *inputs, gives=None, **attrs)


def weight(graph, tensor=HALF):
    return add(graph, "Const", gives=tensor, value=Payload(tensor, b""))


def inner_graph(owner, name):
    owner.node.add_subgraph(graph := Graph(f"{owner.node.name}_{name}"))
    return graph


def repeated(step, count):
    """A compute graph of `count` steps, each of which reads the one before."""
    root = Graph("root")
    value = start = add(root, "Data", index=0)
    for _ in range(count):
        value = step(root, value, start)
    add(root, "NetOutput", value)
    return root


def chain(nodes):
    kinds = itertools.cycle(["Abs", "Relu", "Tanh", "Sigmoid"])
    return repeated(lambda root, value, start: add(root, next(kinds), value), nodes)


def ladder(nodes):
    return repeated(lambda root, value, start: add(root, "Add", value, add(root, "Relu", value)), nodes // 2)


def fan(nodes):
    root = Graph("root")
    shared = weight(root)
    arms = [add(root, "Mul", add(root, "Data", index=index), shared) for index in range(nodes // 3)]
    add(root, "NetOutput", *arms, *(add(root, "Cast", shared, gives=FULL, dst_type=0) for _ in arms))
    return root


def transformer(nodes):
    """With as many attributes as a dump of the Build stage has, some of them each node's own."""

    def layer(root, value, mask):
        wide = add(root, "Cast", value, gives=FULL, dst_type=0)
        mean = add(root, "ReduceMeanD", add(root, "Square", wide, gives=FULL), gives=ROWS, axes=(2,), keep_dims=True)
        normal = add(root, "Cast", add(root, "Mul", wide, add(root, "Rsqrt", mean, gives=ROWS), gives=FULL), dst_type=1)
        up = add(root, "MatMul", normal, add(root, "Cast", weight(root, FULL), dst_type=1))
        scores = add(root, "SoftmaxV2", add(root, "Add", up, mask))
        return add(root, "Add", value, add(root, "MatMul", add(root, "Gelu", scores), weight(root)))

    root = repeated(layer, nodes // 15)
    common = {f"_setting_{number}": (number, False, "AIcoreEngine", (0, 1))[number % 4] for number in range(30)}
    for node in root.nodes:
        node.attrs |= common | {"_datadump_original_op_names": (node.name,), "_kernelname": f"te_{node.name}"}
        origin = {"origin_format": "ND", "origin_shape": HALF.shape, "_datadump_origin_name": node.name}
        node.output_tensors = [TensorDesc(tensor.dtype, tensor.shape, attrs=origin) for tensor in node.output_tensors]
        node.input_tensors = [port.tensor for port in node.inputs]
    return root


def branches(nodes):
    def choice(root, value, condition):
        chosen = add(root, "If", condition, value)
        for name, kind in (("then", "Relu"), ("else", "Abs")):
            graph = inner_graph(chosen, name)
            add(graph, "NetOutput", add(graph, "Tanh", add(graph, kind, add(graph, "Data", _parent_node_index=1))))
        return chosen

    return repeated(choice, nodes // 9)


def execute_graph(step, count):
    root = Graph("root")
    init, main, deinit = (kernel(root, kind, name=kind) for kind in ("Init", "Main", "DeInit"))
    main.node.add_input(init)
    graph = inner_graph(init, "graph")
    kernel(graph, "InnerNetOutput", kernel(graph, "CreateL1Allocator", kernel(graph, "Const")))
    graph = inner_graph(main, "graph")
    inner_graph(deinit, "graph")
    value, allocator = kernel(graph, "Data", index=0), kernel(graph, "InnerData", index=0)
    for _ in range(count):
        value = step(graph, value, allocator)
    kernel(graph, "NetOutput", value)
    return root


def launch(graph, value, allocator):
    """Nine kernels, of which three could move to Init."""
    tiling = kernel(
        graph, "Tiling", kernel(graph, "TilingParse", kernel(graph, "Const"), kernel(graph, "Const")), value
    )
    size = kernel(graph, "CalcTensorSizeFromShape", kernel(graph, "InferShape", value))
    memory = kernel(graph, "AllocMemHbm", allocator, size)
    launched = kernel(graph, "LaunchKernelWithHandle", tiling, value, memory)
    kernel(graph, "FreeMemory", memory, ReleaseResourceIndex=0).node.add_control(launched.node)
    return launched


def execute_launches(nodes):
    return execute_graph(launch, nodes // 9)


def execute_branches(nodes):
    def choice(main, value, allocator):
        chosen = kernel(main, "If", value, allocator)
        frame = inner_graph(chosen, "CondGraph")
        switch = kernel(frame, "SwitchNotify", kernel(frame, "InnerData", index=0), _request_watcher=True)
        kernel(frame, "WatcherPlaceholder", switch)
        wait = kernel(frame, "WaitAnyone").node
        for number, name in enumerate(("then_graph", "else_graph"), 1):
            done = kernel(frame, "BranchDone", branch=number).node
            done.add_control(kernel(frame, "BranchPivot", Port(switch.node, number), branch=number).node)
            wait.add_control(done)
            graph = inner_graph(chosen, name)
            kernel(graph, "InnerNetOutput", launch(graph, *(kernel(graph, "InnerData", index=i) for i in (0, 1))))
        return chosen

    return execute_graph(choice, nodes // 33)


SHAPES = {
    make.__name__: make for make in (chain, ladder, fan, transformer, branches, execute_launches, execute_branches)
}


def write_payloads(path, total_bytes, count, *, is_json):
    """A chain of products with `count` weights of random bytes, each unlike the others."""

    def spelled(data):
        return (json.dumps(escaped(data))[1:-1] if is_json else escaped(data)).encode()

    sample = random.Random(0).randbytes(1 << 16)
    size = max(8, round(total_bytes / count * len(sample) / len(spelled(sample))))
    whole_samples, rest = divmod(size - 8, len(sample))
    pieces = [spelled(sample)] * whole_samples + [spelled(sample[:rest])]
    tensor = TensorDesc("INT8", (size,))

    def product(root, value, start):
        return add(root, "MatMul", value, add(root, "Const", gives=tensor, value=Payload(tensor, b"", b"WEIGHT")))

    with path.open("wb") as file:
        file.write(b'{"graph": [{"name": "root", "op": [' if is_json else b'graph {\n  name: "root"\n')
        for number, node in enumerate(repeated(product, count).nodes):
            op = op_of(node)
            text = "," * bool(number) + json.dumps(json_of(op)) if is_json else "".join(lines_of({"op": op}, "  "))
            before, is_weight, after = text.encode().partition(b"WEIGHT")
            file.writelines([before, spelled(number.to_bytes(8)), *pieces, after] if is_weight else [before])
        file.write(b"]}]}" if is_json else b"}\n")


if __name__ == "__main__":
    shape, size, path = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    if shape in SHAPES:
        path.write_bytes(dump_text(SHAPES[shape](size)))
    else:
        # The shape is a number of weights, and the size their bytes in all.
        write_payloads(path, size, int(shape), is_json=path.suffix == ".json")
