"""What lowering an If or Case gives, as far as both the lowering and its check need to know."""

from collections.abc import Callable, Sequence

from cannstream.graphs.kinds import IFS
from cannstream.graphs.model import Graph, Node, Port, Tensor
from cannstream.graphs.motion.kernels import input_slot

# On InnerData, the type of the guarder that an enclosing graph has for it.
GUARDED_OUTSIDE = "NodeWithGuarderOutside"
# On a producer, the type of the guarder that it was given. It stays when that guarder moves out of the branch.
GUARDER_TYPE = "GuarderNodeType"


def label(node: Node, branch: int) -> str:
    return ("then", "else")[branch] if node.type in IFS and branch < 2 else f"branch_{branch}"


def control_frame(name: str, branches: int, new_name: Callable[[str], str]) -> Graph:
    """The subgraph that picks a branch by the node's first input, and waits for it."""
    frame = Graph(name)

    def add(kind: str, *inputs: Port, outputs: int = 0, **attrs: int) -> Node:
        return frame.add(Node(new_name(kind), kind, inputs, output_tensors=[Tensor()] * outputs, attrs=attrs))

    condition = add("InnerData", outputs=1, index=0)
    switch = add("SwitchNotify", Port(condition), outputs=branches + 1, _request_watcher=True)
    add("WatcherPlaceholder", Port(switch))
    wait = add("WaitAnyone")
    for number in range(1, branches + 1):
        pivot, done = add("BranchPivot", Port(switch, number), branch=number), add("BranchDone", branch=number)
        done.add_control(pivot)
        wait.add_control(done)
    return frame


def sources_conflict(values: Sequence[Port]) -> bool:
    """Whether branches take one output from different inputs, or from an input and a value of their own."""
    return len({input_slot(node) if node.type == "InnerData" else None for node, _ in values}) > 1
