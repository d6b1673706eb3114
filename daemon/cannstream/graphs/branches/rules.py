"""What lowering an If or Case gives, as far as both the lowering and its check need to know."""

from collections.abc import Sequence

from cannstream.graphs.kinds import IFS
from cannstream.graphs.model import Node, Port
from cannstream.graphs.motion.kernels import input_slot

# On InnerData, the type of the guarder that an enclosing graph has for it.
GUARDED_OUTSIDE = "NodeWithGuarderOutside"
# On a producer, the type of the guarder that it was given. It stays when that guarder moves out of the branch.
GUARDER_TYPE = "GuarderNodeType"


def label(node: Node, branch: int) -> str:
    return ("then", "else")[branch] if node.type in IFS and branch < 2 else f"branch_{branch}"


def sources_conflict(values: Sequence[Port]) -> bool:
    """Whether branches take one output from different inputs, or from an input and a value of their own."""
    return len({input_slot(node) if node.type == "InnerData" else None for node, _ in values}) > 1
