"""The one graph model: operators, their tensors, data and control edges, and subgraphs.

Edges are kept from both ends, so they are changed only through `Node`'s and `Graph`'s methods. Each change costs no
more than the edges that it touches.
"""

import hashlib
import heapq
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Any, NamedTuple

_BITS = {
    "UINT1": 1,
    **dict.fromkeys(("INT2", "UINT2"), 2),
    **dict.fromkeys(("INT4", "FLOAT4_E2M1", "FLOAT4_E1M2", "HIFLOAT4"), 4),
    **dict.fromkeys(("FLOAT6_E3M2", "FLOAT6_E2M3"), 6),
    **dict.fromkeys(("BOOL", "INT8", "UINT8", "QINT8", "QUINT8", "HIFLOAT8"), 8),
    **dict.fromkeys(("FLOAT8_E5M2", "FLOAT8_E4M3FN", "FLOAT8_E8M0"), 8),
    **dict.fromkeys(("FLOAT16", "BF16", "INT16", "UINT16", "QINT16", "QUINT16"), 16),
    **dict.fromkeys(("FLOAT", "INT32", "UINT32", "QINT32", "COMPLEX32"), 32),
    **dict.fromkeys(("DOUBLE", "INT64", "UINT64", "COMPLEX64"), 64),
    "COMPLEX128": 128,
}


class GraphError(Exception):
    """A dump cannot be read or analysed. The message is one line for the user."""


class CycleError(GraphError):
    """A graph has no topological order. `node` lies on one of its cycles."""

    def __init__(self, graph: "Graph", node: "Node") -> None:
        super().__init__(f"graph {graph.name[:100]!r} has a cycle through {node.name[:100]!r}")
        self.node = node


@dataclass(frozen=True, slots=True)
class TensorDesc:
    """Describes a tensor as it is stored. A dimension of -1 is unknown, and -2 stands for an unknown rank."""

    # The dump's name for it, less `DT_`.
    dtype: str = "UNDEFINED"
    shape: tuple[int, ...] = ()
    layout: str = "ND"
    attrs: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def is_known(self) -> bool:
        return all(size >= 0 for size in self.shape)

    @property
    def element_bits(self) -> int | None:
        return _BITS.get(self.dtype)

    @property
    def bytes(self) -> int | None:
        bits = self.element_bits
        return -(-prod(self.shape) * bits // 8) if bits and self.is_known else None


@dataclass(frozen=True, slots=True)
class Payload:
    """A constant's value. Two are equal if their tensors and digests are."""

    tensor: TensorDesc
    # SHA-256 of the data. For one too large to keep, any digest that tells values of one dump apart.
    digest: bytes
    # Little-endian, or None if it was too large to keep.
    data: bytes | None = field(default=None, compare=False)

    @staticmethod
    def of(tensor: TensorDesc, data: bytes) -> "Payload":
        return Payload(tensor, hashlib.sha256(data).digest(), data)


class Port(NamedTuple):
    """One output of a node."""

    node: "Node"
    output: int = 0

    @property
    def tensor(self) -> TensorDesc:
        return self.node.output_tensor(self.output)


class Use(NamedTuple):
    """One input of a node."""

    node: "Node"
    slot: int


class Node:
    """An operator. `attrs` holds text, numbers, flags, `TensorDesc`s, `Payload`s, and tuples of them."""

    __slots__ = (
        "_controls",
        "_followers",
        "_inputs",
        "_uses",
        "attrs",
        "graph",
        "input_tensors",
        "name",
        "output_tensors",
        "subgraphs",
        "type",
    )

    def __init__(
        self,
        name: str,
        type: str,
        inputs: Iterable["Port | None"] = (),
        *,
        input_tensors: Iterable[TensorDesc] = (),
        output_tensors: Iterable[TensorDesc] = (),
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.type, self.attrs = name, type, dict(attrs or {})
        # Either list may be shorter than the edges, as in execute graphs.
        self.input_tensors, self.output_tensors = list(input_tensors), list(output_tensors)
        # By slot. None is an unused one.
        self.subgraphs: list[Graph | None] = []
        self.graph: Graph | None = None
        self._inputs: list[Port | None] = []
        self._uses: dict[Use, Port] = {}
        self._controls: dict[Node, None] = {}
        self._followers: dict[Node, None] = {}
        for port in inputs:
            self.add_input(port)

    def __repr__(self) -> str:
        return f"<{self.type} {self.name}>"

    @property
    def inputs(self) -> list[Port | None]:
        """By slot. None is an unconnected one. Not to be changed."""
        return self._inputs

    @property
    def controls(self) -> list["Node"]:
        """The nodes that a control edge puts before this one."""
        return list(self._controls)

    @property
    def followers(self) -> list["Node"]:
        """The nodes that a control edge puts after this one."""
        return list(self._followers)

    def uses(self) -> dict[Use, Port]:
        """The inputs that read it, each with the output that it reads."""
        return dict(self._uses)

    @property
    def use_count(self) -> int:
        return len(self._uses)

    def producers(self) -> list["Node"]:
        return list(dict.fromkeys(port.node for port in self._inputs if port))

    def consumers(self) -> list["Node"]:
        return list(dict.fromkeys(use.node for use in self._uses))

    def predecessors(self) -> list["Node"]:
        """By data, then by control."""
        return list(dict.fromkeys([*self.producers(), *self._controls]))

    def successors(self) -> list["Node"]:
        return list(dict.fromkeys([*self.consumers(), *self._followers]))

    def input_tensor(self, slot: int) -> TensorDesc:
        return self.input_tensors[slot] if slot < len(self.input_tensors) else TensorDesc()

    def output_tensor(self, output: int = 0) -> TensorDesc:
        return self.output_tensors[output] if output < len(self.output_tensors) else TensorDesc()

    def add_input(self, port: Port | None) -> int:
        """Returns the new slot."""
        self._inputs.append(None)
        self.set_input(len(self._inputs) - 1, port)
        return len(self._inputs) - 1

    def set_input(self, slot: int, port: Port | None) -> None:
        if former := self._inputs[slot]:
            del former.node._uses[Use(self, slot)]
        self._inputs[slot] = port
        if port:
            port.node._uses[Use(self, slot)] = port

    def set_inputs(self, ports: Iterable[Port | None]) -> None:
        ports = list(ports)
        for slot in range(len(self._inputs)):
            self.set_input(slot, None)
        self._inputs = []
        for port in ports:
            self.add_input(port)

    def add_control(self, before: "Node") -> None:
        self._controls[before] = before._followers[self] = None

    def remove_control(self, before: "Node") -> None:
        del self._controls[before], before._followers[self]

    def add_subgraph(self, graph: "Graph | None") -> None:
        self.subgraphs.append(graph)
        if graph is not None:
            graph.owner = self


class Graph:
    """Holds nodes in a stable order. Each node belongs to one graph, and may own subgraphs."""

    def __init__(self, name: str, attrs: Mapping[str, Any] | None = None) -> None:
        self.name, self.attrs = name, dict(attrs or {})
        # The node whose subgraph this is.
        self.owner: Node | None = None
        self._nodes: dict[Node, None] = {}

    def __repr__(self) -> str:
        return f"<graph {self.name}>"

    @property
    def nodes(self) -> list[Node]:
        """Its own, in stored order."""
        return list(self._nodes)

    def add(self, node: Node) -> Node:
        """At the end. The node is in no graph yet."""
        node.graph, self._nodes[node] = self, None
        return node

    def remove(self, node: Node) -> None:
        """With its edges. The inputs that read it are left unconnected."""
        node.set_inputs(())
        for user, slot in node.uses():
            user.set_input(slot, None)
        for before in node.controls:
            node.remove_control(before)
        for after in node.followers:
            after.remove_control(node)
        del self._nodes[node]
        node.graph = None

    def replace(self, node: Node, replacement: Node) -> None:
        """Removes `node`. What read it or waited for it now turns to `replacement`."""
        for (user, slot), port in node.uses().items():
            user.set_input(slot, Port(replacement, port.output))
        for after in node.followers:
            after.add_control(replacement)
        self.remove(node)

    def graphs(self) -> Iterator["Graph"]:
        """This one and all within it, each before its own subgraphs."""
        pending = [self]
        while pending:
            yield (graph := pending.pop())
            pending += reversed([inner for node in graph._nodes for inner in node.subgraphs if inner is not None])

    def all_nodes(self) -> Iterator[Node]:
        for graph in self.graphs():
            yield from graph.nodes

    def ordered(self, rank: Callable[[Node], int] = lambda node: 0) -> list[Node]:
        """Each node after its predecessors; else by rank, then as stored. Raises `GraphError` for a cycle."""
        places = {node: place for place, node in enumerate(self._nodes)}
        waits = {node: len(before_of(node)) for node in places}
        ready = [(rank(node), places[node], node) for node in places if not waits[node]]
        heapq.heapify(ready)
        order = []
        while ready:
            order.append(node := heapq.heappop(ready)[2])
            for after in node.successors():
                if not _is_back_edge(node, after):
                    waits[after] -= 1
                    if not waits[after]:
                        heapq.heappush(ready, (rank(after), places[after], after))
        if len(order) < len(places):
            raise CycleError(self, _on_a_cycle(waits))
        return order

    def copy(self) -> "Graph":
        """With its subgraphs. Tensors and attribute values are shared, since they never change."""
        graphs = {graph: Graph(graph.name, graph.attrs) for graph in self.graphs()}
        twins: dict[Node, Node] = {}
        for graph, new in graphs.items():
            for node in graph._nodes:
                twin = twins[node] = new.add(Node(node.name, node.type, attrs=node.attrs))
                twin.input_tensors, twin.output_tensors = node.input_tensors.copy(), node.output_tensors.copy()
        for node, twin in twins.items():
            twin.set_inputs(port and Port(twins[port.node], port.output) for port in node.inputs)
            for before in node.controls:
                twin.add_control(twins[before])
            for inner in node.subgraphs:
                twin.add_subgraph(inner and graphs[inner])
        return graphs[self]


class NameGenerator:
    """Hands out names that no node has."""

    def __init__(self, root: Graph) -> None:
        self._taken = {node.name for node in root.all_nodes()}
        self._numbers = count()

    def fresh(self, prefix: str) -> str:
        return next(name for number in self._numbers if (name := f"{prefix}_{number}") not in self._taken)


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


def before_of(node: Node) -> list[Node]:
    """Its predecessors, but for the edge that closes an old-style loop."""
    return [before for before in node.predecessors() if not _is_back_edge(before, node)]


def _is_back_edge(before: Node, after: Node) -> bool:
    return before.type in ("NextIteration", "RefNextIteration") and after.type in ("Merge", "RefMerge", "StreamMerge")


def _on_a_cycle(waits: dict[Node, int]) -> Node:
    node, seen = next(node for node in waits if waits[node]), set()
    while node not in seen:
        seen.add(node)
        node = next(before for before in before_of(node) if waits[before])
    return node
