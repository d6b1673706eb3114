"""Graph dumps for tests: in each format, of random graphs, and compared by all that they hold."""

import io
import json
import random

from cannstream.graphs.model import Graph, Node, Payload, Port, TensorDesc
from cannstream.graphs.reading import read_stream
from cannstream.graphs.reading.scalars import DTYPES
from cannstream.graphs.reading.schema import NamedAttrs
from cannstream.graphs.reading.writer import DumpWriter, escaped, lines_of


class FullWriter(DumpWriter):
    """Spells every kind of attribute. A payload whose data was not kept is written without any."""

    def attribute_of(self, value):
        if value is None:
            return {}
        if isinstance(value, NamedAttrs):
            return {"func": self._single(value)[1]}
        if not isinstance(value, tuple | list):
            return dict([self._single(value)])
        if value and all(type(row) in (tuple, list) for row in value):
            if all(isinstance(number, int) for row in value for number in row):
                return {"list_list_int": {"list_list_i": [{"list_i": list(row)} for row in value]}}
            return {"list_list_float": {"list_list_f": [{"list_f": list(row)} for row in value]}}
        fields = {}
        for name, item in map(self._single, value):
            fields.setdefault(name, []).append(item)
        if len(fields) > 1:
            raise TypeError(f"a list holds values of one type, not {value!r}")
        return {"list": fields}

    def _single(self, value):
        match value:
            case bool():
                return "b", value
            case int():
                return "i", value
            case float():
                return "f", value
            case str():
                return "s", value.encode()
            case NamedAttrs():
                return "na", {"name": value.name.encode(), "attr": self.entries_of(dict(value.attrs))}
            case TensorDesc():
                return "td", self.descriptor_of(value)
            case Payload():
                return "t", {"desc": self.descriptor_of(value.tensor), "data": value.data or []}
        raise TypeError(f"a dump has no attribute like {value!r}")


dump_text, model_of, op_of = FullWriter().text_of, FullWriter().model_of, FullWriter().op_of


def read(data, **options):
    return read_stream(io.BytesIO(data.encode() if isinstance(data, str) else data), **options)


def write_dump(folder, root, stage="Build"):
    path = folder / f"ge_proto_00000001_graph_1_{stage}.txt"
    path.write_bytes(dump_text(root))
    return path


def bare_text(root):
    """As torchair writes a graph."""
    return "".join(lines_of(model_of(root)["graph"][0])).encode()


def json_of(value, *, numbers=False, field=""):
    """A message of the writer's, as ATC has it."""
    match value:
        case dict():
            return {name: json_of(v, numbers=numbers, field=name) for name, v in value.items() if v != []} or None
        case list():
            return [json_of(item, numbers=numbers, field=field) for item in value]
        case bytes():
            return escaped(value) if field in ("s", "bt", "data") else value.decode()
        case float():
            return repr(value)
        case str() if numbers:
            return DTYPES.index(value.removeprefix("DT_"))
    return value


def dump_json(root, *, numbers=False, **layout):
    return json.dumps(json_of(model_of(root), numbers=numbers), **layout).encode()


def contents(root):
    """Equal for two graphs only if nothing tells them apart, not even the type of a number."""

    def spelled(value):
        match value:
            case TensorDesc():
                return value.dtype, value.shape, value.layout, spelled(value.attrs)
            case Payload():
                return spelled(value.tensor), value.data
            case dict():
                return {key: spelled(item) for key, item in value.items()}
            case tuple() | list():
                return [spelled(item) for item in value]
        return repr(value)

    def described(node):
        edges = [port and (port.node.name, port.output) for port in node.inputs], [n.name for n in node.controls]
        inner = [graph and graph.name for graph in node.subgraphs]
        return node.name, node.type, edges, inner, spelled([node.attrs, node.input_tensors, node.output_tensors])

    return [(graph.name, spelled(graph.attrs), [described(node) for node in graph.nodes]) for graph in root.graphs()]


def random_graph(seed, size=6, depth=2):
    """It means nothing, but has every kind of edge and attribute, and names that look like syntax."""
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices(["a", "/", ":0", "\\", '"', "'", "{", "}", "#", " ", "\n", "é", "图", "]"], k=4))

    def tensor():
        shape = tuple(rng.choices([-1, 0, 1, 7, 4096], k=rng.randrange(4)))
        return TensorDesc(rng.choice(DTYPES), shape, rng.choice(["ND", "NCHW"]), attrs(1) if rng.random() < 0.3 else {})

    def payload():
        data = bytes(rng.choices(b'\\\\""\'\0\n7{}\xff', k=rng.randint(1, 40)))
        return Payload.of(TensorDesc("UINT8", (len(data),)), data)

    def value():
        plain = [text, tensor, payload, rng.random, lambda: rng.randint(-(2**40), 9), lambda: rng.random() < 0.5]
        make = rng.choice([*plain, lambda: NamedAttrs(text(), tuple(attrs(1).items()))])
        rows = rng.choice([((1, -2), ()), ((0.5,),), None])
        return rng.choice([make, make, lambda: tuple(make() for _ in range(rng.randrange(3))), lambda: rows])()

    def attrs(most):
        return {text(): value() for _ in range(rng.randint(0, most))}

    def graph(name, depth):
        made = Graph(name, attrs(1))
        for number in range(rng.randint(1, size)):
            earlier = made.nodes
            ports = [None, *(Port(node, rng.randrange(3)) for node in earlier)]
            node = Node(f"{text()}{number}", "Op", rng.choices(ports, k=rng.randrange(3)), attrs=attrs(3))
            node.input_tensors += [tensor() for _ in range(rng.randrange(2))]
            node.output_tensors += [tensor() for _ in range(rng.randrange(2))]
            for before in rng.sample(earlier, min(len(earlier), rng.randrange(2))):
                node.add_control(before)
            for slot in range(2 if depth and rng.random() < 0.2 else 0):
                node.add_subgraph(graph(f"{name}/{number}.{slot}", depth - 1) if rng.random() < 0.8 else None)
            made.add(node)
        made.add(Node("output", "NetOutput", [Port(node)]))
        return made

    return graph("root", depth)
