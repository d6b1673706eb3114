"""Predicates on how a kernel graph's nodes are joined, and the order that follows from them."""

from collections.abc import Callable, Iterable, Iterator

from cannstream.graphs.model import Graph, Node
from cannstream.graphs.schedule.layouts import BUFFERS, REDUCES


def full_load_reduces(kernel: Graph) -> set[Node]:
    """Those that a broadcast follows, or that have an ancestor with several consumers."""
    order = kernel.ordered()
    before_broadcast = _reached(reversed(order), Node.consumers, lambda node: node.type == "Broadcast")
    return {node for node in before_broadcast | _after_forks(order) if node.type in REDUCES}


def before_hidden_broadcasts(kernel: Graph) -> set[Node]:
    """The nodes that a broadcast may follow, though the shapes do not show one."""
    marked = {node for node in kernel.nodes if node.attrs.get("may_be_broadcast")}
    return marked and marked | _reached(reversed(kernel.ordered()), Node.consumers, marked.__contains__)


def schedule_order(kernel: Graph) -> list[Node]:
    """With reduces and all that follows them last, if one of them has an ancestor with several consumers."""
    order = kernel.ordered()
    if not any(node.type in REDUCES for node in _after_forks(order)):
        return order
    followers = _reached(order, Node.producers, lambda node: node.type in REDUCES)
    return kernel.ordered(lambda node: node.type in REDUCES or node in followers)


def has_norm_structure(kernel: Graph) -> bool:
    """Whether some node's inputs have a nearest common ancestor that is no buffer, and is or leads through a reduce."""
    order = kernel.ordered()
    # Sets of nodes are bit masks over `order`. A node counts among its own ancestors.
    ancestors: dict[Node, int] = {}
    behind_reduce: dict[Node, int] = {}
    for place, node in enumerate(order):
        producers = node.producers()
        some, common, reduced = 0, -1, 0
        for producer in producers:
            some |= ancestors[producer]
            common &= ancestors[producer]
            reduced |= behind_reduce[producer]
        if len(producers) > 1 and common & reduced:
            for nearest in _nearest(common, order, ancestors):
                if reduced >> nearest & 1 and order[nearest].type not in BUFFERS:
                    return True
        ancestors[node] = some | 1 << place
        behind_reduce[node] = ancestors[node] if node.type in REDUCES else reduced
    return False


def _nearest(common: int, order: list[Node], ancestors: dict[Node, int]) -> Iterator[int]:
    while common:
        yield (last := common.bit_length() - 1)
        common &= ~ancestors[order[last]]


def _after_forks(order: list[Node]) -> set[Node]:
    forks = {node for node in order if len(node.consumers()) > 1}
    return _reached(order, Node.producers, forks.__contains__)


def _reached(order: Iterable[Node], earlier: Callable[[Node], list[Node]], starts: Callable[[Node], bool]) -> set[Node]:
    """The nodes that lie one step or more beyond a start."""
    reached: set[Node] = set()
    for node in order:
        if any(other in reached or starts(other) for other in earlier(node)):
            reached.add(node)
    return reached
