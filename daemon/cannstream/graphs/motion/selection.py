"""Which nodes under Main can leave it, and why others with constant inputs cannot."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from cannstream.graphs import kinds
from cannstream.graphs.kinds import ALLOCATIONS, CONSTANTS, OUTPUTS, released_by
from cannstream.graphs.model import Graph, Node, collect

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


def select(root: Graph) -> Selection:
    """Nothing is selected in an execute graph that lacks the graph of Init, Main or DeInit."""
    selection, parts = Selection({}, {}, []), parts_of(root)
    if not {"Init", "Main", "DeInit"} <= parts.keys():
        return selection
    init, main = parts["Init"], parts["Main"]
    exports = output.inputs if (output := kinds.output_of(init)) else []
    exported = {(init.owner, slot) for slot, port in enumerate(exports) if port}
    in_init = set(twins(init, main))
    carried = cache(kinds.loop_carried)
    # Outer graphs come first, so what an owner reads is decided before its subgraphs are.
    for graph in main.graphs():
        assert graph.owner is not None
        for node in kinds.inner_data_of(graph):
            slot = kinds.input_slot(node)
            if slot is None or slot < carried(graph.owner) or not (source := graph.owner.inputs[slot]):
                continue
            if source in exported or source.node in in_init or source.node in selection.to_init:
                in_init.add(node)
        if not kinds.is_control_frame(graph):
            _select_in(graph, in_init, selection)
    return selection


def parts_of(root: Graph) -> dict[str, Graph]:
    """The graphs of Init, Main and DeInit, by those names."""
    return {node.type: graph for node in root.nodes for graph in kinds.subgraphs_of(node)[:1]}


def twins(init: Graph, main: Graph) -> dict[Node, Node]:
    """A dump does not record the pairs, so the first allocator of each type is taken for the main stream's."""
    ours, theirs = ({node.type: node for node in reversed(graph.nodes)} for graph in (main, init))
    return {ours[kind]: theirs[twin] for kind, twin in TWIN_TYPES.items() if kind in ours and twin in theirs}


def _select_in(graph: Graph, in_init: Container[Node], selection: Selection) -> None:
    """`in_init` holds the nodes whose values Init has, or would have: InnerData that it feeds, and twins."""

    def is_start(node: Node) -> bool:
        return node in in_init or (node.type in CONSTANTS and not node.producers())

    constant = collect(graph, is_start, _is_stop)
    guarders = {
        node: value.node
        for node in graph.nodes
        if (value := released_by(node)) and value.node in constant and value.node not in in_init
    }
    held = _hold_back(constant, guarders, in_init)
    selection.to_init.update((node, None) for node in constant if node not in in_init)
    selection.to_deinit.update(dict.fromkeys(guarders))
    selection.stays.extend(_stays(graph, constant, in_init, held))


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
