"""What autofuse would make of a compute graph, and the conversions and expressions that the graph repeats."""

from collections.abc import Iterator

from cannstream.events.text import counted
from cannstream.graphs.autofuse.conversions import conversion_findings
from cannstream.graphs.autofuse.group_findings import caveats_of, group_findings, no_fusion
from cannstream.graphs.autofuse.preparation import is_single_op, prepare
from cannstream.graphs.autofuse.savings import costs_a_launch, removal
from cannstream.graphs.finding import Finding
from cannstream.graphs.kinds import open_graphs
from cannstream.graphs.model import Graph, Node


def findings(root: Graph, *, architecture: int = 2201, use_up: bool = False) -> list[Finding]:
    """With `use_up`, it works on the graph itself and not on a copy."""
    conversions = [finding for graph in open_graphs(root) for finding in conversion_findings(graph)]
    if is_single_op(root):
        advice = "It works on models that are compiled as a whole graph."
        return [no_fusion("single_op", "it skips single-op graphs, and this is one", advice), *conversions]
    prepared, caveats = root if use_up else root.copy(), caveats_of(root)
    merged = prepare(prepared)
    reported = {name for finding in conversions for name in finding.nodes}
    return [*group_findings(prepared, architecture, caveats), *conversions, *_repeats(merged, reported)]


def _repeats(merged: dict[Node, list[Node]], reported: set[str]) -> Iterator[Finding]:
    for first, others in merged.items():
        if nodes := [node for node in others if costs_a_launch(node) and node.name not in reported]:
            yield removal(
                "common_subexpression",
                f"{first.type} {first.name} is computed {counted(len(nodes), 'more time')} from the same inputs.",
                "The compiler merges these before it fuses. If the Build dump still has them, compute the value once.",
                nodes,
                {"type": first.type, "kept": first.name},
            )
