"""Operators of a compute graph that constant inputs do not make constant.

A dump does not say which operators have state, so this goes mostly by type, and errs towards leaving one out.
"""

import re
from functools import lru_cache

from cannstream.graphs.kinds import VARIABLES
from cannstream.graphs.model import Node

_RANDOM = (
    r".*(Random|Rand[A-Z]|Rand[np]|Rand$|Drop[Oo]ut(?!DoMask|Grad)|GenMask|GenBitMask|Sampler|Bernoulli|Multinomial"
    r"|TruncatedNormal|Poisson|Gumbel|Philox|Rng|RRelu|Rrelu)"
    r"|DSA|Stateful|SampleDistorted|Fractional(Max|Avg)Pool$|Shuffle(?!Channel)"
    r"|(Uniform|Normal|LogNormal|Exponential|Geometric|Cauchy|Gamma|Dirichlet)(Int|Real|V\d)?$"
)
_COMMUNICATION = (
    r".*(Hcom|Hccl|Horovod|Hvd|Collective|All[Rr]educe|All[Gg]ather|ReduceScatter|All[Tt]o[Aa]ll|MoeDistribute)"
    r"|_?(Host)?(Send|Recv|Receive)|Remote|Distribute|NeighborExchange"
)
# These change what they are given.
_WRITERS = (
    r"Assign|Inplace|(Sparse|Fused)?Apply(?!Rotary|TopK)|Resource|CountUpTo|.*Assign(V\d|D)?$|TensorMoveTo|ViewCopy"
    r"|Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|Scatter(List)?$|QuantUpdateScatter|.*(Kv|KV)Cache|BNTrainingUpdate$"
)
_STATE = (
    r".*(Variable|Queue|Iterator|Dataset|HashTable|LookupTable|TensorArray|Accumulator|Mutex|Barrier|Summary"
    r"|FloatStatus|FloatDebugStatus|Unstage|GetNext|Outfeed|Infeed|Reader|PyFunc)"
    r"|Var[A-Z]|Stack(Push|Pop|Close|V\d|$)|(Ordered)?Map[A-Z]|Stage|InitializeTable|InitData|Embedding(Table|Hash|Apply)"
    r"|Print|Assert|Abort|CheckNumerics|Timestamp|Save|Restore|ReadFile|WriteFile|Empty$|Profiling|LogTimeStamp"
)
_CONTROL = (
    r"Ref[A-Z]|Stream[A-Z]|Label[A-Z]|(Switch|SwitchN|Merge|Enter|Exit|NextIteration|LoopCond|ControlTrigger)$"
    r"|MemSet|AtomicAddrClean|DynamicAtomicAddrClean|Cmo$|_?Retval|_RetVal"
)
_NEVER_CONSTANT = re.compile("|".join((_RANDOM, _COMMUNICATION, _WRITERS, _STATE, _CONTROL)))
_WRITER = re.compile(_WRITERS)
_HANDLES = frozenset({"RESOURCE", "STRING_REF"})


def has_effects(node: Node) -> bool:
    tensors = (*node.input_tensors, *node.output_tensors)
    return (
        node.type in VARIABLES
        or _is_named_for_effects(node.type)
        or bool(written_slots(node))
        or any(tensor.dtype in _HANDLES for tensor in tensors)
        or _draws_dropout(node)
    )


def written_slots(node: Node) -> set[int]:
    """The inputs that it changes in place. The compiler marks one by giving an output the same name."""
    names, slots, outputs = (_listed(node, key) for key in ("_input_name_key", "_input_name_value", "_output_name_key"))
    shared = set(outputs)
    written = {slot for name, slot in zip(names, slots, strict=False) if name in shared and isinstance(slot, int)}
    return written or ({0} if node.attrs.get("reference") is True or _WRITER.match(node.type[:200]) else set())


def _listed(node: Node, key: str) -> list[str | int]:
    values = node.attrs.get(key)
    return [value for value in values if isinstance(value, str | int)] if isinstance(values, tuple) else []


def _draws_dropout(node: Node) -> bool:
    """Fused attention and recurrent operators can draw a mask of their own."""
    keep = node.attrs.get("keep_prob")
    return isinstance(keep, float) and 0 < keep < 1 and "DoMask" not in node.type


@lru_cache(maxsize=4096)
def _is_named_for_effects(kind: str) -> bool:
    return _NEVER_CONSTANT.match(kind[:200]) is not None
