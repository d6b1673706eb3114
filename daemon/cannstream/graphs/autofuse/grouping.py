"""The three stages that decide which operators of one graph are fused."""

from collections.abc import Iterator, Mapping

from cannstream.graphs.autofuse.contraction import Contraction
from cannstream.graphs.autofuse.lowering import KIND_OF, Limits, loads_of, obstacles
from cannstream.graphs.autofuse.pieces import FusionCandidate, is_compute, merge_refusal, refusal
from cannstream.graphs.kinds import is_constant
from cannstream.graphs.model import Graph, Node, Port

ROUNDS = 10
# Each reader of a tensor is tried with this many before it. Trying all pairs would take quadratic time.
SIBLINGS = 8
_OLD_CONTROL_FLOW = frozenset(
    {"StreamSwitch", "StreamMerge", "StreamActive"}
    | {prefix + name for prefix in ("", "Ref") for name in ("Enter", "Exit", "NextIteration")}
)
_STORES_ITS_RESULT = frozenset({"reduce", "concat", "matmul", "conv"})


class Grouping:
    """Divides nodes into fusion groups, and remembers why neighbours stayed apart.

    `ordered` is a graph's nodes, or a part of them that no path leaves and comes back to.
    """

    def __init__(self, ordered: list[Node], kept_out: Mapping[Node, str], limits: Limits, *, merge: bool) -> None:
        self.obstacles, self.limits, self.merges = kept_out, limits, merge
        self._pieces = {node: FusionCandidate(node) for node in ordered if node not in kept_out}
        self._readers = {port: count for piece in self._pieces.values() for port, count in piece.outputs.items()}
        self._controlled = {node for node in self._pieces if node.controls or node.followers}
        self._contraction = Contraction(ordered)
        self._refusals: dict[tuple[Node, Node], str] = {}
        self._inline()
        if merge:
            self._merge()

    def groups(self) -> list[list[Node]]:
        """Stage three: those with two operators that compute. Members are in topological order."""
        members: dict[FusionCandidate, list[Node]] = {}
        for node, piece in self._pieces.items():
            members.setdefault(piece, []).append(node)
        return [nodes for nodes in members.values() if sum(map(is_compute, nodes)) > 1]

    def why_apart(self, producer: Node, consumer: Node) -> str:
        return (
            self.obstacles.get(consumer)
            or self._refusals.get((producer, consumer))
            or "it reads the result as a shape or an axis"
        )

    def _inline(self) -> None:
        """Stage one: each consumer takes in its producers, up to a cut."""
        for node in self._pieces:
            for port in loads_of(node):
                if port.node in self._pieces and self._pieces[port.node] is not self._pieces[node]:
                    first, second = self._pieces[port.node], self._pieces[node]
                    reason = self._cut(port, node) or refusal(first, second, self.limits)
                    if reason := reason or self._join(port.node, node):
                        self._refusals[port.node, node] = reason

    def _cut(self, port: Port, consumer: Node) -> str | None:
        producer, piece = port.node, self._pieces[port.node]
        if producer in self._controlled:
            return "a control edge cuts the chain"
        if producer.type == "Exp":
            return "a chain is cut after Exp"
        if self._readers[port] > (4 if len(producer.output_tensors) > 1 else 1):
            return "the result has too many readers"
        if len(piece.inputs) >= self.limits.loads:
            return f"a chain is cut at {self.limits.loads} loads"
        if "slice" in piece.kinds and KIND_OF[consumer.type] == "reduce":
            return "a chain is cut between a slice and a reduce"
        if piece.kinds & _STORES_ITS_RESULT:
            return "a chain is cut after a reduce, concat, matmul or convolution"
        return None

    def _merge(self) -> None:
        """Stage two: pieces that share data merge in pairs."""
        chained = [(pair, True) for pair in self._refusals]
        # Elementwise pairs go first, so that an optional pass adds to what fuses without it.
        chained.sort(key=lambda entry: any(self._pieces[node].kinds for node in entry[0]))
        pending = chained + [(pair, False) for pair in self._siblings()]
        for _ in range(ROUNDS):
            refused, merged = [], False
            for pair, is_edge in pending:
                if self._pieces[pair[0]] is self._pieces[pair[1]]:
                    continue
                one, other = sorted(pair, key=self._contraction.place)
                reason = merge_refusal(self._pieces[one], self._pieces[other], self.limits) or self._join(one, other)
                if reason is None:
                    merged = True
                    continue
                refused.append((pair, is_edge))
                if is_edge:
                    self._refusals[pair] = reason
            if not merged:
                return
            pending = refused

    def _siblings(self) -> Iterator[tuple[Node, Node]]:
        readers: dict[tuple[Port, tuple[int, ...]], list[Node]] = {}
        for node, piece in self._pieces.items():
            for port in dict.fromkeys(loads_of(node)):
                # Sharing a scalar constant saves no reading.
                if not (is_constant(port.node) and set(port.tensor.shape) <= {1}):
                    earlier = readers.setdefault((port, piece.space), [])
                    yield from ((other, node) for other in reversed(earlier[-SIBLINGS:]))
                    earlier.append(node)

    def _join(self, one: Node, other: Node) -> str | None:
        if reason := self._contraction.join(one, other):
            return reason
        gone, kept = sorted((self._pieces[one], self._pieces[other]), key=lambda piece: len(piece.members))
        kept.absorb(gone)
        self._pieces.update(dict.fromkeys(gone.members, kept))
        return None


def group(graph: Graph, limits: Limits) -> Grouping:
    ordered = graph.ordered()
    merge = not any(node.type in _OLD_CONTROL_FLOW for node in ordered)
    return Grouping(ordered, obstacles(ordered, limits), limits, merge=merge)
