"""The vocabulary of kernel graphs.

A tensor's `shape` holds its repeats, and its attribute `strides` the step of each axis in elements, None if unknown.
A size below -2 is a symbol: unknown, but equal wherever it appears. A node's attribute `origin` names its operator.
"""

from cannstream.graphs.model import Node, TensorDesc

Repeats = tuple[int, ...]
Strides = tuple[int | None, ...]

UNRANKED: Repeats = (-2,)
BUFFERS = frozenset({"Data", "Buffer", "Output"})
REDUCES = frozenset({"Sum", "Mean", "Max", "Min", "Prod"})


def dense_strides(repeats: Repeats) -> Strides:
    strides: list[int | None] = []
    step: int | None = 1
    for size in reversed(repeats):
        strides.append(0 if size == 1 else step)
        step = None if step is None or size < 0 else step * max(size, 1)
    return tuple(reversed(strides))


def tensor_of(dtype: str, repeats: Repeats, strides: Strides | None = None) -> TensorDesc:
    return TensorDesc(dtype, repeats, attrs={"strides": dense_strides(repeats) if strides is None else strides})


def strides_of(tensor: TensorDesc) -> Strides:
    strides: Strides = tensor.attrs["strides"]
    return strides


def source_of(node: Node) -> TensorDesc:
    """What its first input reads."""
    port = node.inputs[0]
    return port.tensor if port else tensor_of("UNDEFINED", UNRANKED)


def plain(repeats: Repeats) -> Repeats:
    """As a dump would write it, with -1 for each symbol."""
    return repeats if repeats == UNRANKED else tuple(max(size, -1) for size in repeats)
