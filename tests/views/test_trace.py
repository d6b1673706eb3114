import io
import json
import random

import pytest
from click.testing import CliRunner

from cannstream.cli import commands
from cannstream.cli.trace import duration_ns, timestamp_ns
from cannstream.errors import CommandError
from cannstream.views import selection
from cannstream.views.perfetto import MOST_LANES, Slice, TraceWriter
from support.command import cannstream
from support.shared import CORPUS, needs_shared
from support.traces import read_trace

# Odd, so that a double cannot hold it.
T = 1_790_000_000_000_000_001


def event(kind, name, at, /, **fields):
    common = {"v": 1, "type": kind, "id": f"c-{name}", "rev": 1, "node": "n", "capture": "PROF", "time_ns": T + at}
    return common | fields


def api(name, begin, end, level="acl", **fields):
    return event("api", name, begin, end_ns=T + end, thread_id=7, level=level, **fields) | {"name": name}


def task(name, begin, end):
    span = {"level": "node", "name": "Add", "begin_ns": T + begin, "end_ns": T + end}
    return event("task", name, begin + 1, kind="compute", thread_id=7, api=span)


def run(name, at, of):
    return event("run", name, at, duration_ns=3, device_id=0, stream_id=2, task_id=1, task=f"c-{of}", op_name=name)


@pytest.fixture
def drawn(tmp_path, in_process):
    def draw(events, *flags):
        (tmp_path / "in").write_text("".join(json.dumps(each) + "\n" for each in events))
        arguments = [str(tmp_path / "in"), "-o", str(tmp_path / "out"), *flags]
        result = CliRunner().invoke(commands, ["trace", *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return read_trace((tmp_path / "out").read_bytes())

    return draw


def test_spans_nest_by_level_and_keep_nanoseconds(drawn):
    levels = ["acl", "model", "node", "hccl"]
    slices = drawn([*(api(level, 0, 9, level) for level in reversed(levels)), task("t", 0, 9)])
    assert [(each.name, each.begin, each.end) for each in slices] == [(level, T, T + 9) for level in levels]
    assert [each.parent for each in slices] == [None, *slices[:-1]]


def test_a_launch_points_to_each_of_its_runs(drawn):
    runs = [run("r1", 20, "a"), run("r2", 30, "a"), run("r3", 40, "b"), run("early", 2, "a"), run("alone", 50, "x")]
    slices = drawn([*runs, task("a", 5, 9), task("b", 5, 9)])
    mark, launch = [each for each in slices if each.track == "thread 7"]
    assert (mark.name, mark.begin, mark.end, mark.args, launch.launch) == (
        "Add",
        T + 1,
        None,
        {"launch_ns": T + 5},
        mark,
    )
    on_device = {each.name: each.launch for each in slices if each.track == "device 0 stream 2"}
    assert on_device == {"r1": launch, "r2": launch, "r3": launch, "early": mark, "alone": None}


@pytest.mark.parametrize("seed", range(6))
def test_only_winners_count_in_any_order(drawn, seed):
    events = [
        *(api("kept", 0, 1), api("renewed", 2, 3), api("renewed", 4, 5, rev=2)),
        *(api("moved", 6, 7), api("moved", 900, 901, rev=2)),
        *(api("gone", -500, 9), event("api", "gone", -500, rev=2, retracted=True)),
    ] * 2
    random.Random(seed).shuffle(events)
    slices = drawn(events, "--length", "100ns", *["--start-at", str(T)] * (seed % 2))
    assert [(each.name, each.begin - T) for each in slices] == [("kept", 0), ("renewed", 4)]


@pytest.mark.parametrize("start", [("--start", "1us"), ("--start-at", str(T + 1000))])
def test_a_window_takes_what_overlaps_it(drawn, start):
    finding = {"rule": "hang", "summary": "s", "state": "open"}
    slices = drawn(
        [
            event("capture", "c", -(10**9), state="began", capture_id="c", rank=3),
            *(api("before", 0, 999), api("into", 990, 1010), api("out", 1990, 2100), api("after", 2000, 2001)),
            event("finding", "open", 5, **finding),
            event("finding", "over", 5, **finding | {"state": "cleared", "end_ns": T + 9}),
            event("step", "s", 1500, source="marks", index=4, duration_ns=70),
        ],
        *start,
        *("--length", "0.000001"),
    )
    assert [(each.name, each.begin - T, each.end and each.end - T) for each in slices] == [
        ("into", 990, 1010),
        ("hang", 1000, None),
        ("step 4", 1500, 1570),
        ("out", 1990, 2100),
    ]
    assert slices[1].args["time_ns"] == T + 5
    assert {each.process for each in slices} == {"rank 3 n PROF"}


def test_an_impossible_time_costs_only_its_event(drawn):
    assert [each.name for each in drawn([api("a", -2 * T, 0), api("b", 0, 2**63), api("c", 0, 1)])] == ["c"]


def test_an_open_finding_does_not_hide_that_the_window_is_past_the_end(drawn):
    events = [api("a", 0, 9), event("finding", "open", 5, rule="hang", summary="s", state="open"), api("b", 90, 99)]
    with pytest.raises(CommandError, match="no event is in the window; the source covers"):
        drawn(events, "--start", "1")
    assert [each.name for each in drawn(events, "--start", "50ns", "--length", "10ns")] == ["hang"]


def test_an_empty_or_overfull_window_writes_nothing(drawn, monkeypatch, tmp_path):
    monkeypatch.setattr(selection, "MOST_EVENTS", 2)
    events = [api(str(at), at, at) for at in range(3)]
    with pytest.raises(CommandError, match=r"has 3 events.*--length"):
        drawn(events)
    with pytest.raises(CommandError, match="no event is in the window"):
        drawn(events, "--start", "1")
    assert not (tmp_path / "out").exists()
    assert len(drawn(events, "--length", "2ns")) == 2


def written(times):
    file = io.BytesIO()
    writer = TraceWriter(file)
    writer.track(writer.process("p"), "t", [Slice(*pair, str(at), "c", bytearray()) for at, pair in enumerate(times)])
    return sorted(read_trace(file.getvalue()), key=lambda each: int(each.name))


@pytest.mark.parametrize("seed", range(20))
def test_slices_keep_their_times_however_they_cross(seed):
    chance = random.Random(seed)
    begins = [T + chance.randrange(60) for _ in range(60)]
    times = [(begin, chance.choice([None, begin, begin + chance.randrange(30)])) for begin in begins]
    assert [(each.begin, each.end) for each in written(times)] == times


def test_past_the_last_lane_a_slice_is_a_mark_that_gives_its_end():
    *whole, mark = written([(at, at + 1000) for at in range(MOST_LANES + 1)])
    assert all(each.end for each in whole)
    assert (mark.end, mark.args) == (None, {"end_ns": MOST_LANES + 1000})


def test_times_as_people_type_them():
    assert [duration_ns(text) for text in ("1.000000001", " 200 MS", ".5m")] == [10**9 + 1, 2 * 10**8, 30 * 10**9]
    assert timestamp_ns("2026-09-21 22:13:20.000000001+08:00") == timestamp_ns(f" {T} ") == T
    for parse, text in [(duration_ns, "-1"), (timestamp_ns, "1790000000"), (timestamp_ns, "2026-09-21T14:13:20")]:
        with pytest.raises(ValueError, match=text):
            parse(text)


def test_the_source_is_never_overwritten(tmp_path):
    (tmp_path / "in").write_text("kept")
    assert cannstream("trace", tmp_path / "in", "-o", tmp_path / "in").returncode == 2
    assert (tmp_path / "in").read_text() == "kept"


@needs_shared
def test_a_folder_and_its_events_give_one_trace(tmp_path):
    folder = CORPUS / "real-910b-torch-matmul"
    lines = cannstream("replay", folder, "--types", ",".join(selection.DRAWN_TYPES)).stdout
    assert cannstream("trace", folder, "-o", tmp_path / "a").returncode == 0
    assert cannstream("trace", "-", "-o", tmp_path / "b", input=lines).returncode == 0
    data = (tmp_path / "a").read_bytes()
    assert data == (tmp_path / "b").read_bytes()
    runs = [each for each in map(json.loads, lines.splitlines()) if each["type"] == "run"]
    slices = [each for each in read_trace(data) if each.category == "run"]
    assert sorted((each.begin, each.end - each.begin) for each in slices) == sorted(
        (each["time_ns"], each["duration_ns"]) for each in runs
    )
    assert any(each.launch and each.launch.category == "node" for each in slices)


@needs_shared
def test_a_topic_gives_the_trace_of_its_captures(kafka, tmp_path):
    folder, url = CORPUS / "made-hccl-plain", kafka.url(kafka.create_topic())
    assert cannstream("replay", folder, "--types", ",".join(selection.DRAWN_TYPES), "--sink", url).returncode == 0
    assert cannstream("trace", url, "-o", tmp_path / "a").returncode == 0
    assert cannstream("trace", folder, "-o", tmp_path / "b").returncode == 0
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
