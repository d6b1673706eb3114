"""`cannstream advise`, run as a user does."""

import json
import shutil
from pathlib import Path

import jsonschema
import msgpack
import pytest

import cannstream as library
from cannstream.demo import graph as demo
from cannstream.graphs.drawing import MOST_NODES, dot
from cannstream.graphs.finding import Finding
from cannstream.graphs.model import Graph, Node, Port, TensorDesc
from support.command import cannstream
from support.dumps import dump_text
from support.shared import SHARED, needs_shared

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "schemas" / "finding.schema.json").read_text())
UNPRICED = ["fusion_group", "constant_work", "duplicate_conversion", "branches"]
CHAIN = ("gate/Mul", "gate/Add", "gate/Sigmoid", "gate/Square")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("advise") / "new folder"
    result = cannstream("demo", "--write-graph", folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def dump(folder):
    return folder / demo.DUMP


@pytest.fixture(scope="module")
def priced(dump, folder):
    return findings(dump, "--profile", folder)


def findings(*arguments):
    result = cannstream("advise", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    events = list(map(json.loads, result.stdout.splitlines()))
    validator = jsonschema.Draft202012Validator(SCHEMA)
    for event in events:
        validator.validate(event)
        del event["rev"]
    return events


def about(events, rule, *nodes):
    [event] = [each for each in events if each["rule"] == rule and set(each["nodes"]) == set(nodes)]
    return event


def total(*names):
    """Every five runs, a task takes 0 + 1 + 2 + 3 + 4 steps longer."""
    return sum(demo.DURATIONS[name] * demo.RUNS + 10 * demo.JITTER_NS * demo.RUNS // 5 for name in names)


def flat(text):
    return " ".join(text.split())


def constant_chain(names):
    tensor = TensorDesc("FLOAT", (8,))
    root = Graph("g")
    last = root.add(Node("weight", "Const", output_tensors=[tensor]))
    for name in names:
        last = root.add(Node(name, "SoftmaxV2", [Port(last)], input_tensors=[tensor], output_tensors=[tensor]))
    data = root.add(Node("x", "Data", output_tensors=[tensor]))
    last = root.add(Node("y", "MatMul", [Port(last), Port(data)], input_tensors=[tensor] * 2, output_tensors=[tensor]))
    root.add(Node("out", "NetOutput", [Port(last)], input_tensors=[tensor]))
    return root


def test_the_demo_is_priced_by_the_durations_that_it_wrote(priced):
    expected = [
        (about(priced, "constant_work", "weight/Cast", "weight/TransData"), total("weight/Cast", "weight/TransData")),
        (about(priced, "fusion_group", *CHAIN), total("gate/Mul", "gate/Add", "gate/Square")),
        (about(priced, "duplicate_conversion", "sum/Cast"), total("sum/Cast")),
    ]
    assert [event for event, _ in expected] == priced[:3]
    for event, saved_ns in expected:
        price = event["evidence"]["price"]
        assert (price["runs"], price["saved_ns"], price["measured_ns"]) == (200, saved_ns, total(*event["nodes"]))
        assert event["basis"] == "device"
    taken, never = priced[3:]
    assert (taken["rule"], taken["evidence"]["price"]["measured_ns"]) == ("branch_cost", total("keep/Sort"))
    assert (never["rule"], never["nodes"]) == ("branch_never_taken", ["choose", "sample/Multinomial"])
    all_ns = total(*demo.DURATIONS) + (demo.CLEARING_NS + 2 * demo.JITTER_NS) * demo.RUNS
    match = {"launched_nodes": 14, "matched_nodes": 14, "devices": 1, "runs": 200}
    assert priced[0]["evidence"]["profile"] == match | {"device_ns": all_ns, "profile_ns": all_ns}


@pytest.mark.parametrize("encoding", ["json", "msgpack"])
def test_an_events_file_with_repeats_revisions_and_retractions_gives_the_same(dump, folder, priced, tmp_path, encoding):
    events = list(map(json.loads, cannstream("replay", folder).stdout.splitlines()))
    run = next(event for event in events if event["type"] == "run" and event.get("op_name") == "weight/Cast")
    stale, ghost = run | {"rev": 1, "duration_ns": 10**9}, run | {"id": run["id"] + "0"}
    common = {name: ghost[name] for name in ("v", "type", "id", "node", "capture", "time_ns")}
    events = [stale, ghost, *events, *events[::3], common | {"rev": run["rev"] + 1, "retracted": True}, ghost, stale]
    encode = msgpack.packb if encoding == "msgpack" else lambda event: f"{json.dumps(event)}\n".encode()
    (tmp_path / "events").write_bytes(b"".join(map(encode, events)))
    assert findings(dump, "--profile", tmp_path / "events") == priced


def test_a_copy_of_a_capture_is_not_more_runs(dump, folder, priced, tmp_path):
    for name in "ab":
        shutil.copytree(folder, tmp_path / name)
    assert findings(dump, "--profile", tmp_path) == priced


def test_without_device_logs_runs_are_executions(dump, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "p", ignore=shutil.ignore_patterns("device_*"))
    result = cannstream("advise", dump, "--profile", tmp_path / "p", "--sink", tmp_path / "out", "--all")
    assert "The profile has no device times" in flat(result.stdout)
    events = list(library.read(tmp_path / "out"))
    assert [event.rule for event in events] == UNPRICED
    for event in events:
        assert (event.basis, event.evidence["price"]["runs"]) == ("host", 200)
        assert "saved_ns" not in event.evidence["price"]


def test_without_a_profile_launches_rank_and_ids_are_the_same(dump, priced):
    events = findings(dump)
    assert [event["rule"] for event in events] == UNPRICED
    assert {event["id"] for event in events[:3]} == {event["id"] for event in priced[:3]}


def test_the_report(dump, folder):
    text = cannstream("advise", dump, "--profile", folder, "--top", 2).stdout
    assert max(map(len, text.splitlines())) <= 80
    for words in ("14 of its 14 launched nodes, in 200 runs", "1. constant_work: saves at most 212.00 us, 2 launches"):
        assert words in flat(text)
    for words in ("ceilings", "AUTOFUSE_FLAGS", "Traits:", "Not shown: 1 duplicate_conversion"):
        assert words in text
    assert "Warning" not in text


def test_the_profile_of_another_graph_and_an_early_stage_are_warned_of_once(folder, tmp_path):
    path = tmp_path / "ge_proto_00000003_graph_1_AfterInfershape.txt"
    path.write_bytes(dump_text(constant_chain("ab")))
    text = flat(cannstream("advise", path, "--profile", folder).stdout)
    assert (text.count("No operator of this graph is in the profile"), text.count("before the Build")) == (1, 1)
    path.write_bytes(dump_text(constant_chain([*"ab", "top/Cast"])))
    assert "Little of this graph is in the profile (1 of 4" in flat(
        cannstream("advise", path, "--profile", folder).stdout
    )


def test_an_event_has_the_setting_and_the_warning_in_its_advice(priced, tmp_path):
    assert about(priced, "fusion_group", *CHAIN)["advice"].startswith(
        'Set AUTOFUSE_FLAGS="--enable_autofuse=true". The'
    )
    (path := tmp_path / "unnamed.txt").write_bytes(dump_text(constant_chain("ab")))
    event = about(findings(path), "constant_work", "a", "b")
    assert event["advice"].startswith(f"{event['evidence']['warning']} Compute these once")
    assert event["advice"] in flat(cannstream("advise", path).stdout)


def test_bad_dumps_get_a_line_each_and_the_rest_is_reported(dump, folder, tmp_path):
    (tmp_path / "cut.txt").write_bytes(dump.read_bytes()[:900])
    result = cannstream("advise", tmp_path / "cut.txt", dump, tmp_path / "none.txt", folder)
    cut, missing, whole_folder = result.stderr.splitlines()
    assert (result.returncode, "constant_work" in result.stdout) == (1, True)
    assert ("cut.txt" in cut, "No such file" in missing, whole_folder.endswith(f"such as {dump}")) == (True,) * 3


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (("--profile", "/dev/null/x"), 1, "cannot read"),
        (("--dot", "99"), 2, "the dump has 4 findings"),
        (("--dot", "1", "--json"), 2, "cannot both"),
        (("--encoding", "msgpack"), 2, "give --sink"),
        (("--architecture", "910"), 2, "not one of 2201"),
    ],
)
def test_wrong_settings(dump, flags, status, said):
    result = cannstream("advise", dump, *flags)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert said in result.stderr


def test_a_dump_is_neither_a_sink_nor_a_profile(dump):
    for flag, status, said in (("--sink", 2, "would spoil"), ("--profile", 1, "holds no readable event")):
        result = cannstream("advise", dump, flag, dump)
        assert (result.returncode, result.stderr.count("\n"), said in result.stderr) == (status, 1, True)


def test_the_manual_shows_what_the_commands_print(folder):
    result = cannstream("advise", demo.DUMP, "--profile", ".", "--top", 2, cwd=folder)
    assert f"```text\ntry/{result.stdout}```" in (ROOT / "docs" / "advisor.md").read_text()


def test_the_demo_overwrites_nothing(folder):
    result = cannstream("demo", "--write-graph", folder)
    assert (result.returncode, "exists already" in result.stderr) == (1, True)


def test_names_stay_text(tmp_path):
    names = ["\x1b[2J\n[red]x", 'q"\\N&lt;<b>', "long" * 5000]
    (tmp_path / "d.txt").write_bytes(dump_text(constant_chain(names)))
    text = cannstream("advise", tmp_path / "d.txt", "--sink", tmp_path / "out", "--encoding", "msgpack").stdout
    assert "\x1b" not in text
    assert "\\x1b[2J\\n[red]x" in text
    assert len(text) < 2000
    assert list(next(library.read(tmp_path / "out")).nodes) == names
    drawing = cannstream("advise", tmp_path / "d.txt", "--dot", 1).stdout
    assert r'"\\x1b[2J\\n[red]x\nSoftmaxV2"' in drawing
    assert r'"q\"\\N&amp;lt;<b>\nSoftmaxV2"' in drawing
    assert (drawing.count("gold"), drawing.count("gray50"), drawing.count("->")) == (3, 2, 4)


def test_a_large_drawing_is_cut():
    names = tuple(f"n{number}" for number in range(MOST_NODES + 7))
    drawing = dot(constant_chain(names), Finding("rule", "", "", names))
    assert (drawing.count("gold"), "7 more nodes are not drawn" in drawing) == (MOST_NODES, True)


def test_a_finding_too_large_for_kafka_is_cut_and_says_so(kafka, tmp_path):
    (tmp_path / "d.txt").write_bytes(dump_text(constant_chain([f"layer{number}/op" for number in range(2000)])))
    sink = f"kafka://127.0.0.1:{kafka.port}/advice"
    result = cannstream("advise", tmp_path / "d.txt", "--sink", sink, "--kafka-max-message-bytes", 10_000)
    assert (result.returncode, "its lists are cut" in result.stderr) == (0, True)
    [event] = [each for each in library.read(sink) if each.rule == "constant_work"]
    assert event.nodes
    assert len(event.nodes) + event.evidence["nodes_omitted"] == 2000


@needs_shared
def test_every_real_dump(tmp_path):
    paths = sorted([*(SHARED / "graphs").glob("*.txt"), *(SHARED / "graphs").glob("*.json")])
    result = cannstream("advise", *paths, "--sink", tmp_path / "out")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("No profile") == len(paths) == 8
    assert max(len(line) for line in result.stdout.splitlines() if not line.startswith("AUTOFUSE_FLAGS")) <= 80
    events = list(library.read(tmp_path / "out"))
    assert len({event.id for event in events}) == len(events)
    assert sum(len(e.nodes) for e in events if e.rule == "constant_work" and "00026" in e.capture) == 164
