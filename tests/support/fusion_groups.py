"""Fusion groups of compute graphs, written by hand or at random."""

import random

import numpy as np

from cannstream.graphs.model import Graph, Node, Payload, Port, TensorDesc
from support.kernels import ELEMENTWISE, REDUCERS


class Group:
    def __init__(self, dtype="FLOAT"):
        self.graph, self.members, self.dtype = Graph("group"), [], dtype

    def _add(self, name, type, inputs, tensors, attrs):
        name = name or f"{type.lower()}{len(self.graph.nodes)}"
        described = [port.tensor for port in inputs]
        return self.graph.add(Node(name, type, inputs, input_tensors=described, output_tensors=tensors, attrs=attrs))

    def data(self, *shape):
        return Port(self._add(None, "Data", (), [TensorDesc(self.dtype, shape)], {}))

    def const(self, *values, dumped=True):
        tensor = TensorDesc("INT32", (len(values),))
        attrs = {"value": Payload.of(tensor, np.array(values, "<i4").tobytes())} if dumped else {}
        return Port(self._add(None, "Const", (), [tensor], attrs))

    def op(self, type, *inputs, to=None, name=None, **attrs):
        tensor = TensorDesc(self.dtype, inputs[0].tensor.shape if to is None else tuple(to))
        self.members.append(self._add(name, type, inputs, [tensor], attrs))
        return Port(self.members[-1])


class RandomGroup(Group):
    """Each operator's value is worked out by NumPy as it is added."""

    def __init__(self, seed):
        super().__init__()
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.values = {}
        pool = [self._input([self.random.choice((1, 2, 3, 4, 8)) for _ in range(self.random.randint(1, 4))])]
        steps = [self._unary, self._binary, self._binary, self._reduce, self._concat, self._transpose]
        steps += [self._slice, self._strided, self._split, self._reshape, self._expand, self._composite]
        for _ in range(self.random.randint(1, 9)):
            source = self.random.choice(pool[-3:])
            step = self.random.choice(steps) if self.values[source].ndim else self._binary
            pool.append((step if self.values[source].size < 2000 else self._unary)(source, self.values[source]))
        self.results = list({pool[-1]: None, self.random.choice(pool[1:]): None})
        self._add(None, "NetOutput", self.results, (), {})

    def feeds(self):
        return {(port.node.name, 0): value for port, value in self.values.items() if port.node.type == "Data"}

    def _input(self, shape):
        self.values[port := self.data(*shape)] = self.numbers.uniform(-1, 1, shape)
        return port

    def _made(self, value, type, *inputs, **attrs):
        self.values[port := self.op(type, *inputs, to=np.shape(value), **attrs)] = np.asarray(value)
        return port

    def _either(self, value, type, source, **parameters):
        """With its parameters as attributes or as constant inputs."""
        if self.random.random() < 0.5:
            return self._made(value, f"{type}D", source, **{name: tuple(each) for name, each in parameters.items()})
        return self._made(value, type, source, *(self.const(*each) for each in parameters.values()))

    def _unary(self, source, x):
        kind = self.random.choice(("Abs", "Neg", "Tanh"))
        return self._made(ELEMENTWISE[kind](x), kind, source)

    def _binary(self, source, x):
        def fits(value):
            return all(1 in pair or pair[0] == pair[1] for pair in zip(x.shape[::-1], value.shape[::-1], strict=False))

        if self.random.random() < 0.5:
            other = self.random.choice([port for port, value in self.values.items() if fits(value)])
        else:
            shape = [self.random.choice((1, size if size > 1 else 3)) for size in x.shape]
            other = self._input(shape[self.random.randint(0, len(shape)) :])
        kind = self.random.choice(("Add", "Sub", "Mul", "Maximum"))
        return self._made(ELEMENTWISE[kind](x, self.values[other]), kind, source, other)

    def _reduce(self, source, x):
        kind, keep = self.random.choice(list(REDUCERS)), self.random.random() < 0.6
        axes = self.random.sample(range(-x.ndim, 0), self.random.randint(1, x.ndim))
        value = REDUCERS[kind](x, tuple(axes), keepdims=keep)
        if keep and self.random.random() < 0.5:
            return self._made(value, f"Reduce{kind}", source, self.const(*axes, dumped=False))
        return self._either(value, f"Reduce{kind}", source, axes=axes)

    def _concat(self, source, x):
        axis = self.random.randrange(x.ndim)
        other = self._input([*x.shape[:axis], self.random.randint(1, 3), *x.shape[axis + 1 :]])
        value, constant = np.concatenate([x, self.values[other]], axis), self.const(axis, dumped=axis % 2)
        match self.random.randrange(4):
            case 0:
                return self._made(value, "Concat", constant, source, other)
            case 1:
                return self._made(value, "ConcatV2", source, other, constant)
            case 2:
                return self._made(value, "ConcatD", source, other, concat_dim=axis - x.ndim)
        other = self._input(x.shape)
        return self._made(np.stack([x, self.values[other]], axis), "Pack", source, other, axis=axis)

    def _transpose(self, source, x):
        order = self.random.sample(range(x.ndim), x.ndim)
        if len(set(x.shape)) == x.ndim:
            return self._made(x.transpose(order), "Transpose", source, self.const(*order, dumped=False))
        return self._either(x.transpose(order), "Transpose", source, perm=order)

    def _slice(self, source, x):
        starts = [self.random.randrange(size) for size in x.shape]
        sizes = [self.random.randint(1, size - start) for size, start in zip(x.shape, starts, strict=True)]
        value = x[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]
        return self._either(value, "Slice", source, offsets=starts, size=sizes)

    def _strided(self, source, x):
        begin, step = self.random.randrange(-x.shape[-1], x.shape[-1]), self.random.choice((1, 2, -1))
        mask, index = self.random.choice(
            [("end_mask", slice(begin, None, step)), ("shrink_axis_mask", begin), ("new_axis_mask", None)]
        )
        port = self._either(x[..., index], "StridedSlice", source, begin=(0, begin), end=(0, 0), strides=(1, step))
        port.node.attrs |= {"ellipsis_mask": 1, mask: 2}
        return port

    def _split(self, source, x):
        axis = int(np.argmax(x.shape))
        parts = np.array_split(x, min(2, x.shape[axis]), axis)
        node = self._made(parts[0], "SplitVD", source, split_dim=axis).node
        node.output_tensors = [TensorDesc(self.dtype, part.shape) for part in parts]
        self.values |= {Port(node, output): part for output, part in enumerate(parts)}
        return Port(node, len(parts) - 1)

    def _reshape(self, source, x):
        value = x.reshape(self.random.choice([x.shape[::-1], (-1,), (*x.shape, 1), (1, *x.shape)]))
        return self._made(value, "Reshape", source, self.const(*value.shape, dumped=False))

    def _expand(self, source, x):
        if self.random.random() < 0.5:
            times = [self.random.randint(1, 2) for _ in x.shape]
            return self._either(np.tile(x, times), "Tile", source, multiples=times)
        shape = (2, *(size if size > 1 else self.random.randint(1, 3) for size in x.shape))
        return self._made(np.broadcast_to(x, shape), "BroadcastTo", source, self.const(*shape))

    def _composite(self, source, x):
        match self.random.randrange(4):
            case 0:
                return self._made((x**2).sum() / 2, "L2Loss", source)
            case 1:
                return self._made((x**2).sum(-1), "SquareSumV1", source, axis=(-1,))
            case 2 if x.ndim > 2:
                bias = self._input(x.shape[1:2])
                value = (x.swapaxes(1, -1) + self.values[bias]).swapaxes(1, -1)
                return self._made(value, "BiasAdd", source, bias, data_format="NCHW")
        return self._made(x.reshape(-1, x.shape[-1]).sum(0), "BiasAddGrad", source, data_format="NHWC")
