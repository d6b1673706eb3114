"""From a fusion group of a compute graph to a kernel graph: how each type of operator is written in one."""

from collections.abc import Callable, Sequence
from functools import partial

from cannstream.graphs.kinds import VIEWS
from cannstream.graphs.model import Graph, Node, Port
from cannstream.graphs.schedule import views
from cannstream.graphs.schedule.builder import BufferView, KernelBuilder, Value, dtype_of, repeats_of
from cannstream.graphs.schedule.layouts import REDUCES, UNRANKED, Repeats, plain
from cannstream.graphs.schedule.parameters import (
    axes_within,
    concat_axis_by_shape,
    declared_shape,
    integers,
    reduce_axes_by_shape,
)

_REDUCES = {f"Reduce{kind}{form}": kind for kind in REDUCES for form in ("", "D")}
# Their inputs do not line up with their outputs, so nothing is broadcast.
_OPAQUE = ("MatMul", "BatchMatMul", "Conv2D", "Gather")


def lower(members: Sequence[Node]) -> Graph:
    """The members are in topological order. Each Data and Output has the `port` that it stands for, by name."""
    builder, inside = KernelBuilder(), set(members)
    values: dict[Port | None, Value] = {}

    def read(member: Node, slot: int) -> Value:
        port = member.inputs[slot] if slot < len(member.inputs) else None
        tensor = member.input_tensor(slot)
        if port is None or port not in values:
            stored = port.tensor if port and declared_shape(tensor) == UNRANKED else tensor
            repeats = builder.symbolic(declared_shape(stored))
            data = builder.add("Data", (), stored.dtype, repeats, port=port and (port.node.name, port.output))
            values[port] = BufferView.of(data.node)
        return builder.conformed(values[port], declared_shape(tensor))

    for member in members:
        builder.origin = member.name
        results = OperatorLowering(builder, member, partial(read, member)).lower()
        leaving = {port for (user, _), port in member.uses().items() if user not in inside}
        for output, result in enumerate(results):
            port = Port(member, output)
            values[port] = builder.conformed(result, declared_shape(port.tensor))
            if port in leaving or not member.use_count:
                builder.stored(values[port], "Output", port=(member.name, output))
    return builder.kernel


class OperatorLowering:
    """One operator being lowered. `read` gives the value at an input slot."""

    def __init__(self, builder: KernelBuilder, node: Node, read: Callable[[int], Value]) -> None:
        self._builder, self._node, self._read = builder, node, read
        self._slots = [slot for slot, port in enumerate(node.inputs) if port]
        self._dtype, self._shape = node.output_tensor().dtype, declared_shape(node.output_tensor())

    def lower(self) -> Sequence[Value]:
        """Its outputs, in shapes that may still differ from the declared ones by a reshape."""
        builder, node, read = self._builder, self._node, self._read
        match node.type:
            case kind if kind in VIEWS:
                return [read(0) if self._shape != UNRANKED else builder.reshaped(read(0), UNRANKED)]
            case kind if kind in _REDUCES:
                return [self._reduce(_REDUCES[kind], read(0), integers(node, "axes", 1))]
            case "SquareSumV1":
                return [self._reduce("Sum", self._elementwise("Square", [read(0)]), integers(node, "axis"))]
            case "L2Loss":
                halves = self._elementwise("Muls", [self._elementwise("Square", [read(0)])], value=0.5)
                return [self._reduce("Sum", halves, None)]
            case "BiasAddGrad":
                rank = len(repeats_of(read(0)))
                channel = 1 if self._has_channels_first() and rank > 1 else rank - 1
                return [self._reduce("Sum", read(0), tuple(axis for axis in range(rank) if axis != channel))]
            case "LayerNormBetaGammaBackpropV2":
                leading = tuple(range(len(repeats_of(read(0))) - len(self._shape))) if self._shape != UNRANKED else None
                scaled = self._elementwise("Mul", [read(0), read(1)])
                return [self._reduce("Sum", value, leading) for value in (scaled, read(0))]
            case "Concat" | "ConcatV2" | "ConcatD" | "ConcatV2D" | "Pack" if self._slots:
                return [self._concat()]
            case "Transpose" | "TransposeD":
                return [views.transposed(builder, node, builder.in_memory(read(0)))]
            case "Slice" | "SliceD":
                return [views.sliced(builder, node, builder.in_memory(read(0)))]
            case "StridedSlice" | "StridedSliceD" | "StridedSliceV2" | "StridedSliceV3":
                return [views.strided(builder, node, builder.in_memory(read(0)))]
            case "Split" | "SplitD" | "SplitV" | "SplitVD":
                return views.split(builder, node, builder.in_memory(read(int(node.type == "Split"))))
            case "BroadcastTo" | "Fill":
                return [self._broadcast_to(read(int(node.type == "Fill")))]
            case "Tile" | "TileD":
                return [self._tile(read(0))]
            case "BiasAdd" | "BNInferenceD" if self._slots:
                return [self._per_channel()]
            case kind if kind.startswith(_OPAQUE) or not self._slots:
                inputs = [read(slot) for slot in self._slots]
                return [builder.add(kind, inputs, self._dtype, builder.symbolic(self._shape))]
        result = self._elementwise(node.type, [read(slot) for slot in self._slots])
        # An optimiser's step has several outputs of one shape.
        return [result] * max(len(node.output_tensors), 1)

    def _elementwise(self, type: str, inputs: list[Value], **attrs: float) -> Value:
        builder, shapes = self._builder, [repeats_of(value) for value in inputs]
        if len(set(inputs)) == 1:
            repeats = shapes[0]
        else:
            repeats = builder.symbolic(self._shape if UNRANKED in shapes else _joint_shape(shapes))
            inputs = [builder.broadcast(value, repeats) for value in inputs]
        return builder.add(type, inputs, self._dtype, repeats, **attrs)

    def _has_channels_first(self) -> bool:
        return str(self._node.attrs.get("data_format", self._node.input_tensor(0).layout)) in ("NCHW", "NCDHW")

    def _per_channel(self) -> Value:
        main, *others = (self._read(slot) for slot in self._slots)
        if self._has_channels_first() and (rank := len(repeats_of(main))) > 2:
            for place, value in enumerate(others):
                if len(repeats := repeats_of(value)) == 1 and repeats != UNRANKED:
                    others[place] = self._builder.reshaped(value, (1, *repeats, *[1] * (rank - 2)))
        return self._elementwise(self._node.type, [main, *others])

    def _broadcast_to(self, value: Value) -> Value:
        repeats = self._builder.symbolic(self._shape)
        result = self._builder.broadcast(value, repeats)
        if repeats_of(result) == repeats:
            return result
        return self._builder.add("BroadcastTo", [result], self._dtype, repeats)

    def _tile(self, value: Value) -> Value:
        """Each axis that is repeated gets one of size 1 before it, unless it has that size itself."""
        builder, before, after = self._builder, repeats_of(value), self._shape
        times = integers(self._node, "multiples", 1)
        if UNRANKED not in (before, after):
            before = (1,) * (len(after) - len(before)) + before
            if (times is None or len(times) != len(before)) and len(before) == len(after):
                pairs = zip(before, after, strict=True)
                times = tuple(new // old if old > 0 and new > 0 else -1 for old, new in pairs)
        if UNRANKED in (before, after) or times is None or len(times) != len(before) or min(times, default=1) < 1:
            builder.doubt_broadcast(value)
            return builder.add("Tile", [value], self._dtype, builder.symbolic(after))
        narrow, wide = [], []
        for size, factor in zip(before, times, strict=True):
            if factor != 1:
                narrow.append(1)
                wide.append(factor)
            if size != 1 or factor == 1:
                narrow.append(size)
                wide.append(size)
        return builder.broadcast(builder.reshaped(value, tuple(narrow)), tuple(wide))

    def _reduce(self, kind: str, value: Value, given: tuple[int, ...] | None) -> Value:
        before = repeats_of(value)
        # An empty list means every axis to some frameworks and none to others: the shapes tell which.
        axes, last_axis = axes_within(given or None, before), None
        if axes is None:
            axes, last_axis = reduce_axes_by_shape(before, self._shape)
        if axes is None:
            repeats = self._builder.symbolic(self._shape)
            return self._builder.add(kind, [value], self._dtype, repeats, axes=None, last_axis=last_axis)
        repeats = tuple(1 if axis in axes else size for axis, size in enumerate(before))
        axes = tuple(axis for axis in sorted(set(axes)) if before[axis] != 1)
        result = self._builder.add(kind, [value], self._dtype, repeats, axes=axes)
        return result if self._shape != UNRANKED else self._builder.reshaped(result, UNRANKED)

    def _concat(self) -> Value:
        builder, node, whole = self._builder, self._node, self._shape
        axis_slot = {"Concat": 0, "ConcatV2": len(node.inputs) - 1}.get(node.type)
        parts = [self._read(slot) for slot in self._slots if slot != axis_slot] or [self._read(0)]
        if node.type == "Pack":
            given = axes_within(integers(node, "axis") or (0,), whole)
            for place, part in enumerate(parts):
                if given and (repeats := repeats_of(part)) != UNRANKED:
                    parts[place] = builder.reshaped(part, (*repeats[: given[0]], 1, *repeats[given[0] :]))
        else:
            given = axes_within(integers(node, "concat_dim", axis_slot), repeats_of(parts[0]))
        parts = [part for part in parts if 0 not in repeats_of(part)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        shapes = [repeats_of(part) for part in parts]
        axis = given[0] if given else concat_axis_by_shape([plain(shape) for shape in shapes], whole)
        if axis is None or UNRANKED in shapes or any(not axis < len(shape) == len(shapes[0]) for shape in shapes):
            return builder.add("Concat", parts, dtype_of(parts[0]), UNRANKED)
        sizes = [shape[axis] for shape in shapes]
        repeats = (*shapes[0][:axis], sum(sizes) if min(sizes) >= 0 else -1, *shapes[0][axis + 1 :])
        return builder.add("Concat", parts, dtype_of(parts[0]), builder.symbolic(repeats))


def _joint_shape(shapes: list[Repeats]) -> Repeats:
    """What they broadcast to, with -1 where unrelated symbols meet."""
    joint = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        joint.append(-1 if len(sizes) > 1 and max(sizes) < 0 else max(sizes, default=1))
    return tuple(joint)
