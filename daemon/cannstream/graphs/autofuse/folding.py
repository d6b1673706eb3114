"""Constant folding in NumPy, for the common operators on small values that are in the dump."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cannstream.graphs.kinds import CONSTANTS, KEEP, VIEWS, open_graphs
from cannstream.graphs.model import Graph, Node, Payload, Port

# In any other layout, the stored axes are not those that an operator's attributes speak of.
PLAIN_LAYOUTS = frozenset({"", "ND", "NCHW", "NHWC", "HWCN", "CHWN", "NCDHW", "NDHWC", "DHWCN", "DHWNC", "NCL"})
Array = NDArray[Any]

# Shapes, axes and scales are far below this, and weights need not be computed to be known as constant.
MAX_ELEMENTS = 4096
DTYPES = {
    "BOOL": "?",
    "FLOAT16": "<f2",
    "FLOAT": "<f4",
    "DOUBLE": "<f8",
    **{f"INT{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
}

_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": np.abs,
    "Exp": np.exp,
    "Identity": np.asarray,
    "LogicalNot": np.logical_not,
    "Neg": np.negative,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: np.maximum(x, 0),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sqrt": np.sqrt,
    "Square": np.square,
    "Tanh": np.tanh,
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "AddV2": np.add,
    "Equal": np.equal,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Greater": np.greater,
    "Less": np.less,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "RealDiv": np.true_divide,
    "Sub": np.subtract,
}
_REDUCES: dict[str, Callable[..., Array]] = {
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
}
KERNELS = frozenset({*_UNARY, *_BINARY, *_REDUCES, *VIEWS, "Cast", "ConcatV2", "Fill", "Pack", "Transpose"})


def fold_constants(root: Graph) -> None:
    """Each operator that becomes a constant keeps its name."""
    for graph in open_graphs(root):
        ordered = graph.ordered()
        # Whatever is computed from a constant that waits for something must wait too.
        waiting = {node for node in ordered if node.controls}
        for node in ordered:
            if (result := _result(node)) is None:
                continue
            tensor, sources = node.output_tensor(), node.producers()
            value = Payload.of(tensor, result.tobytes())
            constant = graph.add(Node(node.name, "Const", output_tensors=[tensor], attrs={"value": value}))
            for before in [*node.controls, *(source for source in sources if source in waiting)]:
                constant.add_control(before)
                waiting.add(constant)
            graph.replace(node, constant)
            for source in sources:
                if not source.use_count and not source.followers:
                    graph.remove(source)


def _result(node: Node) -> Array | None:
    if node.type not in KERNELS or KEEP in node.attrs or len(node.output_tensors) != 1:
        return None
    values = []
    for slot, port in enumerate(node.inputs):
        value = value_of(port)
        if port is None or value is None or node.input_tensor(slot).dtype not in (port.tensor.dtype, "UNDEFINED"):
            return None
        values.append(value)
    if any(tensor.layout not in PLAIN_LAYOUTS for tensor in (*node.input_tensors, *node.output_tensors)):
        return None
    return _evaluate(node, values)


def value_of(port: Port | None) -> Array | None:
    """None unless it is a small constant whose value is in the dump."""
    payload = port.node.attrs.get("value") if port and port.node.type in CONSTANTS else None
    if not isinstance(payload, Payload) or payload.data is None:
        return None
    tensor = payload.tensor
    if tensor.dtype not in DTYPES or len(payload.data) != tensor.bytes or not _is_small(tensor.shape):
        return None
    return np.frombuffer(payload.data, DTYPES[tensor.dtype]).reshape(tensor.shape)


def _is_small(shape: tuple[int, ...]) -> bool:
    return len(shape) <= 8 and min(shape, default=0) >= 0 and prod(size or 1 for size in shape) <= MAX_ELEMENTS


def _evaluate(node: Node, values: list[Array]) -> Array | None:
    """None if the result would be large, or is not what the node's descriptor says."""
    tensor = node.output_tensor()
    if tensor.dtype not in DTYPES or not _is_small(tensor.shape):
        return None
    try:
        with np.errstate(all="ignore"):
            result = _compute(node, values)
            if result is None or np.shape(result) != tensor.shape:
                return None
            return np.asarray(result).astype(DTYPES[tensor.dtype])
    except (ValueError, TypeError, IndexError, OverflowError):
        # Inputs or attributes that the operator does not take.
        return None


def _compute(node: Node, values: list[Array]) -> Array | None:
    tensor = node.output_tensor()
    match node.type, values:
        case kind, [x] if kind in _UNARY:
            return _UNARY[kind](x)
        case kind, [x, y] if kind in _BINARY and np.broadcast_shapes(x.shape, y.shape) == tensor.shape:
            return _BINARY[kind](x, y)
        case kind, [x, axes] if kind in _REDUCES and axes.size:
            return _REDUCES[kind](x, axis=tuple(axes.ravel().tolist()), keepdims=bool(node.attrs.get("keep_dims")))
        case kind, [x, *_] if kind in VIEWS:
            return x.reshape(tensor.shape)
        case "Cast", [x]:
            return _clipped(x, np.dtype(DTYPES[tensor.dtype]))
        case "Fill", [_, x] if x.size == 1:
            return np.full(tensor.shape, x.ravel()[0])
        case "Transpose", [x, order]:
            return x.transpose(order.tolist())
        case "ConcatV2", [*parts, axis] if sum(part.size for part in parts) <= MAX_ELEMENTS:
            return np.concatenate(parts, axis.item())
        case "Pack", parts if sum(part.size for part in parts) <= MAX_ELEMENTS:
            return np.stack(parts, node.attrs.get("axis", 0))
    return None


def _clipped(x: Array, dtype: np.dtype[Any]) -> Array:
    """With `ge.is_weight_clip`, the compiler keeps a constant within the range of a narrower float."""
    if x.dtype.kind == dtype.kind == "f" and dtype.itemsize < x.dtype.itemsize:
        return np.asarray(np.clip(x, np.finfo(dtype).min, np.finfo(dtype).max))
    return x
