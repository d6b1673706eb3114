"""Dumps that must load, however they are spelled."""

import json
import random
import re
import tracemalloc

import pytest

from cannstream.graphs.model import Graph, Node, Payload, Port, TensorDesc
from cannstream.graphs.reading import payloads, read_dump
from cannstream.graphs.reading.writer import escaped
from support.dumps import bare_text, contents, dump_json, dump_text, random_graph, read
from support.shared import SHARED

REAL = SHARED / "graphs"
# Nodes in all of a file's graphs.
COUNTS = {
    "ge_proto_00000000_Build.txt": 6,
    "ge_proto_00000001_Build.txt": 18,
    "ge_proto_00000062_Build.txt": 170,
    "ge_proto_00015_OptimizeQuantGraph_FeGraphFusionAfter.txt": 465,
    "ge_proto_00026_afterUBMatch.txt": 399,
    "ge_proto_00046_afterUBMatch.txt": 234,
    "ge_proto_00056_Build.txt": 5,
    "test.om.json": 132,
}
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="the real dumps are not in ../shared")
WRITERS = {
    "text": dump_text,
    "json": lambda root: dump_json(root, separators=(",", ":")),
    "pretty-json-with-numbers": lambda root: dump_json(root, numbers=True, indent=4, ensure_ascii=False),
}


def op(fields):
    return read(f'graph {{ op {{ name: "n" type: "Const" {fields} }} }}').root.nodes[0]


def attribute(value):
    return op(f'attr {{ key: "k" value {{ {value} }} }}').attrs["k"]


def constants(*values):
    root = Graph("g")
    for number, data in enumerate(values):
        root.add(Node(f"c{number}", "Const", attrs={"value": Payload.of(TensorDesc("UINT8", (len(data),)), data)}))
    return root


def values_of(dump):
    return [node.attrs["value"] for node in dump.root.nodes]


@needs_real
def test_every_real_dump_is_counted():
    assert {path.name for path in REAL.iterdir() if path.suffix in (".txt", ".json")} == set(COUNTS)


@needs_real
@pytest.mark.parametrize("name", COUNTS)
def test_real_dumps_load_whole(name):
    dump = read_dump(REAL / name)
    assert (len(list(dump.root.all_nodes())), dump.warnings) == (COUNTS[name], ())
    assert dump.format == ("atc_json" if name.endswith(".json") else "ge_proto")
    if COUNTS[name] < 200:
        assert contents(read(dump_text(dump.root)).root) == contents(dump.root)


@needs_real
def test_atcs_json_agrees_with_a_json_library():
    # This release of ATC puts C escapes within JSON's.
    expected = {"i": int, "b": bool, "f": float, "s": lambda text: text.encode().decode("unicode_escape")}
    ops = json.loads((REAL / "test.om.json").read_bytes())["graph"][0]["op"]
    for given, node in zip(ops, read_dump(REAL / "test.om.json").root.nodes, strict=True):
        edges = [f"{port.node.name}:{port.output}" if port else "" for port in node.inputs]
        assert [*edges, *(f"{before.name}:-1" for before in node.controls)] == given.get("input", [])
        assert [f"DT_{tensor.dtype}" for tensor in node.output_tensors] == [
            desc["dtype"] for desc in given.get("output_desc", [])
        ]
        for entry in given["attr"]:
            for kind, value in (entry["value"] or {}).items():
                if kind in expected and not isinstance(node.attrs[entry["key"]], Payload):
                    assert node.attrs[entry["key"]] == expected[kind](value)


@pytest.mark.parametrize("writer", WRITERS)
def test_random_graphs_come_back_as_written(writer):
    for seed in range(60):
        root = random_graph(seed)
        assert contents(read(WRITERS[writer](root)).root) == contents(root), seed


@pytest.mark.parametrize("writer", WRITERS)
def test_a_chunk_may_end_anywhere(writer):
    for seed in range(8):
        root = random_graph(seed, size=4)
        # The padding takes the dump past the bytes that are read first, to tell its format.
        data = b" " * 512 + WRITERS[writer](root)
        for chunk_bytes in (1, 2, 3, 7, 64):
            assert contents(read(data, chunk_bytes=chunk_bytes).root) == contents(root), (seed, chunk_bytes)


def test_content_tells_the_format_and_the_name_only_the_stage(tmp_path):
    root = random_graph(1, depth=0)
    for data, expected in (
        (dump_text(root), "ge_proto"),
        (bare_text(root), "graph_def"),
        (dump_json(root), "atc_json"),
    ):
        for name in ("a.json", "a.pbtxt", "ge_onnx_1_Build.om"):
            (tmp_path / name).write_bytes(data)
            dump = read_dump(tmp_path / name)
            assert (dump.format, dump.stage, contents(dump.root)) == (expected, None, contents(root))


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("ge_proto_00000062_Build.txt", "Build"),
        ("ge_proto_00015_Optimize_After.txt", "Optimize_After"),
        ("ge_proto_00000007_graph_12_AfterCEM.txt", "AfterCEM"),
        ("ge_proto_00000007_aclop_graph_1_Build.txt", "Build"),
        ("ge_proto_00000007_graph_1_Build_sub_graph_3.txt", "Build"),
        ("ge_proto_00005_Build.txt.json", "Build"),
        ("ge_proto_00005_Build (1).txt", "Build"),
    ],
)
def test_stage(tmp_path, name, stage):
    (tmp_path / name).write_bytes(dump_text(constants(b"a")))
    assert read_dump(tmp_path / name).stage == stage


LAYOUTS = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "one-line": lambda text: re.sub(rb"\n *", b" ", text).strip(),
    "tight": lambda text: re.sub(rb"(?m)^ *(\w+:?) ", rb"\1", text),
    "comments": lambda text: b"# {\n" + text.replace(b"\n", b" # it's a \"{\n") + b"# no line end",
    "colons-and-commas": lambda text: re.sub(rb"(?m)([^{])$(?=\n)", rb"\1,", text).replace(b" {\n", b": {\n"),
    "angle-brackets": lambda text: re.sub(rb"(?m)\}$", b">", text.replace(b"{\n", b"<\n")),
    "single-quotes": lambda text: re.sub(rb'(?m): "(.*)"$', rb": '\1'", text),
    "adjacent": lambda text: re.sub(rb'(?m): (".*")$', rb""": '' \1 # c\n "" """, text),
    "lists": lambda text: re.sub(rb"(?m)^( *(?:dim|input|i)): (.*)$", rb"\1: [ \2 ]", text),
    "unknown-fields": lambda text: text.replace(b" op {\n", b' op { new { a: [1, "}"] b {} } 77: -1e3 [x.y]: Z\n'),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_matter(layout):
    for seed in range(5):
        root = random_graph(seed)
        for chunk_bytes in (3, 1 << 20):
            assert contents(read(LAYOUTS[layout](dump_text(root)), chunk_bytes=chunk_bytes).root) == contents(root)


@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        (r's: "\a\?\x41\x7\101\7\u00e9\U0001F600\ud83d\ude00"', "\a?A\7A\7é😀😀"),
        (r's: "\1" "23"', "\x0123"),
        (r's: "\345\233" "\276"', "图"),
        (r's: "\377"', r"\xff"),
        ('s: ""', ""),
        ("i: -0x10", -16),
        ("i: 010", 8),
        ("i: 0", 0),
        ("f: 1e-05", 1e-05),
        ("f: .5f", 0.5),
        ("f: 2", 2.0),
        ("f: -inf", float("-inf")),
        ("b: True", True),
        ("b: 0", False),
        ("dt: 3", 3),
        ("", None),
        ("list { val_type: VT_LIST_INT }", ()),
        ("list { i: [1, 2] i: 3 i: [] }", (1, 2, 3)),
        ("list_list_int { list_list_i: [{ list_i: 1 }, {}] }", ((1,), ())),
    ],
)
def test_values(spelled, value):
    assert repr(attribute(spelled)) == repr(value)


def test_what_is_left_out_is_zero_and_new_dtypes_are_kept():
    node = op("output_desc {} output_desc { dtype: DT_FLOAT3 shape {} } output_desc { dtype: 99 shape { dim: -2 } }")
    assert node.output_tensors == [TensorDesc(), TensorDesc("FLOAT3"), TensorDesc("99", (-2,))]


def test_a_null_descriptor_keeps_its_slot():
    dump = read('{"graph": [{"op": [{"name": "a", "type": "T", "input_desc": [null, {"dtype": 2}]}]}]}')
    assert dump.root.nodes[0].input_tensors == [TensorDesc(), TensorDesc("FLOAT16")]


def test_names_that_are_not_utf8_stay_apart():
    dump = read(b'graph { op { name: "\xff" type: "A" } op { name: "\\376" type: "B" input: "\\377:1" } }')
    first, second = dump.root.nodes
    assert (first.name, second.name, second.inputs) == (r"\xff", r"\xfe", [Port(first, 1)])


def test_an_old_style_loop_is_legal():
    merge, _ = read(
        'graph { op { name: "m" type: "Merge" input: ["", "n:0"] } op { name: "n" type: "NextIteration" input: "m:0" }}'
    ).root.nodes
    assert [port and port.node.name for port in merge.inputs] == [None, "n"]


def test_a_subgraph_dumped_alone_loads_without_its_own():
    dump = read("""graph { name: "body"
        op { name: "x" type: "Data" attr { key: "_parent_node_index" value { i: 0 } } }
        op { name: "if" type: "If" input: "x:0" subgraph_name: ["then", "else"] } }""")
    assert dump.root.nodes[1].subgraphs == [None, None]
    assert "without 2 of its subgraphs" in dump.warnings[0]


def test_a_graph_that_nothing_holds_is_left_out_with_a_warning():
    dump = read(dump_text(constants(b"a")) + b'graph { name: "stale" }')
    assert len(list(dump.root.graphs())) == 1
    assert "1 of the others" in dump.warnings[0]


@pytest.mark.parametrize("value", ["t { desc { dtype: DT_FLOAT } }", 't { data: "" }', "", "g { name: 'a' }", "new: 1"])
def test_constants_without_data_never_look_equal(value):
    ops = [f'op {{ name: "{name}" type: "Const" attr {{ key: "value" value {{ {value} }} }} }}' for name in "ab"]
    first, second = values_of(read(f"graph {{ {' '.join(ops)} }}"))
    assert first != second
    assert first.data is None


def test_empty_tensors_are_known():
    first, second = values_of(read(dump_text(constants(b"", b""))))
    assert first == second == Payload.of(TensorDesc("UINT8", (0,)), b"")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("size", [8, 4096, 4097, 50_000])
def test_payloads_compare_by_value_whether_kept_or_not(writer, size):
    data = bytes(random.Random(size).choices(b'\\"\0a', k=size))
    written = WRITERS[writer](constants(data, data, data[:-1] + b"b"))
    for chunk_bytes in (61, 1 << 20):
        first, same, other = values_of(read(written, chunk_bytes=chunk_bytes))
        assert first == same != other
        assert first.data == (data if size <= 4096 else None)


def test_weights_spend_the_budget_but_leave_room_for_axes(monkeypatch):
    monkeypatch.setattr(payloads, "BUDGET_BYTES", 20_000)
    weights = [bytes([number]) * 1000 for number in range(20)]
    *found, first_again, last_again, axis = values_of(read(dump_text(constants(*weights, *weights[::19], b"\1"))))
    assert [value.data for value in found] == weights[:8] + [None] * 12
    assert (first_again, last_again, axis.data) == (found[0], found[-1], b"\1")
    assert len(set(found)) == 20


@pytest.mark.parametrize("writer", ["text", "json"])
def test_memory_does_not_follow_a_payloads_size(tmp_path, writer):
    piece = escaped(random.Random(0).randbytes(1 << 16))
    piece = piece if writer == "text" else json.dumps(piece)[1:-1]
    path = tmp_path / "dump"
    path.write_bytes(WRITERS[writer](constants(b"HERE")).replace(b"HERE", piece.encode() * 200))
    tracemalloc.start()
    try:
        read_dump(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_equal_descriptors_and_attributes_are_one_object():
    root = Graph("g")
    for name in "ab":
        root.add(Node(name, "T", output_tensors=[TensorDesc("FLOAT", (2,), attrs={"k": 1})], attrs={"pads": (1, 2)}))
    for writer in WRITERS.values():
        first, second = read(b" " * 512 + writer(root)).root.nodes
        assert first.output_tensors[0] is second.output_tensors[0]
        assert first.attrs["pads"] is second.attrs["pads"]
