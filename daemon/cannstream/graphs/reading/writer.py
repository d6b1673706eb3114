"""Writes a graph as `ge_proto` text, laid out as the Graph Engine does."""

from collections.abc import Iterator, Mapping
from typing import Any

from cannstream.graphs.model import Graph, Node, TensorDesc

# A protobuf message: a list is a repeated field, and a `str` a bare word.
Message = dict[str, Any]

_SPELLINGS = [chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}" for byte in range(256)]
for _plain, _letter in zip(b"\n\r\t\"'\\", "nrt\"'\\", strict=True):
    _SPELLINGS[_plain] = "\\" + _letter


class DumpWriter:
    """Spells a graph whose attributes are integers or lists of names, as the demo's are."""

    def text_of(self, root: Graph) -> bytes:
        return "".join(lines_of(self.model_of(root))).encode()

    def model_of(self, root: Graph) -> Message:
        return {"graph": [self.graph_of(graph) for graph in root.graphs()]}

    def graph_of(self, graph: Graph) -> Message:
        ops = [self.op_of(node) for node in graph.nodes]
        return {"name": graph.name.encode(), "op": ops, "attr": self.entries_of(graph.attrs)}

    def op_of(self, node: Node) -> Message:
        inputs = [f"{port.node.name}:{port.output}" if port else "" for port in node.inputs]
        inputs += [f"{before.name}:-1" for before in node.controls]
        return {
            "name": node.name.encode(),
            "type": node.type.encode(),
            "input": [edge.encode() for edge in inputs],
            "attr": self.entries_of(node.attrs),
            "input_desc": [self.descriptor_of(tensor) for tensor in node.input_tensors],
            "output_desc": [self.descriptor_of(tensor) for tensor in node.output_tensors],
            "subgraph_name": [graph.name.encode() if graph else b"" for graph in node.subgraphs],
        }

    def descriptor_of(self, tensor: TensorDesc) -> Message:
        return {
            "dtype": f"DT_{tensor.dtype}",
            "shape": {"dim": list(tensor.shape)},
            "layout": tensor.layout.encode(),
            "attr": self.entries_of(tensor.attrs),
        }

    def entries_of(self, attrs: Mapping[str, Any]) -> list[Message]:
        return [{"key": key.encode(), "value": self.attribute_of(value)} for key, value in attrs.items()]

    def attribute_of(self, value: Any) -> Message:
        return {"i": value} if isinstance(value, int) else {"list": {"s": [name.encode() for name in value]}}


def lines_of(message: Message, indent: str = "") -> Iterator[str]:
    for name, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                yield f"{indent}{name} {{\n{''.join(lines_of(value, indent + '  '))}{indent}}}\n"
            elif isinstance(value, bytes):
                yield f'{indent}{name}: "{escaped(value)}"\n'
            else:
                yield f"{indent}{name}: {str(value).lower() if isinstance(value, bool) else value}\n"


def escaped(data: bytes) -> str:
    return data.decode("latin-1").translate(_SPELLINGS)
