"""Which nodes of one graph under Main can leave it, and why others with constant inputs cannot."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cannstream.graphs.kinds import ALLOCATIONS, CONSTANTS, OUTPUTS, released_by
from cannstream.graphs.model import Graph, Node
from cannstream.graphs.motion.collect import collect

# An allocator's type in Main, and that of its twin in Init.
TWIN_TYPES = {"CreateHostL2Allocator": "CreateHostL2Allocator", "SelectL2Allocator": "CreateInitL2Allocator"}
_PLUMBING = CONSTANTS | OUTPUTS | {"InnerData", "IdentityAddr", "PointFromInputs"} | set(TWIN_TYPES)

Reason = Literal["allocation", "subgraphs", "output", "control_edge", "guarder", "allocator", "input"]


class PinnedKernel(NamedTuple):
    """A kernel that must stay in Main although its inputs are constant, with the node that keeps it there."""

    kernel: Node
    reason: Reason
    pinned_by: Node


@dataclass(frozen=True, slots=True)
class Selection:
    """Says which nodes go to Init, which guarders go to DeInit, and which kernels stay."""

    to_init: dict[Node, None]
    to_deinit: dict[Node, None]
    stays: list[PinnedKernel]


def select(graph: Graph, in_init: Container[Node]) -> Selection:
    """`in_init` holds the nodes whose values Init has already: InnerData that it feeds, and twins."""

    def is_start(node: Node) -> bool:
        return node in in_init or (node.type in CONSTANTS and not node.producers())

    constant = collect(graph, is_start, _is_stop)
    guarders = {
        node: value.node
        for node in graph.nodes
        if (value := released_by(node)) and value.node in constant and value.node not in in_init
    }
    held = _hold_back(constant, guarders, in_init)
    to_init = dict.fromkeys(node for node in constant if node not in in_init)
    return Selection(to_init, dict.fromkeys(guarders), _stays(graph, constant, in_init, held))


def _is_stop(node: Node) -> bool:
    return bool(
        node.type in OUTPUTS or node.type in ALLOCATIONS or node.subgraphs or released_by(node) or _output_fed_by(node)
    )


def _output_fed_by(node: Node) -> Node | None:
    return next((reader for reader in node.consumers() if reader.type in OUTPUTS), None)


def _hold_back(constant: dict[Node, None], guarders: dict[Node, Node], in_init: Container[Node]) -> dict[Node, Node]:
    """Takes out each guarder that is tied to Main, its value, and all that needs either. Returns who held whom.

    A value made once in Init must not be released in every run, so it leaves only if its guarder does.
    """
    pending = [
        guarder
        for guarder in guarders
        if guarder.use_count
        or guarder.subgraphs
        or any(producer not in constant for producer in guarder.producers())
        or any(follower not in guarders and follower not in constant for follower in guarder.followers)
    ]
    held = {guarders[guarder]: guarder for guarder in pending}
    while pending:
        node = pending.pop()
        if node in guarders:
            value = guarders.pop(node)
            if value in constant:
                held.setdefault(value, node)
            pending += [value, *(before for before in node.controls if before in guarders)]
        elif node in constant:
            del constant[node]
            pending += [reader for reader in node.consumers() if reader not in in_init]
            pending += [
                after
                for after in node.followers
                if after in constant and after not in in_init and after.type not in CONSTANTS
            ]
    return held


def _stays(
    graph: Graph, constant: Container[Node], in_init: Container[Node], held: dict[Node, Node]
) -> list[PinnedKernel]:
    stays = []
    # Nodes that stay although they give the same value in every run.
    stuck: set[Node] = set()
    for node in graph.ordered():
        if node in constant or released_by(node):
            continue
        if node in in_init or node.type in CONSTANTS or node.type in TWIN_TYPES:
            stuck.add(node)
            continue
        producers = node.producers()
        if node.type in _PLUMBING or not producers or not all(each in constant or each in stuck for each in producers):
            continue
        stays.append(stay := _why(node, constant, held))
        if stay.reason not in ("allocation", "subgraphs"):
            stuck.add(node)
    return stays


def _why(node: Node, constant: Container[Node], held: dict[Node, Node]) -> PinnedKernel:
    if node.type in ALLOCATIONS:
        return PinnedKernel(node, "allocation", node)
    if node.subgraphs:
        return PinnedKernel(node, "subgraphs", node)
    if output := _output_fed_by(node):
        return PinnedKernel(node, "output", output)
    if node in held:
        return PinnedKernel(node, "guarder", held[node])
    for producer in node.producers():
        if producer not in constant:
            return PinnedKernel(node, "allocator" if producer.type in TWIN_TYPES else "input", producer)
    return PinnedKernel(node, "control_edge", next(before for before in node.controls if before not in constant))
