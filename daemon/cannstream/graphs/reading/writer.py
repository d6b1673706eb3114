"""Writes a graph as `ge_proto` text, laid out as the Graph Engine does."""

from collections.abc import Iterator, Mapping
from typing import Any

from cannstream.graphs.model import Graph, Node, Payload, TensorDesc
from cannstream.graphs.reading.schema import NamedAttrs

# A protobuf message: a list is a repeated field, and a `str` a bare word.
Message = dict[str, Any]

_SPELLINGS = [chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}" for byte in range(256)]
for _plain, _letter in zip(b"\n\r\t\"'\\", "nrt\"'\\", strict=True):
    _SPELLINGS[_plain] = "\\" + _letter


def dump_text(root: Graph) -> bytes:
    """A payload whose data was not kept is written without any."""
    return "".join(lines_of(model_of(root))).encode()


def model_of(root: Graph) -> Message:
    return {
        "graph": [
            {"name": graph.name.encode(), "op": [op_of(node) for node in graph.nodes], "attr": _entries(graph.attrs)}
            for graph in root.graphs()
        ]
    }


def op_of(node: Node) -> Message:
    inputs = [f"{port.node.name}:{port.output}" if port else "" for port in node.inputs]
    inputs += [f"{before.name}:-1" for before in node.controls]
    return {
        "name": node.name.encode(),
        "type": node.type.encode(),
        "input": [edge.encode() for edge in inputs],
        "attr": _entries(node.attrs),
        "input_desc": [_descriptor(tensor) for tensor in node.input_tensors],
        "output_desc": [_descriptor(tensor) for tensor in node.output_tensors],
        "subgraph_name": [graph.name.encode() if graph else b"" for graph in node.subgraphs],
    }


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


def _descriptor(tensor: TensorDesc) -> Message:
    return {
        "dtype": f"DT_{tensor.dtype}",
        "shape": {"dim": list(tensor.shape)},
        "layout": tensor.layout.encode(),
        "attr": _entries(tensor.attrs),
    }


def _entries(attrs: Mapping[str, Any]) -> list[Message]:
    return [{"key": key.encode(), "value": _attribute(value)} for key, value in attrs.items()]


def _attribute(value: Any) -> Message:
    if value is None:
        return {}
    if isinstance(value, NamedAttrs):
        return {"func": _single(value)[1]}
    if not isinstance(value, tuple | list):
        return dict([_single(value)])
    if value and all(type(row) in (tuple, list) for row in value):
        if all(isinstance(number, int) for row in value for number in row):
            return {"list_list_int": {"list_list_i": [{"list_i": list(row)} for row in value]}}
        return {"list_list_float": {"list_list_f": [{"list_f": list(row)} for row in value]}}
    fields: Message = {}
    for name, item in map(_single, value):
        fields.setdefault(name, []).append(item)
    if len(fields) > 1:
        raise TypeError(f"a list holds values of one type, not {value!r}")
    return {"list": fields}


def _single(value: Any) -> tuple[str, Any]:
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
            return "na", {"name": value.name.encode(), "attr": _entries(dict(value.attrs))}
        case TensorDesc():
            return "td", _descriptor(value)
        case Payload():
            return "t", {"desc": _descriptor(value.tensor), "data": value.data or []}
    raise TypeError(f"a dump has no attribute like {value!r}")
