"""The simulated model: what one training step of a small transformer asks the runtime to do."""

from dataclasses import dataclass
from math import prod

from cannstream.demo.records import Core, TensorSpec

LAYERS = 6
TOKENS, HIDDEN, INNER = 2048, 4096, 11008
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
_FLOAT, _INT64 = 0, 9
_FLOPS_PER_US, _ELEMENTS_PER_US = 65e6, 100e3


@dataclass(frozen=True, slots=True)
class Kernel:
    """An operator that the host launches with one ACL call, and that runs as one task."""

    call: str
    op_type: str
    core: Core
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def run_us(self) -> float:
        """Made-up speeds, chosen so that a step's kernels nearly fill the step."""
        if self.core == Core.AI_CORE:
            return 2 * prod(self.inputs[0].shape) * self.inputs[1].shape[1] / _FLOPS_PER_US
        elements = sum(prod(tensor.shape) for tensor in (*self.inputs, *self.outputs))
        return 10 + elements / _ELEMENTS_PER_US * (6 if self.core == Core.MIX_AIC else 1)


@dataclass(frozen=True, slots=True)
class Copy:
    """A transfer between the host's memory and the device's."""

    bytes: int
    direction: int


@dataclass(frozen=True, slots=True)
class Collective:
    """An HCCL operation that every rank of the job takes part in."""

    name: str
    group: str
    # Of two-byte elements.
    count: int
    reduces: bool


Operation = Kernel | Copy | Collective

_ids = TensorSpec((TOKENS,), _INT64)
_state = TensorSpec((TOKENS, HIDDEN))
_inner = TensorSpec((TOKENS, INNER))
_scale = TensorSpec((HIDDEN,))
_loss = TensorSpec((1,), _FLOAT)
_weight = TensorSpec((HIDDEN, INNER), _FLOAT)


def _vector(op_type: str, inputs: tuple[TensorSpec, ...], *outputs: TensorSpec) -> Kernel:
    return Kernel(f"aclnn{op_type}", op_type, Core.AI_VECTOR_CORE, inputs, outputs)


def _matmul(rows: int, shared: int, columns: int) -> Kernel:
    inputs = (TensorSpec((rows, shared)), TensorSpec((shared, columns)))
    return Kernel("aclnnMatmul", "MatMulV3", Core.AI_CORE, inputs, (TensorSpec((rows, columns)),))


def _attention(op_type: str, inputs: int, outputs: int) -> Kernel:
    return Kernel(f"aclnn{op_type}", op_type, Core.MIX_AIC, (_state,) * inputs, (_state,) * outputs)


_FORWARD = (
    Collective("hcom_allGather_", "weights", HIDDEN * INNER // 4, reduces=False),
    _vector("RmsNorm", (_state, _scale), _state),
    _matmul(TOKENS, HIDDEN, 3 * HIDDEN),
    _attention("FlashAttentionScore", 3, 1),
    _matmul(TOKENS, HIDDEN, HIDDEN),
    _vector("Add", (_state, _state), _state),
    _matmul(TOKENS, HIDDEN, 2 * INNER),
    _vector("SwiGlu", (TensorSpec((TOKENS, 2 * INNER)),), _inner),
    _matmul(TOKENS, INNER, HIDDEN),
    _vector("Add", (_state, _state), _state),
)

_BACKWARD = (
    _matmul(TOKENS, HIDDEN, INNER),
    _matmul(INNER, TOKENS, HIDDEN),
    _vector("SwiGluGrad", (_inner, TensorSpec((TOKENS, 2 * INNER))), TensorSpec((TOKENS, 2 * INNER))),
    _matmul(TOKENS, 2 * INNER, HIDDEN),
    _attention("FlashAttentionScoreGrad", 4, 3),
    _matmul(TOKENS, 3 * HIDDEN, HIDDEN),
    _vector("RmsNormGrad", (_state, _state, _scale), _state, _scale),
    Collective("hcom_allReduce_", "gradients", HIDDEN * INNER, reduces=True),
)

STEP: tuple[Operation, ...] = (
    Copy(TOKENS * 8, HOST_TO_DEVICE),
    Kernel("aclnnEmbedding", "GatherV2", Core.AI_VECTOR_CORE, (TensorSpec((32000, HIDDEN)), _ids), (_state,)),
    *_FORWARD * LAYERS,
    _vector("CrossEntropyLoss", (_state, _ids), _loss),
    *_BACKWARD * LAYERS,
    Kernel("aclnnIsFinite", "IsFinite", Core.AI_CPU, (_loss,), (TensorSpec((1,), 12),)),
    *(_vector("ApplyAdamW", (_weight,) * 4, _weight, _weight, _weight),) * LAYERS,
    Copy(4, DEVICE_TO_HOST),
)
