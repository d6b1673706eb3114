"""The branches of If and Case: whether they are lowered soundly, and what they cost."""

from collections.abc import Mapping

from cannstream.graphs.branches.check import faults
from cannstream.graphs.branches.cost import cost_findings
from cannstream.graphs.finding import Finding, Measured
from cannstream.graphs.kinds import is_execute_graph
from cannstream.graphs.model import Graph


def findings(root: Graph, measured: Mapping[str, Measured] | None) -> list[Finding]:
    """`measured` is by node name, without the nodes that did not run."""
    return (faults(root) if is_execute_graph(root) else []) + cost_findings(root, measured)
