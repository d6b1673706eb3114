"""From events to prices: the profile, the join and the ranking."""

import gzip
import json
import shutil
import tracemalloc
from collections import Counter
from itertools import count

import msgspec
import pytest

from cannstream.events.types import CLASSES
from cannstream.graphs.finding import Finding, Measured
from cannstream.graphs.join import Join
from cannstream.graphs.model import Graph, Node
from cannstream.graphs.pricing import ranked
from cannstream.graphs.profile import Profile
from cannstream.graphs.reading import read_dump
from cannstream.views.advice import read_profile
from support.command import cannstream
from support.dumps import dump_text
from support.shared import CASES, CORPUS, needs_shared

NUMBERS = count(1)


def event(type, capture_id="c", **fields):
    number = next(NUMBERS)
    common = {"v": 1, "id": f"{capture_id}-{number}", "rev": 1, "node": "n", "capture": "PROF", "time_ns": number}
    return msgspec.convert(common | {"type": type, "device_id": 0} | fields, CLASSES[type])


def run(name, duration_ns, **fields):
    return event("run", **{"kind": "compute", "op_name": name, "duration_ns": duration_ns} | fields)


def task(name, began=None, op_type="Add", dynamic=True, **fields):
    began = began or next(NUMBERS)
    api = {"level": "node", "name": name, "begin_ns": began, "end_ns": began}
    compute = {"op_name": name, "op_type": op_type, "dynamic": dynamic}
    return event("task", kind="compute", thread_id=1, api=api, compute=compute, **fields)


def fusion(name, *members):
    return event("fusion_op", name=name, members=members)


def graph(*names, **originals):
    root = Graph("g")
    for name in (*names, *originals):
        root.add(Node(name, "Add", attrs={"_datadump_original_op_names": tuple(originals.get(name, ()))}))
    return root


def joined(root, *events):
    profile = Profile()
    for each in events:
        profile.add(each)
    return Join(root, profile)


def price(join, *nodes, saves="all"):
    return ranked([Finding("rule", "", "", nodes, saves=saves)], join)[0].price


@pytest.mark.parametrize(("saves", "saved"), [("all", 60), ("all_but_longest", 20), ("nothing", 0)])
def test_what_a_finding_saves(saves, saved):
    found = price(joined(graph(*"abc"), *[run("a", 10), run("b", 20), run("c", 400)] * 2), *"ab", saves=saves)
    assert (found.runs, found.measured_ns, found.saved_ns, found.shared_with) == (2, 60, saved, ())


def test_a_kernel_fused_after_the_dump_counts_once_and_is_said_to_be_shared():
    join = joined(graph(*"abc"), fusion("abcd", *"abcd"), run("abcd", 100))
    assert (price(join, *"ab").saved_ns, price(join, *"ab").shared_with) == (100, ("c", "d"))
    assert price(join, *"ab", saves="all_but_longest").saved_ns == 0
    assert (join.match.matched_nodes, join.match.device_ns) == (3, 100)
    assert join.measured() == {"a": Measured(1, 100), "b": Measured(1, 0), "c": Measured(1, 0)}


def test_a_fused_node_is_found_by_its_original_names():
    assert price(joined(graph(ab="ab"), run("a", 1), run("b", 2)), "ab").saved_ns == 3
    found = price(joined(graph(ab="ab"), fusion("abc", *"abc"), run("abc", 7)), "ab")
    assert (found.saved_ns, found.shared_with) == (7, ("c",))


def test_a_fused_node_shares_nothing_with_its_own_members():
    assert price(joined(graph("ab"), fusion("ab", *"ab"), run("ab", 7)), "ab").shared_with == ()


def test_a_node_split_from_another_does_not_take_its_time():
    assert price(joined(graph("a", cast="a"), run("a", 7)), "cast") is None


@pytest.mark.parametrize("with_tasks", [True, False])
def test_halves_and_clearing_add_time_and_no_runs(with_tasks):
    tasks = [task("a", op_type="MemSet"), task("a"), task("a__VECTORCORE__")] * with_tasks
    runs = [run("a", 1, op_type="MemSet"), run("a", 10), run("a__VECTORCORE__", 100)] * 3
    assert joined(graph("a"), *tasks, *runs).measured() == {"a": Measured(3, 333)}


def test_a_node_that_is_itself_a_clearing_task():
    assert joined(graph("a"), *[run("a", 1, op_type="MemSet")] * 3).measured() == {"a": Measured(3, 3)}


def test_a_task_that_spans_its_contexts_is_not_counted_again():
    parts = [run("a", 10, task_id=4, context_id=context, time_ns=101 + 10 * context) for context in (0, 1)]
    assert joined(graph("a"), *parts, run("a", 25, task_id=4, time_ns=100)).measured() == {"a": Measured(1, 20)}


def test_ranks_and_devices_are_not_more_runs():
    places = [{"capture_id": "x"}, {"capture_id": "y"}, {"capture_id": "y", "device_id": 1}, {"node": "other"}]
    runs = [run(name, 10 * number, **place) for number, place in enumerate(places, 1) for name in "abc" * 2]
    join = joined(graph(*"abc"), *runs, run("a", 9999, capture_id="another graph"))
    assert (join.match.devices, join.measured()["a"]) == (4, Measured(2, 50))


def test_a_rank_without_device_logs_does_not_thin_the_mean():
    assert joined(graph("a"), run("a", 10), task("a", capture_id="x")).measured() == {"a": Measured(1, 10)}


def test_without_device_times_a_static_task_runs_with_its_own_model():
    executions = [event("task", kind="host", thread_id=1, task_type="MODEL_EXECUTE", model_id=m) for m in (1, 1, 1, 2)]
    loaded = [task("a", dynamic=False, model_id=1), task("b", dynamic=False, model_id=2)]
    join = joined(graph(*"abc"), *loaded, *executions, task("c", 5), task("c", 5), task("c", 6))
    assert join.measured() == {"a": Measured(3, None), "b": Measured(1, None), "c": Measured(2, None)}
    assert join.is_inferred


def test_execute_graph_kernels_join_by_their_compute_op_and_only_launches_have_device_time():
    root, main = Graph("root"), Graph("main")
    for part in ("Init", "Main", "DeInit"):
        root.add(Node(part, part)).add_subgraph(main if part == "Main" else Graph(part))
    for name in ("Tiling_net/add_1_7", "LaunchKernelWithFlag_net/add_1_8", "AtomicLaunchKernelWithFlag_net/add_1_9"):
        main.add(Node(name, name.partition("_")[0]))
    main.add(Node("FreeMemory_10", "FreeMemory"))
    join = joined(root, run("net/add_1", 5), run("net/add_1", 6))
    assert list(join.measured().values()) == [Measured(2, None), Measured(2, 11), Measured(2, 0)]
    assert price(join, "Tiling_net/add_1_7").saved_ns is None
    assert price(join, *(node.name for node in main.nodes)).saved_ns == 11


def test_ranking():
    findings = [
        Finding("heavy", "", "", ("a",), launches=1, bytes=9, saves="all"),
        Finding("slow", "", "", ("b",), launches=1, bytes=1, saves="all"),
        Finding("many", "", "", ("c",), launches=2, saves="all"),
    ]

    def order(join):
        return [each.finding.rule for each in ranked(findings, join)]

    assert order(None) == ["many", "heavy", "slow"]
    assert order(joined(graph(*"abc"), run("a", 2), run("b", 3), run("c", 1))) == ["slow", "heavy", "many"]
    assert order(joined(graph(*"abc"), *map(task, "aaabc"))) == ["heavy", "many", "slow"]


def test_memory_does_not_grow_with_events():
    profile = Profile()
    tracemalloc.start()
    try:
        for number in range(5000):
            profile.add(task("a", task_id=number, model_id=1, request_id=number))
            profile.add(run("a", 1, task_id=number, context_id=0))
        assert tracemalloc.get_traced_memory()[0] < 50_000
    finally:
        tracemalloc.stop()


def reference_times(case):
    """By msprof's reading of the capture."""
    with gzip.open(CORPUS / case / "expected.jsonl.gz") as file:
        rows = list(map(json.loads, file))

    def place(row):
        return row["device_id"], row["stream_id"], row["task_id"], row.get("context_id")

    names = {place(row): row["compute"]["op_name"] for row in rows if row.get("compute")}
    times = Counter()
    for row in rows:
        if row["type"] == "run" and place(row) in names:
            times[names[place(row)]] += row["duration_ns"]
    return times


@needs_shared
@pytest.mark.parametrize(("case", "prefix"), [("made-static-graph", "m1/"), ("made-dynamic-graph", "net/")])
def test_reference_graphs_ran_three_times(case, prefix, tmp_path):
    times = {name: ns for name, ns in reference_times(case).items() if name.startswith(prefix)}
    (tmp_path / "dump.txt").write_bytes(dump_text(graph(*times)))
    root = read_dump(tmp_path / "dump.txt").root
    measured = Join(root, read_profile(CORPUS / case)[0]).measured()
    assert len(times) > 20
    assert measured == {name: Measured(3, ns) for name, ns in times.items()}
    shutil.copytree(CORPUS / case, tmp_path / "host-only", ignore=shutil.ignore_patterns("device_*"))
    assert Join(root, read_profile(tmp_path / "host-only")[0]).measured() == dict.fromkeys(times, Measured(3, None))


@needs_shared
def test_members_and_contexts_in_the_reference_static_graph():
    times = reference_times("made-static-graph")
    parts = ("m1/layer7/Mul:0/part0", "m1/layer7/Mul:0/part1")
    join = Join(graph(*parts, "sliced_conv"), read_profile(CORPUS / "made-static-graph")[0])
    assert (price(join, *parts).saved_ns, len(price(join, *parts).shared_with)) == (times["m1/layer7/Mul:0"], 6)
    # Both models have one, of three contexts.
    assert join.measured()["sliced_conv"] == Measured(6, times["sliced_conv"])


@needs_shared
def test_a_replay_says_each_event_once_so_a_capture_needs_no_settling():
    result = cannstream(
        "replay", *(CORPUS / case for case in CASES), "--types", "task,run,fusion_op", "--sink", "/dev/null"
    )
    assert result.returncode == 0
    assert " run" in result.stderr
    assert "revision" not in result.stderr
