"""Operators of a compute graph that depend only on constants."""

import pytest

from cannstream.graphs import motion
from cannstream.graphs.model import Graph, Node, Port, TensorDesc
from cannstream.graphs.reading import read_dump
from support.shared import SHARED, needs_shared


def add(graph, name, kind, *inputs, **attrs):
    ports = [Port(each) for each in inputs]
    return graph.add(Node(name, kind, ports, output_tensors=[TensorDesc("FLOAT", (4,))], attrs=attrs))


def constant_names(graph):
    return {name for finding in motion.findings(graph, "Build") for name in finding.nodes}


def chain(kind, **attrs):
    graph = Graph("g")
    add(graph, "after", "Relu", add(graph, "op", kind, add(graph, "c", "Const"), **attrs))
    return graph


@needs_shared
@pytest.mark.parametrize(
    ("pattern", "count"), [("*_00015_*", 108), ("*_00026_*", 164), ("*_00046_*", 0), ("*_00000062_*", 0)]
)
def test_real_dumps(pattern, count):
    [path] = (SHARED / "graphs").glob(pattern)
    dump = read_dump(path)
    findings = motion.findings(dump.root, dump.stage)
    names = [name for finding in findings for name in finding.nodes]
    assert len(names) == len(set(names)) == count
    assert len(findings) <= 2
    assert all(finding.evidence["may_still_fold"] for finding in findings)
    if count == 164:
        assert findings[0].evidence["types"] == {"Cast": 108, "TransData": 55, "Reshape": 1}


def test_operators_are_named_and_constants_are_not():
    graph = Graph("g")
    weight, data = add(graph, "weight", "PlaceHolder", parentOpType="Const"), add(graph, "x", "Data")
    view = add(graph, "view", "Reshape", add(graph, "cast", "Cast", weight), add(graph, "shape", "Constant"))
    scaled = add(graph, "scaled", "Mul", view, add(graph, "file", "FileConstant"))
    add(graph, "other", "Cast", add(graph, "fed", "PlaceHolder", parentOpType="Data"))
    add(graph, "pinned", "Cast", weight).add_control(data)
    add(graph, "noop", "NoOp").add_control(weight)
    add(graph, "out", "NetOutput", add(graph, "product", "MatMul", data, scaled), scaled)
    conversions, computations = motion.findings(graph, "Build")
    assert (conversions.nodes, conversions.launches, conversions.bytes) == (("cast", "view"), 1, 16)
    assert computations.nodes == ("scaled",)
    assert {(each.rule, each.saves) for each in (conversions, computations)} == {("constant_work", "all")}


NEVER = """
RandomUniform RandomStandardNormal StatelessRandomUniformV2 DSARandomNormal DSAGenBitMask TruncatedNormal Multinomial
ParameterizedTruncatedNormal DropOutGenMask DropOutGenMaskV3 StatelessDropOutGenMask Dropout DropoutV2 Randperm
StatelessRandperm Bernoulli StatelessBernoulli Uniform Normal Exponential Poisson RandomShuffle UniformCandidateSampler
SampleDistortedBoundingBox StatefulUniform HcomAllReduce HcomBroadcast HcomAllGather HcomReceive HcomAllToAllV
HorovodAllreduce MatmulAllReduce AllGatherMatmul MatmulReduceScatter GroupedMatMulAlltoAllv MoeDistributeDispatch Send
Recv Variable VariableV2 VarHandleOp RefData ReadVariableOp VarIsInitializedOp Assign AssignAdd AssignVariableOp
ApplyAdamD SparseApplyFtrl ResourceGather ScatterUpdate ScatterNdAdd InplaceAdd GetNext IteratorV2 FIFOQueue
OutfeedEnqueueOp TensorArrayRead StackPush LookupTableFind NPUGetFloatStatus NPUClearFloatStatusV2 Print PrintV2 Assert
Timestamp Save Switch Merge Enter StreamActive MemSet NetOutput End Data
"""
PURE = """
Cast TransData Fill Range Shape BroadcastTo ReduceSum ScatterNd TensorScatterUpdate ShuffleChannel DropOutDoMask Pack
LayerNorm L2Normalize ApplyRotaryPosEmb GatherV2 Exp Identity AscendQuant
"""


def test_random_stateful_and_communication_operators_are_never_constant():
    assert [kind for kind in NEVER.split() if constant_names(chain(kind))] == []


def test_operators_with_similar_names_are_constant():
    assert [kind for kind in PURE.split() if constant_names(chain(kind)) != {"op", "after"}] == []


def test_state_shows_in_attributes_and_types_too():
    in_place = {"_input_name_key": ("var",), "_input_name_value": (0,), "_output_name_key": ("var",)}
    assert not constant_names(chain("Custom", **in_place))
    assert not constant_names(chain("Custom", reference=True))
    assert not constant_names(chain("FlashAttentionScore", keep_prob=0.9))
    assert constant_names(chain("FlashAttentionScore", keep_prob=1.0))
    assert constant_names(chain("Custom", _input_name_key=3, _output_name_key=((), None)))
    graph = chain("Custom")
    graph.nodes[1].output_tensors = [TensorDesc("RESOURCE")]
    assert not constant_names(graph)


def test_a_value_that_is_written_in_place_is_not_constant():
    graph = Graph("g")
    constant = add(graph, "c", "Const")
    zeros = add(graph, "zeros", "ZerosLike", constant)
    add(graph, "write", "ScatterUpdate", add(graph, "view", "Reshape", zeros), add(graph, "update", "Cast", constant))
    add(graph, "read", "Relu", zeros)
    assert constant_names(graph) == {"update"}


@pytest.mark.parametrize("kind", ["Data", "Variable", "Source"])
def test_a_control_edge_from_a_constant_makes_no_source_constant(kind):
    graph = Graph("g")
    source = add(graph, "source", kind)
    source.add_control(add(graph, "c", "Const"))
    add(graph, "after", "Relu", source)
    assert not constant_names(graph)


@pytest.mark.parametrize(("kind", "expected"), [("If", {"passed"}), ("PartitionedCall", {"passed"}), ("While", set())])
def test_constants_enter_subgraphs_but_not_loops(kind, expected):
    graph, inner = Graph("g"), Graph("inner")
    constant = add(graph, "c", "Const")
    owner = add(graph, "owner", kind, constant, constant)
    owner.add_subgraph(inner)
    add(graph, "after", "Relu", owner)
    add(inner, "passed", "Relu", add(inner, "argument", "Data", _parent_node_index=1))
    add(inner, "stray", "Relu", add(inner, "unknown", "Data", _parent_node_index=2))
    add(inner, "own", "Relu", add(inner, "local", "Const"))
    assert constant_names(graph) == {"own"} | expected


@pytest.mark.parametrize(
    ("stage", "warns"),
    [
        ("Build", False),
        ("PreRunAfterBuild", False),
        (None, True),
        ("PreRunBegin", True),
        ("PreRunAfterOptimizeGraphBeforeBuild", True),
        ("BuildBegin", True),
    ],
)
def test_warns_unless_the_stage_is_build(stage, warns):
    [finding] = motion.findings(chain("Mul"), stage)
    assert finding.evidence["may_still_fold"] is warns
    assert ("may still fold" in finding.warning) is warns
    assert ("may still fold" in finding.evidence.get("warning", "")) is warns
