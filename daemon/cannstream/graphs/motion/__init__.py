"""Work that depends only on constants, and so need not be done in every run."""

from cannstream.graphs.finding import Finding
from cannstream.graphs.kinds import is_execute_graph
from cannstream.graphs.model import Graph
from cannstream.graphs.motion import constant_work, kernel_report


def findings(root: Graph, stage: str | None) -> list[Finding]:
    """`stage` is the compiler's name for the step at which it wrote the dump."""
    return kernel_report.findings(root, stage) if is_execute_graph(root) else constant_work.findings(root, stage)
