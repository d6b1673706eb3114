"""What operators of each type are, as far as several analyses need to know."""

from cannstream.graphs.model import Graph, Node

CONSTANTS = frozenset({"Const", "Constant"})
VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp", "TemporaryVariable", "RefData"})
INPUTS = frozenset({"Data", "AippData", "ConstData", "InnerData", "PlaceHolder"})
OUTPUTS = frozenset({"NetOutput", "InnerNetOutput", "End"})
VIEWS = frozenset({"Reshape", "ExpandDims", "Squeeze", "Unsqueeze"})
IFS = frozenset({"If", "_If", "StatelessIf"})
CASES = frozenset({"Case"})
WHILES = frozenset({"While", "_While", "StatelessWhile"})
# By these stages, the compiler has folded and fused all that it will.
BUILT_STAGES = frozenset({"Build", "PreRunAfterBuild", "ComputeGraphBeforeLowering"})
_NEVER_LAUNCHED = CONSTANTS | VARIABLES | INPUTS | OUTPUTS | VIEWS | {"NoOp", "FileConstant"}


def is_constant(node: Node) -> bool:
    """In a dump of one partition, a PlaceHolder stands for a node of another."""
    return (node.attrs.get("parentOpType") if node.type == "PlaceHolder" else node.type) in CONSTANTS


def is_launched(node: Node) -> bool:
    """Whether a compute graph's node costs a task."""
    return not (node.type in _NEVER_LAUNCHED or node.subgraphs or node.attrs.get("_no_task"))


def is_execute_graph(root: Graph) -> bool:
    return {"Init", "Main", "DeInit"} <= {node.type for node in root.nodes}
