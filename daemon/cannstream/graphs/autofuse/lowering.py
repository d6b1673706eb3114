"""Which operators autofuse can take, as what, and with which flag."""

from dataclasses import dataclass
from typing import Literal

from cannstream.graphs.autofuse.folding import value_of
from cannstream.graphs.autofuse.preparation import HOST_KERNELS, is_beyond_repair
from cannstream.graphs.kinds import FUSED, KEEP, OUTPUTS, VIEWS, is_constant
from cannstream.graphs.model import Node, Port

LoweringKind = Literal[
    "elementwise", "view", "reduce", "concat", "slice", "split", "transpose", "gather", "matmul", "conv"
]

_BY_DEFAULT: dict[LoweringKind, str] = {
    "elementwise": """Abs Acos Add AddV2 Asin BitwiseAnd Div Equal Erf Exp FloorDiv Gelu Greater GreaterEqual IsFinite
        IsNan Less LessEqual LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul Neg NotEqual Pow RealDiv Reciprocal
        Relu Rsqrt SelectV2 Sigmoid Sign Sqrt Sub Tanh AddN Axpy BiasAdd BNInferenceD Cast ClipByValue DivNoNan Elu
        EluGrad FusedMulAddN LeakyRelu LeakyReluGrad Log Log1p Muls ReluGrad RsqrtGrad Select SigmoidGrad Square
        SquaredDifference Swish TanhGrad ApplyAdagradD ApplyAdamD ApplyGradientDescent BroadcastTo Fill Tile TileD
        ZerosLike""",
    "view": " ".join(VIEWS),
    "reduce": "BiasAddGrad L2Loss SquareSumV1 LayerNormBetaGammaBackpropV2",
    "concat": "Pack",
}
# Each kind's name is also that of the pass that turns it on.
_BY_PASS: dict[LoweringKind, str] = {
    "reduce": """ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd
        ReduceSumD ReduceMeanD ReduceMaxD ReduceMinD ReduceProdD""",
    "concat": "Concat ConcatD ConcatV2 ConcatV2D",
    "slice": "Slice SliceD StridedSlice StridedSliceD StridedSliceV2 StridedSliceV3",
    "split": "Split SplitD SplitV SplitVD",
    "transpose": "Transpose TransposeD",
    "gather": "Gather GatherV2",
    "matmul": "MatMul MatMulV2 MatMulV3 BatchMatMul BatchMatMulV2 BatchMatMulV3",
    "conv": "Conv2D Conv2DV2",
}
PASSES = tuple(_BY_PASS)
PASS_OF = {name: kind for kind, names in _BY_PASS.items() for name in names.split()}
KIND_OF = PASS_OF | {name: kind for kind, names in _BY_DEFAULT.items() for name in names.split()}

# The inputs that carry data, for the types that also take shapes, axes or sizes as inputs.
_DATA_SLOTS = {
    **{name: slice(1) for name, kind in PASS_OF.items() if kind in ("reduce", "slice", "transpose")},
    **dict.fromkeys((*VIEWS, "BroadcastTo", "Tile", "SplitV"), slice(1)),
    **dict.fromkeys(("Fill", "Concat", "Split"), slice(1, None)),
    "ConcatV2": slice(-1),
    "GatherV2": slice(2),
}


@dataclass(frozen=True, slots=True)
class Limits:
    """Says how much one architecture lets autofuse put into one kernel."""

    loads: int
    inputs: int
    concat_inputs: int
    # Whether matmuls and convolutions fuse at all.
    fuses_cube: bool
    # Whether a gather may be on any axis, and go on into a reduce or a concat.
    any_gather: bool
    nodes: int = 64
    after_reduce: int = 3
    output_bytes: int = 13 << 30


_NEWER = Limits(loads=15, inputs=14, concat_inputs=512, fuses_cube=True, any_gather=True)
ARCHITECTURES = {
    2201: Limits(loads=4, inputs=8, concat_inputs=63, fuses_cube=False, any_gather=False),
    3510: _NEWER,
    5102: _NEWER,
}


def loads_of(node: Node) -> list[Port]:
    return [port for port in node.inputs[_DATA_SLOTS.get(node.type, slice(None))] if port]


def obstacles(ordered: list[Node], limits: Limits) -> dict[Node, str]:
    """Why each node of a graph that is not lowered is not, with every optional pass on."""
    found, constant = {}, set[Node]()
    for node in ordered:
        # The compiler has the values that the dump may lack, and folds these before it fuses.
        if is_constant(node) or (_is_foldable(node) and constant.issuperset(node.producers())):
            constant.add(node)
            found[node] = "it depends only on constants"
        elif reason := _obstacle(node, limits):
            found[node] = reason
    return found


def _is_foldable(node: Node) -> bool:
    return (node.type in KIND_OF or node.type in HOST_KERNELS) and any(node.inputs) and KEEP not in node.attrs


def _obstacle(node: Node, limits: Limits) -> str | None:
    kind = KIND_OF.get(node.type)
    if node.type in OUTPUTS:
        return "it is the graph's output"
    if node.type in FUSED:
        return "it is fused already"
    if kind is None or node.subgraphs:
        return "autofuse has no lowering for its type"
    if kind in ("matmul", "conv") and not limits.fuses_cube:
        return "matmuls and convolutions fuse only on architectures 3510 and 5102"
    if "_super_kernel_scope" in node.attrs:
        return "it is in a super kernel scope"
    if node.attrs.get("_disable_autofuse_scope"):
        return "it is in a scope that turns autofuse off"
    if is_beyond_repair(node):
        return "it has no shape input, and its output shape is unknown"
    if kind == "gather" and not limits.any_gather and _gathers_before_last_axis(node):
        return "this architecture fuses a gather only on the last axis"
    loads = loads_of(node)
    if not loads:
        return "it has no data input"
    if len(loads) > limits.concat_inputs:
        return f"it has more than {limits.concat_inputs} inputs"
    if any(0 in port.tensor.shape for port in loads) and not any(0 in out.shape for out in node.output_tensors):
        return "it turns an empty tensor into one that is not"
    return None


def _gathers_before_last_axis(node: Node) -> bool:
    rank = len(node.input_tensor(0).shape)
    if node.type == "Gather":
        return rank > 1
    axis = value_of(node.inputs[2]) if len(node.inputs) > 2 else None
    return rank > 1 and axis is not None and axis.size == 1 and axis.item() not in (-1, rank - 1)
