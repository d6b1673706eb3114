"""Execute graphs for tests: a builder, random ones, and an interpreter that counts references."""

import random
import zlib
from collections import Counter
from dataclasses import dataclass
from itertools import count

from cannstream.graphs.model import Graph, Node, Port, TensorDesc

RELEASES = "ReleaseResourceIndex"


def readers_of(value):
    return [use.node for use, port in value.node.uses().items() if port == value]


class Scope:
    """One graph under construction. A value of an enclosing graph, or of Init, is brought in as the compiler would."""

    def __init__(self, model, owner=None, outer=None):
        self.model, self.owner, self.outer = model, owner, outer
        self.graph = Graph(model.name("graph"))
        self.guarders, self.brought = {}, {}
        if owner:
            owner.add_subgraph(self.graph)

    def node(self, kind, *inputs, name=None, outputs=1, **attrs):
        node = Node(name or self.model.name(kind), kind, output_tensors=[TensorDesc()] * outputs, attrs=attrs)
        self.graph.add(node)
        for value in inputs:
            self.feed(node, value)
        return node

    def op(self, kind, *inputs, **details):
        return Port(self.node(kind, *inputs, **details))

    def const(self, name=None):
        return self.op("Const", name=name)

    def feed(self, node, value):
        value = self.bring(value)
        if value in self.guarders and "NetOutput" not in node.type:
            self.guarders[value].add_control(node)
        return node.add_input(value)

    def bring(self, value):
        if value.node.graph is self.graph:
            return value
        if value not in self.brought:
            if self.outer:
                # A node's subgraphs share its inputs, but a loop's carried ones soon hold other values.
                slots = self.model.slots.setdefault(self.owner, {})
                if value not in slots:
                    slots[value] = self.outer.feed(self.owner, value)
                self.brought[value] = self.op("InnerData", index=slots[value])
            else:
                self.brought[value] = self.model.export(value)
        return self.brought[value]

    def guard(self, value, *more, kind="FreeMemory", name=None):
        """Makes the value own memory, which a guarder releases after all that read it."""
        readers = readers_of(value)
        guarder = self.guarders[value] = self.node(kind, value, *more, name=name, outputs=0, **{RELEASES: 0})
        for reader in readers:
            guarder.add_control(reader)
        value.node.attrs |= {"GuarderNodeType": kind, "owns": (*value.node.attrs.get("owns", ()), value.output)}
        return value

    def returns(self, *values):
        kind = "NetOutput" if self is self.model.main else "InnerNetOutput"
        return self.node(kind, *values, outputs=0)

    def choose(self, condition, *branches, kind="If", name=None):
        """Not yet lowered. A branch is None, or a function from its scope to the values that it returns."""
        node = self.node(kind, *([condition] if condition else []), name=name, outputs=0)
        for build in branches:
            if build is None:
                node.add_subgraph(None)
            else:
                scope = Scope(self.model, node, self)
                node.output_tensors = [TensorDesc()] * len(scope.returns(*build(scope)).inputs)
        return node

    def loop(self, carried, condition, body, name=None):
        """The condition's graph hangs from a call in the control frame. Both functions get the carried values."""
        node = self.node("While", *carried, name=name, outputs=len(carried))
        frame, inside = Scope(self.model, node, self), Scope(self.model, node, self)
        in_frame, in_body = ([each.op("InnerData", index=i) for i in range(len(carried))] for each in (frame, inside))
        call = frame.node("SubgraphCall")
        frame.node("CondSwitchNotify", Port(call))
        calls = Scope(self.model, call, frame)
        calls.node("BranchDone").add_control(calls.node("BranchPivot"))
        test = Scope(self.model, call, frame)
        test.returns(condition(test, *in_frame))
        inside.returns(*body(inside, *in_body))
        return node


class Model:
    def __init__(self):
        self.numbers, self.slots = count(), {}
        top = Scope(self)
        self.root = top.graph
        self.init, self.main, self.deinit = (
            Scope(self, top.node(kind, outputs=0), top) for kind in ("Init", "Main", "DeInit")
        )
        self.exports = self.init.returns()

    def name(self, kind):
        return f"{kind}_t{next(self.numbers)}"

    def export(self, value):
        self.init.owner.output_tensors.append(TensorDesc())
        return Port(self.init.owner, self.exports.add_input(value))

    def data(self, number):
        return [self.main.op("Data", name=f"d{index}", index=index) for index in range(number)]


def types(graph):
    return dict(Counter(node.type for node in graph.nodes))


def named(root, name):
    [node] = [node for node in root.all_nodes() if node.name == name]
    return node


def of_type(graph, kind):
    return [node for node in graph.nodes if node.type == kind]


def snapshot(root):
    return [
        (
            node.graph.name,
            node.name,
            node.type,
            [port and (port.node.name, port.output) for port in node.inputs],
            [before.name for before in node.controls],
            dict(node.attrs),
        )
        for node in root.all_nodes()
    ]


def assert_well_formed(root):
    names = [node.name for node in root.all_nodes()]
    assert len(names) == len(set(names))
    for graph in root.graphs():
        assert len(graph.ordered()) == len(graph.nodes)
        for node in graph.nodes:
            assert all(other.graph is graph for other in (*node.predecessors(), *node.successors())), node
            assert None not in node.inputs
            if node.type == "InnerData":
                assert 0 <= node.attrs["index"] < len(graph.owner.inputs)


@dataclass(eq=False)
class Value:
    number: int
    owned: bool = False
    references: int = 0


class Run:
    """Init, then Main once for each feed, then DeInit. Guarders run as early as their edges allow."""

    def __init__(self, root, feeds=((0, 1, 2), (1, 2, 3), (5, 4, 1), (2, 7, 6), (9, 3, 8), (4, 4, 5))):
        self.values, self.faults, self.outputs, self.kernels = [], set(), [], Counter()
        parts = {node.type: node for node in root.nodes}
        exported = self.graph(parts["Init"].subgraphs[0], [])
        main, deinit = ([exported[port.output] for port in parts[kind].inputs] for kind in ("Main", "DeInit"))
        for self.feed in feeds:
            self.outputs.append([value.number for value in self.graph(parts["Main"].subgraphs[0], main)])
        self.graph(parts["DeInit"].subgraphs[0], deinit)
        if any(value.references > 0 for value in self.values):
            self.faults.add("leak")

    def graph(self, graph, arguments):
        results, returned = {}, []
        for node in graph.ordered(lambda node: RELEASES not in node.attrs):
            inputs = [results[port.node][port.output] for port in node.inputs]
            if node.type in ("NetOutput", "InnerNetOutput", "CondSwitchNotify"):
                returned = inputs
            else:
                results[node] = (
                    [arguments[node.attrs["index"]]] if node.type == "InnerData" else self.node(node, inputs)
                )
        return returned

    def node(self, node, inputs):
        self.kernels[node.name] += 1
        if RELEASES in node.attrs:
            inputs[0].references -= 1
            if inputs[0].references < 0:
                self.faults.add("double_release")
            return [Value(0)]
        if any(value.owned and value.references <= 0 for value in inputs):
            self.faults.add("read_after_release")
        if node.type == "IdentityAddr":
            for value in inputs:
                value.references += 1
        if node.type in ("IdentityAddr", "PointFromInputs"):
            return inputs
        if node.subgraphs:
            return self.call(node, inputs)
        if node.type == "Data":
            words = self.feed[node.attrs["index"]]
        else:
            words = "allocator" if "L2Allocator" in node.type else (node.name, [value.number for value in inputs])
        outputs = []
        for output in range(len(node.output_tensors)):
            owned = output in node.attrs.get("owns", ())
            outputs.append(Value(zlib.adler32(repr((words, output)).encode()) % 9973, owned, int(owned)))
        self.values += outputs
        return outputs

    def call(self, node, inputs):
        first, *others = node.subgraphs
        if node.type == "SubgraphCall":
            return self.graph(others[0], inputs)
        if node.type == "While":
            carried = len(node.output_tensors)
            for _ in range(3):
                if self.graph(first, inputs)[0].number % 4 == 0:
                    break
                inputs = self.graph(others[0], inputs) + inputs[carried:]
            return inputs[:carried]
        if not of_type(first, "SwitchNotify"):
            return self.graph(node.subgraphs[inputs[0].number % len(node.subgraphs)], inputs)
        [switch] = of_type(first, "SwitchNotify")
        condition = inputs[switch.inputs[0].node.attrs["index"]]
        [pivot] = readers_of(Port(switch, 1 + condition.number % len(others)))
        return self.graph(node.subgraphs[pivot.attrs["branch"]], inputs)


def random_model(seed):
    """With nested If, Case and While, not yet lowered."""
    rng, model = random.Random(seed), Model()
    main, init = model.main, model.init
    values = model.data(3)
    for _ in range(rng.randrange(3)):
        values.append(init.op("F", init.const()))
    if rng.random() < 0.5:
        values.append(main.op("CreateHostL2Allocator", values[0]))
        if rng.random() < 0.7:
            init.op("CreateHostL2Allocator")
    values = _fill(rng, main, values, depth=0)
    main.returns(main.op("Sum", *values), *rng.sample(values, 2))
    return model


def _fill(rng, scope, values, depth):
    values, local = list(values), []

    def pick(number, among=values):
        return [rng.choice(among[-4:] if rng.random() < 0.6 else among) for _ in range(number)]

    def branch(outputs):
        def build(inner):
            made = _fill(rng, inner, values, depth + 1)
            return [inner.op("Sum", *made[len(values) :]), *pick(outputs, made)]

        return build

    def turn(inner, carried):
        return inner.op("Sum", carried, *_fill(rng, inner, [*values, carried], depth + 1)[len(values) :])

    for _ in range(rng.randint(3, 14 if depth == 0 else 6)):
        dice = rng.random()
        if dice < 0.3:
            node = scope.const().node
        elif dice < 0.84 or depth == 2:
            kind = rng.choice(("F", "G", "G", "LaunchKernelWithFlag", "AllocMemHbm"))
            node = scope.node(kind, *pick(rng.randint(1, 2)), outputs=rng.choice((1, 1, 1, 2)))
            if local and rng.random() < 0.15:
                node.add_control(rng.choice(local))
            if rng.random() < 0.4:
                second = [rng.choice(values)] if rng.random() < 0.2 else []
                scope.guard(Port(node, rng.randrange(len(node.output_tensors))), *map(scope.bring, _unguarded(second)))
        elif dice < 0.95:
            kind, number = rng.choice((("If", 2), ("Case", 3)))
            node = scope.choose(rng.choice(values), *[branch(rng.randint(0, 3))] * number, kind=kind)
        else:
            node = scope.loop([scope.op("F", *pick(1))], turn, lambda inner, carried: [turn(inner, carried)])
        local.append(node)
        values += [Port(node, output) for output in range(len(node.output_tensors))]
    return values


def _unguarded(values):
    """A guarder's second input must outlive it without a control edge from it."""
    return [value for value in values if value.node.type in ("Data", "Const")]
