"""A finding's nodes and their neighbours, in Graphviz's language."""

from collections.abc import Iterator
from itertools import islice

from cannstream.graphs.finding import Finding
from cannstream.graphs.model import Graph, Node
from cannstream.graphs.report import shortened

# Graphviz takes minutes over thousands of nodes, and nobody could read the result.
MOST_NODES = 300
MOST_NEIGHBOURS = 100


def dot(root: Graph, finding: Finding) -> str:
    names = set(finding.nodes)
    own = [node for node in root.all_nodes() if node.name in names]
    shown = dict.fromkeys(own[:MOST_NODES])
    around = {other: None for node in shown for other in _neighbours(node) if other.name not in names}
    left_out = len(own) - len(shown) + max(len(around) - MOST_NEIGHBOURS, 0)
    numbers = {node: number for number, node in enumerate([*shown, *islice(around, MOST_NEIGHBOURS)])}
    title = _label(finding.rule, *[f"{left_out:,} more nodes are not drawn"] * bool(left_out))
    lines = ["digraph finding {", f"  label={title}; labelloc=t;", "  node [shape=box];"]
    for node, number in numbers.items():
        style = "style=filled, fillcolor=gold" if node in shown else "color=gray50, fontcolor=gray30"
        lines.append(f"  n{number} [label={_label(node.name, node.type)}, {style}];")
    for node in numbers:
        for before, style in _edges_into(node):
            if before in numbers and (node in shown or before in shown):
                lines.append(f"  n{numbers[before]} -> n{numbers[node]} [{style}];")
    return "\n".join([*lines, "}"])


def _neighbours(node: Node) -> Iterator[Node]:
    yield from node.predecessors()
    yield from node.successors()
    if node.graph and node.graph.owner:
        yield node.graph.owner


def _edges_into(node: Node) -> Iterator[tuple[Node, str]]:
    for port in dict.fromkeys(node.inputs):
        if port:
            tensor = port.tensor
            text = "" if tensor.dtype == "UNDEFINED" else f" {tensor.dtype} {list(tensor.shape)}"
            yield port.node, f"label={_label(text)}, fontsize=10"
    for before in node.controls:
        yield before, "style=dashed"
    if node.graph and node.graph.owner and not node.predecessors():
        yield node.graph.owner, f"style=dotted, label={_label(node.graph.name)}, fontsize=10"


def _label(*lines: str) -> str:
    # Graphviz reads backslash sequences and HTML entities even in a quoted string.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(shortened(line, 60).translate(escapes) for line in lines) + '"'
