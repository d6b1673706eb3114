"""Small compute graphs: built by hand or at random, and run by a tiny interpreter."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np

from cannstream.graphs.model import Graph, Node, Payload, Port, TensorDesc

NUMPY = {"FLOAT": np.float32, "FLOAT16": np.float16, "INT64": np.int64, "INT32": np.int32, "BOOL": np.bool_}


class Builder:
    """Its methods return ports. An operator's output is like its first input unless it is told otherwise."""

    def __init__(self, name="graph", **attrs):
        self.graph, self._counts = Graph(name, attrs), Counter()
        self._prefix = "" if name == "graph" else f"{name}/"

    def add(self, kind, inputs, input_tensors, output_tensors, name=None, **attrs):
        self._counts[kind] += 1
        name = name or f"{self._prefix}{kind.lower()}{self._counts[kind]}"
        node = Node(name, kind, inputs, input_tensors=input_tensors, output_tensors=output_tensors, attrs=attrs)
        return Port(self.graph.add(node))

    def data(self, shape=(4, 8), dtype="FLOAT", layout="ND", **attrs):
        return self.add("Data", [], [], [TensorDesc(dtype, tuple(shape), layout)], **attrs)

    def const(self, value, dtype="FLOAT", *, dumped=True):
        array = np.asarray(value, NUMPY[dtype])
        tensor = TensorDesc(dtype, array.shape)
        return self.add("Const", [], [], [tensor], **({"value": Payload.of(tensor, array.tobytes())} if dumped else {}))

    def op(self, kind, *inputs, shape=None, dtype=None, layout=None, takes=None, outputs=1, **attrs):
        """`takes` is the data type that it expects of all its inputs."""
        tensors = [replace(port.tensor, dtype=takes or port.tensor.dtype) for port in inputs]
        first = tensors[0]
        output = TensorDesc(
            dtype or first.dtype, first.shape if shape is None else tuple(shape), layout or first.layout
        )
        return self.add(kind, inputs, tensors, [output] * outputs, **attrs)

    def chain(self, port, *kinds):
        for kind in kinds:
            port = self.op(kind, port)
        return port

    def reshape(self, port, shape):
        return self.op("Reshape", port, self.const(shape, "INT64"), shape=shape)

    def reduce(self, port, kind="ReduceSum"):
        return self.op(kind, port, self.const([-1], "INT64"), shape=(*port.tensor.shape[:-1], 1), keep_dims=True)

    def branch(self, condition, port, *bodies):
        """An If whose branches are functions of a builder and its one input."""
        result = self.add("If", [condition, port], [condition.tensor, port.tensor], [port.tensor])
        for index, body in enumerate(bodies):
            inner = Builder(f"{result.node.name}_{index}")
            value = inner.data(port.tensor.shape, port.tensor.dtype, _parent_node_index=1)
            result.node.add_subgraph(inner.finish(body(inner, value), takes=port.tensor.dtype))
        return result

    def finish(self, *ports, takes=None):
        self.op("NetOutput", *ports, takes=takes, outputs=0)
        return self.graph


def types(graph):
    return Counter(node.type for node in graph.nodes)


def snapshot(root):
    """All that a transformation could change."""
    return {
        (node.graph.name, node.name): (
            node.type,
            [port and (port.node.name, port.output) for port in node.inputs],
            sorted(before.name for before in node.controls),
            list(node.input_tensors),
            list(node.output_tensors),
            dict(node.attrs),
        )
        for node in root.all_nodes()
    }


def random_graph(seed, size=30):
    rng, build = random.Random(seed), Builder()
    pool = [build.data((2, 3), rng.choice(["FLOAT", "FLOAT16"])) for _ in range(rng.randint(1, 3))]
    _grow(rng, build, pool, size, build.data((), "BOOL"))
    return build.finish(*[port for port in pool if not port.node.use_count or rng.random() < 0.05])


def _grow(rng, build, pool, size, condition=None):
    """Add values of shape [2, 3] to the pool, and return the last."""
    for _ in range(size):
        x, y = rng.choice(pool[-4:]), rng.choice(pool)
        takes = rng.choice([x.tensor.dtype] * 4 + ["FLOAT", "FLOAT16"])
        match rng.randrange(14):
            case 0 | 1:
                new = build.op(rng.choice(["Abs", "Neg", "Relu", "Tanh"]), x, takes=takes)
            case 2 | 3 | 4:
                kind = rng.choice(["Add", "Sub", "Mul", "Maximum"])
                new = build.op(kind, x, y, takes=takes)
                if rng.random() < 0.4:
                    pool.append(build.op(kind, *rng.choice([(x, y), (x, y), (y, x)]), takes=takes))
            case 5:
                new = build.op("Cast", x, dtype=rng.choice(["FLOAT", "FLOAT16"]))
            case 6:
                pool.append(build.const([[rng.uniform(-1, 1) for _ in range(3)] for _ in range(2)]))
                new = build.op(rng.choice(["Add", "Sub", "Mul"]), pool[-1], rng.choice(pool[-3:]), takes=takes)
            case 7:
                new = build.reshape(build.op("Neg", build.op("Reshape", x, shape=(3, 2))), (2, 3))
            case 8:
                new = build.op("Sub", y, build.reduce(x, rng.choice(["ReduceSum", "ReduceMax"])), takes=takes)
            case 9:
                new = build.op("Exp", build.op("Tanh", x))
            case 10:
                new = build.reshape(build.op("Transpose", x, build.const([1, 0], "INT64"), shape=(3, 2)), (2, 3))
            case 11 if condition and rng.random() < 0.5:
                new = build.branch(condition, x, *[lambda inner, value: _grow(rng, inner, [value], 5)] * 2)
            case _:
                new = build.op("SoftmaxV2", x, takes=takes)
        if rng.random() < 0.1:
            new.node.add_control(rng.choice(pool).node)
        pool.append(new)
    return pool[-1]


def run(root, seed):
    """The outputs for seeded inputs. An edge converts its value to the type that the reader expects."""
    rng = np.random.default_rng(seed)
    feeds = {}
    for node in sorted((node for node in root.nodes if node.type == "Data"), key=lambda node: node.name):
        tensor = node.output_tensor()
        values = np.asarray(rng.uniform(-1, 1, tensor.shape))
        feeds[node.name] = values > 0 if tensor.dtype == "BOOL" else values.astype(NUMPY[tensor.dtype])
    return _run(root, feeds)


def _run(graph, feeds):
    values, outputs = {}, None
    for node in graph.ordered():
        given = [values[port].astype(NUMPY[node.input_tensors[slot].dtype]) for slot, port in enumerate(node.inputs)]
        if node.type == "NetOutput":
            outputs, results = given, []
        elif node.type == "Data":
            results = [feeds[node.attrs.get("_parent_node_index", node.name)]]
        elif node.subgraphs:
            results = _run(node.subgraphs[1 if node.type == "If" and not given[0] else 0], given)
        else:
            results = [_apply(node, *given)]
        for index, (result, tensor) in enumerate(zip(results, node.output_tensors, strict=True)):
            assert np.shape(result) == tensor.shape, node
            values[Port(node, index)] = np.asarray(result).astype(NUMPY[tensor.dtype])
    return outputs


def _apply(node, a=None, b=None):
    def constant():
        payload = node.attrs["value"]
        return np.ndarray(payload.tensor.shape, NUMPY[payload.tensor.dtype], payload.data)

    return {
        "Abs": lambda: np.where(a < 0, -a, a),
        "Add": lambda: a + b,
        "Cast": lambda: a,
        "Const": constant,
        "Exp": lambda: np.exp(a),
        "Maximum": lambda: np.where(a > b, a, b),
        "Mul": lambda: a * b,
        "Neg": lambda: 0 - a,
        "ReduceMax": lambda: a.max(int(b[0]), keepdims=True),
        "ReduceSum": lambda: a.sum(int(b[0]), keepdims=True),
        "Relu": lambda: a * (a > 0),
        "Reshape": lambda: a.reshape(node.output_tensor().shape if b is None else tuple(b)),
        "SoftmaxV2": lambda: (powers := np.exp(a - a.max())) / powers.sum(),
        "Sub": lambda: a - b,
        "Tanh": lambda: np.tanh(a),
        "Transpose": lambda: np.einsum(a, [0, 1], b.tolist()),
    }[node.type]()
