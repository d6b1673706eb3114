"""The walk that both kinds of graph use to find what depends only on constants."""

from collections import Counter, deque
from collections.abc import Callable

from cannstream.graphs.model import Graph, Node


def collect(graph: Graph, is_start: Callable[[Node], bool], is_stop: Callable[[Node], bool]) -> dict[Node, None]:
    """The start nodes, then, breadth first, each node all of whose data and control predecessors are in."""
    collected = dict.fromkeys(node for node in graph.nodes if is_start(node) and not is_stop(node))
    pending = deque(collected)
    waits: Counter[Node] = Counter()
    while pending:
        for after in pending.popleft().successors():
            if after in collected:
                continue
            if after not in waits:
                waits[after] = len(after.predecessors())
            waits[after] -= 1
            if not waits[after] and not is_stop(after):
                collected[after] = None
                pending.append(after)
    return collected
