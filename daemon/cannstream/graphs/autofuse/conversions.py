"""Findings on Casts and TransDatas that repeat or undo another."""

from collections import Counter
from collections.abc import Hashable, Iterator

from cannstream.events.text import counted
from cannstream.graphs.autofuse.preparation import described, is_marked
from cannstream.graphs.autofuse.savings import removal
from cannstream.graphs.finding import Finding
from cannstream.graphs.kinds import VIEWS
from cannstream.graphs.model import Graph, Node, Port, TensorDesc

# Bits of precision and of exponent, and whether there is a sign.
_NUMBERS = {
    "BOOL": (1, 0, False),
    **{f"INT{bits}": (bits - 1, 0, True) for bits in (4, 8, 16, 32, 64)},
    **{f"UINT{bits}": (bits, 0, False) for bits in (8, 16, 32, 64)},
    "FLOAT8_E4M3FN": (4, 4, True),
    "FLOAT8_E5M2": (3, 5, True),
    "FLOAT16": (11, 5, True),
    "BF16": (8, 8, True),
    "FLOAT": (24, 8, True),
    "DOUBLE": (53, 11, True),
}


def is_lossy(dtype: str, through: str) -> bool:
    """Whether some value may not survive the trip. With a type that is not known here, it may."""
    if dtype not in _NUMBERS or through not in _NUMBERS:
        return True
    return any(needed > had for needed, had in zip(_NUMBERS[dtype], _NUMBERS[through], strict=True))


def conversion_findings(graph: Graph) -> Iterator[Finding]:
    # What each view shows, and how many inputs read each tensor, directly or through views.
    behind: dict[Port, Port] = {}
    readers: Counter[Port] = Counter()
    sources: dict[Node, Port] = {}
    for node in graph.ordered():
        ports = [port and behind.get(port, port) for port in node.inputs]
        if ports and ports[0] and node.type in VIEWS and not node.controls:
            behind[Port(node)] = ports[0]
            del ports[0]
        elif ports and ports[0] and _is_conversion(node):
            sources[node] = ports[0]
        readers.update(port for port in ports if port)

    returns: dict[Node, list[Node]] = {}
    gone: set[Node] = set()
    for node, (first, _) in sources.items():
        if first in sources and first not in gone and _undoes(node, first):
            returns.setdefault(first, []).append(node)
            gone.add(node)
    for first, seconds in returns.items():
        nodes = [first, *seconds] if readers[Port(first)] == len(seconds) else seconds
        gone.update(nodes)
        yield _round_trip(first, nodes)

    firsts: dict[Hashable, Node] = {}
    repeats: dict[Node, list[Node]] = {}
    same: dict[Port, Port] = {}
    for node, source in sources.items():
        if node not in gone:
            first = firsts.setdefault(_identity(node, same.get(source, source)), node)
            if first is not node:
                repeats.setdefault(first, []).append(node)
                same[Port(node)] = Port(first)
    for first, nodes in repeats.items():
        yield _duplicate(first, sources[first], nodes)


def _ends(node: Node) -> tuple[TensorDesc, TensorDesc]:
    port = node.inputs[0]
    return port.tensor if port and not node.input_tensors else node.input_tensor(0), node.output_tensor()


def _forms(node: Node) -> tuple[str, str]:
    """What it converts from and to."""
    taken, given = _ends(node)
    return (taken.dtype, given.dtype) if node.type == "Cast" else (taken.layout, given.layout)


def _is_conversion(node: Node) -> bool:
    if node.type not in ("Cast", "TransData") or is_marked(node):
        return False
    return all(tensor.dtype != "UNDEFINED" for tensor in _ends(node))


def _undoes(second: Node, first: Node) -> bool:
    start, middle = _forms(first)
    if second.type != first.type or start == middle or _forms(second) != (middle, start):
        return False
    if first.type == "Cast":
        return True
    # A view between two TransDatas must leave the axes as they were, which unknown sizes cannot show.
    comparable = second.inputs[0] == Port(first) or first.output_tensor().is_known
    return (
        comparable
        and _ends(second) == _ends(first)[::-1]
        and first.attrs.get("groups", 1) == second.attrs.get("groups", 1)
    )


def _identity(node: Node, source: Port) -> Hashable:
    settings = repr(sorted(item for item in node.attrs.items() if not item[0].startswith("_")))
    common = node.type, _forms(node), settings, frozenset(node.controls)
    if node.type == "Cast":
        return common, source
    taken, given = _ends(node)
    return common, source if taken.is_known else node.inputs[0], described(taken), described(given)


def _round_trip(first: Node, nodes: list[Node]) -> Finding:
    start, middle = _forms(first)
    lossy = first.type == "Cast" and is_lossy(start, middle)
    if lossy:
        advice = f"{middle} cannot hold every {start} value, so removing the trip changes results. "
        advice += "Remove it only if that rounding is not wanted."
    else:
        advice = f"Read the {start} tensor directly. No value changes."
    return removal(
        "round_trip_conversion",
        f"{first.type} {first.name} turns {start} into {middle}, which is turned straight back"
        + (", losing precision or range." if lossy else "."),
        advice,
        nodes,
        {"type": first.type, "first": first.name, "from": start, "through": middle, "lossy": lossy},
    )


def _duplicate(first: Node, source: Port, nodes: list[Node]) -> Finding:
    start, end = _forms(first)
    return removal(
        "duplicate_conversion",
        f"The output of {source.node.name} is turned from {start} into {end} by "
        f"{counted(len(nodes) + 1, first.type + ' operator')}, where one would do.",
        f"Convert it once, in {first.name}, and share the result. A later stage of the compiler may do so itself.",
        nodes,
        {"type": first.type, "kept": first.name, "source": source.node.name, "from": start, "to": end},
    )
