"""The launches and bytes that removing or fusing operators could save."""

from collections.abc import Iterable
from typing import Any

from cannstream.graphs.autofuse.preparation import is_marked
from cannstream.graphs.finding import Finding
from cannstream.graphs.kinds import is_launched
from cannstream.graphs.model import Node, Port


def costs_a_launch(node: Node) -> bool:
    return is_launched(node) and not is_marked(node)


def launches_saved(members: Iterable[Node]) -> int:
    return max(sum(map(costs_a_launch, members)) - 1, 0)


def intermediates(members: list[Node]) -> list[Port]:
    """The tensors that members write and only members read. Views and marked Casts only pass a tensor on."""
    inside = set(members)
    read: dict[Port, None] = {}
    escaping: set[Port] = set()
    for node in reversed(members):
        for (user, _), port in node.uses().items():
            read[port] = None
            if user not in inside:
                escaping.add(port)
        if not costs_a_launch(node) and not escaping.isdisjoint(_outputs(node)):
            escaping.update(port for port in node.inputs if port)
    return [port for port in read if port not in escaping and costs_a_launch(port.node)]


def sizes(ports: Iterable[Port]) -> tuple[int, int]:
    """The bytes of those whose size is known, and the number of the others."""
    each = [port.tensor.bytes for port in ports]
    return sum(filter(None, each)), each.count(None)


def removal(rule: str, summary: str, advice: str, nodes: list[Node], evidence: dict[str, Any]) -> Finding:
    """A finding whose nodes could all go."""
    launched = list(filter(costs_a_launch, nodes))
    size, unknown = sizes(port for node in launched for port in _outputs(node))
    return Finding(
        rule,
        summary,
        advice,
        tuple(node.name for node in nodes),
        evidence | {"tensors_of_unknown_size": unknown},
        launches=len(launched),
        bytes=size,
        saves="all",
    )


def _outputs(node: Node) -> list[Port]:
    return [Port(node, index) for index in range(len(node.output_tensors) or 1)]
