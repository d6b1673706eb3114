"""Each limit's effect on a capture that passes it, and that docs/limits.md gives the values in force."""

import importlib
import os
import re
from collections import Counter
from pathlib import Path

import pytest

import cannstream
from cannstream.associate import acl_graphs, batches, collectives, details, tasks, window
from cannstream.capture import dictionaries, follow
from cannstream.capture.discovery import MAX_DEPTH, Finder
from cannstream.capture.info import MAX_CONTROL_BYTES, CaptureError
from cannstream.demo import records as r
from cannstream.demo.writer import CaptureWriter
from cannstream.engine import capture_reader as capture_reader
from support import floods
from support.engine import Live, finish, replayed
from support.floods import T


@pytest.fixture
def flooded(tmp_path):
    def replay(build, size):
        with CaptureWriter(tmp_path / "PROF") as capture:
            build(capture, size)
        return replayed(capture.path, types=frozenset({"task", "hccl_op", "capture"}))

    return replay


def limits_met(collected):
    met = {loss["id"].split("-lost-limit-")[1] for loss in collected.losses() if loss["reason"] == "limit"}
    assert collected.counters.losses["limit"] == len(met)
    return met


def test_a_context_range_of_four_billion(flooded):
    collected = flooded(floods.contexts, 1)
    assert [task["context_id"] for task in collected.settled("task", kind="hccl")] == [*range(details.MAX_CONTEXTS)]
    assert limits_met(collected) == {"contexts"}


def test_many_large_ranges_at_one_stamp_are_not_spelled_out(flooded, monkeypatch):
    def build(capture, threads):
        for thread in range(threads):
            capture.add(
                r.span(r.LAUNCH, T + 1, T + 9, "hcom", thread=thread),
                r.span(r.MASTER, T + 2, T + 8, "hcom", thread=thread),
                r.task_track(T + 5, r.TaskType.FFTS_PLUS, thread, thread=thread),
                r.context_id_info(T + 6, "hcom", [thread, thread + 899], level=r.ApiLevel.HCCL, thread=thread),
            )

    spelled = []
    monkeypatch.setattr(tasks, "MAX_TASKS", 2000)
    range_contexts = details.range_contexts
    monkeypatch.setattr(details, "range_contexts", lambda *given: spelled.append(1) or range_contexts(*given))
    collected = flooded(build, 50)
    assert Counter(Counter(task["task_id"] for task in collected.settled("task")).values()) == {901: 2, 1: 48}
    assert (limits_met(collected), len(spelled)) == ({"tasks"}, 2)


@pytest.mark.parametrize("ending", [b"", b"\n8:Mul\n"])
def test_an_endless_dictionary_line(flooded, ending):
    def build(capture, size):
        (capture.path / floods.NAMES).write_bytes(b"6:Add\n7:" + b"x" * size + ending)
        capture.add(*(r.task_track(T + name, r.TaskType.KERNEL_AIVEC, 0, kernel=name) for name in (6, 7, 8)))

    collected = flooded(build, 20 << 20)
    assert [task["kernel_name"] for task in collected.settled("task")] == ["Add", "7", "Mul" if ending else "8"]
    assert limits_met(collected) == {"line"}


def test_a_million_nested_spans(flooded):
    collected = flooded(floods.nested, 1_000_000)
    assert len(collected.settled("task", kind="compute")) == 100
    assert "nesting" in limits_met(collected)


def test_edges_that_never_close(tmp_path):
    with CaptureWriter(tmp_path / "PROF") as capture:
        floods.open_edges(capture, 50_000)
    with Live(capture.path) as live:
        live.end()
    assert len(live.engine.files.prefix().cursors["aging.api_event.data"].open_edges) == follow.MAX_OPEN_EDGES
    assert (len(live.settled("task")), limits_met(live)) == (1, {"open-spans"})


@pytest.mark.parametrize(("limit", "value"), [("MAX_NAMES", 500), ("MAX_TEXT_BYTES", 2000), ("MAX_FILE_BYTES", 4000)])
def test_names_past_a_limit_are_given_as_ids(flooded, monkeypatch, limit, value):
    monkeypatch.setattr(dictionaries, limit, value)
    collected = flooded(floods.names, 1000)
    names = [task["kernel_name"] for task in collected.settled("task")]
    assert (len(names), names[0], names[-1]) == (1000, "op1", "1000")
    assert limits_met(collected) == {"dictionary-size" if limit == "MAX_FILE_BYTES" else "names"}


def test_distinct_operators_are_worked_out_a_part_at_a_time(tmp_path):
    with CaptureWriter(tmp_path / "PROF") as capture:
        floods.names(capture, 20_000)
    with Live(capture.path) as live:
        live.step(T + 1)
        finish(live.engine.advance(live.engine.files.newest_stamp))
        assert 8000 < live.observed["task"] <= 16384
        live.end()
    assert [task["kernel_name"] for task in live.settled("task")] == [f"op{n + 1}" for n in range(20_000)]
    assert not live.losses()


@pytest.mark.parametrize("build", [floods.threads, floods.streams, floods.shuffled, floods.graph_streams])
def test_threads_streams_and_disorder_have_no_limit(flooded, build):
    collected = flooded(build, 10_000)
    assert [task["api"]["name"] for task in collected.settled("task")] == ["Add"] * 10_000
    assert not collected.losses()


def test_all_records_at_one_stamp(flooded):
    collected = flooded(floods.one_stamp, 500_000)
    assert len(collected.settled("task")) == window.MAX_AT_ONE_STAMP
    assert "instant" in limits_met(collected)


def test_an_endless_tensor_list(flooded):
    collected = flooded(floods.tensors, 5000)
    assert len(collected.settled("task")[0]["compute"]["inputs"]) == 5 * details.MAX_TENSOR_RECORDS
    assert limits_met(collected) == {"tensors"}


def test_too_many_groups(flooded):
    collected = flooded(floods.groups, collectives.MAX_GROUPS + 10)
    assert [event["seq"] for event in collected.settled("hccl_op")] == [0] * (collectives.MAX_GROUPS + 10)
    assert limits_met(collected) == {"groups"}


def test_too_many_flips(flooded, monkeypatch):
    monkeypatch.setattr(capture_reader, "MAX_FLIPS", 1000)
    collected = flooded(floods.flips, 1500)
    assert ([task["batch_id"] for task in collected.settled("task")], limits_met(collected)) == ([1000], {"flips"})


def test_too_many_races(flooded, monkeypatch):
    decided, deciding = [], batches.Batches.deciding
    monkeypatch.setattr(batches, "MAX_RACES", 10)
    monkeypatch.setattr(batches.Batches, "deciding", lambda *given: decided.append(given[2]) or deciding(*given))
    assert [task["batch_id"] for task in flooded(floods.racing_flips, 100).settled("task")] == [100]
    assert sorted(decided) == list(range(90, 100))


def test_too_many_graph_records(flooded, monkeypatch):
    monkeypatch.setattr(acl_graphs, "MAX_ENTRIES", 100)
    collected = flooded(floods.graph_kernels, 200)
    assert collected.settled("task")[0]["compute"]["op_name"] == "Add"
    assert limits_met(collected) == {"graph-records"}


def test_a_sparse_slice_of_a_terabyte(flooded, monkeypatch):
    monkeypatch.setattr(follow, "MAX_SLICE_BYTES", 8 << 20)
    collected = flooded(floods.sparse, 1 << 40)
    assert len(collected.settled("task")) == 1
    assert limits_met(collected) == {"aging.compact.task_track.slice_0"}
    assert collected.counters.lost_bytes["damaged"] == (8 << 20) - 64


def test_a_huge_control_file(tmp_path):
    capture = CaptureWriter(tmp_path / "PROF")
    os.truncate(capture.path / "host/info.json", 1000 * MAX_CONTROL_BYTES)
    with pytest.raises(CaptureError, match="at most 1 MiB"):
        replayed(capture.path)


def test_folders_nested_too_deep(tmp_path):
    CaptureWriter(tmp_path.joinpath(*"d" * (MAX_DEPTH + 1)))
    finder = Finder(tmp_path)
    finish(finder.search())
    assert (finder.captures, list(finder.problems.values())) == ({}, [f"it is more than {MAX_DEPTH} folders deep"])


def test_the_manual_gives_every_limit_as_it_is():
    units = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "years": 365 * 86400 * 10**9}
    manual = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    rows = re.findall(r"\| ([\d,]+) ?(\w*) <!-- (\S+)\.(\w+) -->", manual)
    assert len(rows) == manual.count("\n| ") - 1
    for number, unit, module, name in rows:
        value = getattr(importlib.import_module(f"cannstream.{module}"), name)
        assert int(number.replace(",", "")) * units[unit] == value, name
    in_code = {
        (f"{package}.{path.stem}", name)
        for package in ("capture", "associate")
        for path in (Path(cannstream.__file__).parent / package).glob("*.py")
        for name in re.findall(r"^(MAX_\w+) =", path.read_text(), re.MULTILINE)
    }
    assert in_code <= {(module, name) for _, _, module, name in rows}
