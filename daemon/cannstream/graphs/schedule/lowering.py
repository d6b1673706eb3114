"""From a fusion group of a compute graph to a kernel graph."""

from collections.abc import Sequence
from functools import partial

from cannstream.graphs.model import Graph, Node, Port
from cannstream.graphs.schedule.builder import BufferView, KernelBuilder, Value
from cannstream.graphs.schedule.kernel import UNRANKED
from cannstream.graphs.schedule.operators import OperatorLowering
from cannstream.graphs.schedule.parameters import declared_shape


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
