"""What lowering an If or Case gives: its control frame, the marks on guarded values, and the sources of its outputs."""

from collections import Counter
from collections.abc import Sequence

from cannstream.graphs.kinds import IFS, input_slot, output_of, subgraphs_of
from cannstream.graphs.model import Graph, Node, Port, TensorDesc

# On InnerData, the type of the guarder that an enclosing graph has for it.
GUARDED_OUTSIDE = "NodeWithGuarderOutside"
# On a producer, the type of the guarder that it was given. It stays when that guarder moves out of the branch.
GUARDER_TYPE = "GuarderNodeType"


def label(node: Node, branch: int) -> str:
    return ("then", "else")[branch] if node.type in IFS and branch < 2 else f"branch_{branch}"


def sources_conflict(values: Sequence[Port]) -> bool:
    """Whether branches take one output from different inputs, or from an input and a value of their own."""
    return len({input_slot(node) if node.type == "InnerData" else None for node, _ in values}) > 1


def control_frame(branches: int) -> Graph:
    """The subgraph that picks a branch by the node's first input, and waits for it. Each node is named for its type."""
    frame = Graph("frame")

    def add(kind: str, *inputs: Port, outputs: int = 0, **attrs: int) -> Node:
        return frame.add(Node(kind, kind, inputs, output_tensors=[TensorDesc()] * outputs, attrs=attrs))

    condition = add("InnerData", outputs=1, index=0)
    switch = add("SwitchNotify", Port(condition), outputs=branches + 1, _request_watcher=True)
    add("WatcherPlaceholder", Port(switch))
    wait = add("WaitAnyone")
    for number in range(1, branches + 1):
        pivot, done = add("BranchPivot", Port(switch, number), branch=number), add("BranchDone", branch=number)
        done.add_control(pivot)
        wait.add_control(done)
    return frame


def starts_with_frame(node: Node) -> bool:
    return bool(node.subgraphs) and (frame := node.subgraphs[0]) is not None and output_of(frame) is None


def frame_problem(node: Node, branches: int) -> str | None:
    if not node.inputs or node.inputs[0] is None:
        return "it has no condition"
    if not branches or None in node.subgraphs or (node.type in IFS and branches != 2):
        return "the frame or a branch is missing, or there is one too many"
    expected, actual = _wiring(control_frame(branches)), _wiring(subgraphs_of(node)[0])
    if missing := expected - actual:
        return f"it lacks {next(iter(missing))}"
    return f"it has an extra {next(iter(extra))}" if (extra := actual - expected) else None


def _wiring(frame: Graph) -> Counter[str]:
    """Its nodes and edges, in words that do not depend on names."""

    def role(node: Node) -> str:
        key = {"InnerData": "index", "BranchPivot": "branch", "BranchDone": "branch"}.get(node.type)
        return f"{node.type} {node.attrs.get(key)}" if key else node.type

    parts = Counter(role(node) for node in frame.nodes)
    for node in frame.nodes:
        parts.update(f"edge from output {p.output} of {role(p.node)} to {role(node)}" for p in node.inputs if p)
        parts.update(f"control edge from {role(before)} to {role(node)}" for before in node.controls)
        if node.type == "SwitchNotify" and node.attrs.get("_request_watcher"):
            parts["request for a watcher"] += 1
    return parts
