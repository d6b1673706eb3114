"""A set of operators that would be one kernel, and the rules for making one of two."""

from collections import Counter
from math import prod

from cannstream.graphs.autofuse.lowering import KIND_OF, Limits, LoweringKind, loads_of
from cannstream.graphs.autofuse.preparation import is_marked
from cannstream.graphs.model import Node, Port

Shape = tuple[int, ...]


class FusionCandidate:
    """A piece of a graph that would be one kernel. It keeps the totals that the fusion rules ask for."""

    __slots__ = ("after_reduce", "computes", "inputs", "kinds", "members", "outputs", "space", "stored", "stream")

    def __init__(self, node: Node) -> None:
        kind = KIND_OF[node.type]
        self.members = {node}
        # Besides elementwise operators and views.
        self.kinds: set[LoweringKind] = set() if kind in ("elementwise", "view") else {kind}
        self.computes = int(kind != "view")
        self.after_reduce = 0
        # How often it reads each tensor from outside, and how often each of its own is read outside.
        self.inputs = Counter(loads_of(node))
        self.outputs = Counter(node.uses().values())
        # The inputs that have to come from memory.
        self.stored = tuple(self.inputs) if kind in ("gather", "split") else ()
        self.stream = str(node.attrs.get("_user_stream_label") or node.attrs.get("_stream_label") or "")
        # The axes that the kernel loops over.
        tensor = node.input_tensor(0) if kind == "reduce" else node.output_tensor()
        self.space = tuple(size for size in tensor.shape if size != 1)

    def feeds(self, other: "FusionCandidate") -> bool:
        fewer, more = sorted((self.outputs, other.inputs), key=len)
        return any(port in more for port in fewer)

    def absorb(self, other: "FusionCandidate") -> None:
        for first, second in ((self, other), (other, self)):
            if "reduce" in first.kinds:
                self.after_reduce = first.after_reduce + second.computes * first.feeds(second)
        self.members |= other.members
        self.kinds |= other.kinds
        self.computes += other.computes
        self.stored += other.stored
        self.stream = self.stream or other.stream
        self.space = max(self.space, other.space, key=lambda space: (abs(prod(space)), len(space)))
        self.inputs.update(other.inputs)
        self.outputs.update(other.outputs)
        for port in {*other.inputs, *other.outputs}:
            if port.node in self.members and port in self.inputs:
                self.outputs[port] -= self.inputs.pop(port)
                if not self.outputs[port]:
                    del self.outputs[port]


def is_compute(node: Node) -> bool:
    return KIND_OF[node.type] != "view" and not is_marked(node)


def refusal(first: FusionCandidate, second: FusionCandidate, limits: Limits) -> str | None:
    """Why two pieces cannot be one in either stage. `second` does not feed `first`."""
    if len(first.members) + len(second.members) > limits.nodes:
        return f"a group holds at most {limits.nodes} operators"
    if first.stream and second.stream and first.stream != second.stream:
        return "the stream label changes"
    kinds, chained = first.kinds | second.kinds, first.feeds(second)
    if not kinds:
        return None
    mixed = bool(first.kinds and second.kinds)
    if kinds & {"matmul", "conv"} and (second.kinds or not chained):
        return "a matmul or convolution fuses only with elementwise operators after it"
    if any(port.node in first.members for port in second.stored):
        return "a gather or split does not absorb its producers"
    if "transpose" in kinds and mixed:
        return "a transpose fuses only with elementwise operators"
    if "concat" in kinds and ("reduce" in kinds or "concat" in first.kinds & second.kinds):
        return "a concat fuses with neither a reduce nor another concat"
    if "concat" in first.kinds and second.kinds and chained:
        return "only elementwise operators fuse after a concat"
    if "reduce" in kinds and not chained:
        return "a reduce does not fuse with a sibling"
    if "reduce" in first.kinds and (second.kinds or first.after_reduce + second.computes > limits.after_reduce):
        return f"only elementwise operators fuse after a reduce, and at most {limits.after_reduce}"
    if "gather" in kinds and mixed and not (limits.any_gather and chained and second.kinds <= {"reduce", "concat"}):
        return "this architecture does not fuse a gather with that kind of operator"
    return None


def merge_refusal(first: FusionCandidate, second: FusionCandidate, limits: Limits) -> str | None:
    """The same for stage two, which has more rules."""
    if reason := refusal(first, second, limits):
        return reason
    kinds = first.kinds | second.kinds
    most = limits.concat_inputs if "concat" in kinds else limits.inputs
    inputs: set[Port] = {*first.inputs, *(port for port in second.inputs if port.node not in first.members)}
    if len(inputs) > most:
        return f"a group has at most {most} inputs"
    if first.feeds(second):
        # The other kinds map their inputs' axes to new ones.
        if kinds <= {"reduce"} and not _nest(first.space, second.space):
            return "their axes do not match"
    elif first.space != second.space:
        return "their axes do not match"
    elif sum(port.tensor.bytes or 0 for port in (*first.outputs, *second.outputs)) > limits.output_bytes:
        return f"their outputs together pass {limits.output_bytes >> 30} GiB"
    return None


def _nest(one: Shape, other: Shape) -> bool:
    """Whether one loop can serve both: a reshape of the other, or some of its axes. Unknown sizes may."""
    if min((*one, *other), default=0) < 0 or prod(one) == prod(other):
        return True
    shorter, longer = sorted((one, other), key=len)
    remaining = iter(longer)
    return all(size in remaining for size in shorter)
