"""Joining the vertices of an acyclic graph so that it stays acyclic, at a bounded cost for each try.

Every vertex has a place, and every edge leads to a higher one. A path between two vertices can therefore pass only
through places between theirs, and a join has to move only what a search of that stretch finds.
"""

from collections.abc import Callable, Iterable

from cannstream.graphs.model import Node, before_of

# The edges that one search may follow. Past that a join is refused, which keeps the whole work linear.
MAX_STEPS = 400
# Room between two places at the start, for the vertices that are moved there.
_SPACING = 1 << 256

CYCLE = "fusing them would make a cycle"
TOO_FAR = "they are too far apart to rule out a cycle"


class _Vertex:
    """Stands for the nodes that have been joined into one, and has all their edges."""

    __slots__ = ("after", "before", "nodes", "place")

    def __init__(self, node: Node, place: int) -> None:
        self.nodes, self.place = [node], place
        self.before: dict[_Vertex, None] = {}
        self.after: dict[_Vertex, None] = {}


class Contraction:
    """Joins the vertices of an acyclic graph in pairs, and refuses any join that might make a cycle."""

    def __init__(self, ordered: Iterable[Node]) -> None:
        self._vertices = {node: _Vertex(node, index * _SPACING) for index, node in enumerate(ordered)}
        for node, vertex in self._vertices.items():
            for before in before_of(node):
                if other := self._vertices.get(before):
                    vertex.before[other] = other.after[vertex] = None

    def place(self, node: Node) -> int:
        return self._vertices[node].place

    def join(self, one: Node, other: Node) -> str | None:
        """Make one vertex of the two that hold these nodes, or say why not."""
        low, high = sorted((self._vertices[one], self._vertices[other]), key=lambda vertex: vertex.place)
        searches = [(high, low, lambda vertex: vertex.before, 1), (low, high, lambda vertex: vertex.after, -1)]
        if len(low.after) < len(high.before):
            searches.reverse()
        for start, goal, onward, sign in searches:
            refusal = _clear_between(start, goal, onward, sign)
            if refusal is None:
                self._unite(low, high, goal.place)
            if refusal != TOO_FAR:
                return refusal
        return TOO_FAR

    def _unite(self, one: _Vertex, other: _Vertex, place: int) -> None:
        gone, kept = sorted((one, other), key=lambda vertex: len(vertex.before) + len(vertex.after) + len(vertex.nodes))
        for before in gone.before:
            del before.after[gone]
            if before is not kept:
                before.after[kept] = kept.before[before] = None
        for after in gone.after:
            del after.before[gone]
            if after is not kept:
                after.before[kept] = kept.after[after] = None
        kept.place = place
        kept.nodes += gone.nodes
        self._vertices.update(dict.fromkeys(gone.nodes, kept))


def _clear_between(
    start: _Vertex, goal: _Vertex, onward: Callable[[_Vertex], Iterable[_Vertex]], sign: int
) -> str | None:
    """Move all that `start` reaches short of `goal` to beyond it. The search leads to lower `sign * place`."""
    border = sign * goal.place
    floor = border - _SPACING
    reached, seen, steps = [start], {start}, 0
    for vertex in reached:
        for neighbour in onward(vertex):
            if (steps := steps + 1) > MAX_STEPS:
                return TOO_FAR
            if neighbour is goal:
                if vertex is not start:
                    return CYCLE
            elif sign * neighbour.place < border:
                floor = max(floor, sign * neighbour.place)
            elif neighbour not in seen:
                seen.add(neighbour)
                reached.append(neighbour)
    gap = (border - floor) // len(reached)
    if not gap:
        return TOO_FAR
    for index, vertex in enumerate(sorted(reached[1:], key=lambda vertex: sign * vertex.place), 1):
        vertex.place = sign * (floor + index * gap)
    return None
