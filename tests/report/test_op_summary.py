"""msprof's two operator tables."""

import csv
import json
import runpy

import pytest

from cannstream import KafkaOptions
from cannstream.demo.writer import CaptureWriter
from cannstream.report.op_summary.files import write_csv
from support.shared import CORPUS, KIT, SHARED, needs_shared
from support.single_events import Job, events_of, write_cases

ANSWERS = SHARED / "answers"


def written(source, folder):
    assert write_csv([str(source)], KafkaOptions(), folder) == []
    return {
        str(path.relative_to(folder)): list(csv.DictReader(path.open(newline="")))
        for path in sorted(folder.rglob("*.csv"))
    }


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


@needs_shared
@pytest.mark.parametrize("case", sorted(path.name for path in ANSWERS.glob("real-*")))
def test_real_captures_give_msprofs_tables_and_no_other(case, tmp_path):
    check = runpy.run_path(str(KIT / "check_csv.py"))["main"]
    ours = {name.partition("/")[2]: tmp_path / name for name in written(CORPUS / case, tmp_path)}
    theirs = {path.stem: path for path in (ANSWERS / case).glob("*.csv.gz")}
    assert ours.keys() == theirs.keys()
    assert [check(ours[name], theirs[name]) for name in theirs] == [0] * len(theirs)


def test_rows_are_described_kernels_and_executions_of_collectives_in_order_of_start(tmp_path):
    tables = written(write_cases(tmp_path / "PROF"), tmp_path / "out")
    rows = tables["PROF/op_summary.csv"]
    # The profiler's id for "tp" is 3476 << 32 | 15308, which ends in 204.
    assert columns(rows, "Op Name", "Task Type", "Model ID", "Task ID", "Task Duration(us)", "Task Wait Time(us)") == [
        ("add_1", "AI_VECTOR_CORE", "4294967295", "2", "10.000", "0.000"),
        ("mm_1", "AI_CORE", "4294967295", "1", "30.000", "90.000"),
        ("mm_2", "AI_CORE", "4294967295", "3", "60.000", "10.000"),
        ("hcom_allReduce__204_0_1", "COMMUNICATION", "4294967295", "N/A", "20.000", "0.000"),
        ("hcom_allReduce__204_1_1", "COMMUNICATION", "7", "N/A", "40.000", "90.000"),
        ("hcom_allReduce__204_1_2", "COMMUNICATION", "7", "N/A", "60.000", "60.000"),
    ]
    assert columns(rows[1:3], "Input Shapes", "Input Formats") == [('"8,16;16;"', "ND;ND;ND"), ("N/A", "N/A")]
    assert [list(row.values()) for row in tables["PROF/op_statistic.csv"]] == [
        ["0", "MatMul", "AI_CORE", "2", "90.000", "30.000", "45.000", "60.000", "90.000"],
        ["0", "Add", "AI_VECTOR_CORE", "1", "10.000", "10.000", "10.000", "10.000", "10.000"],
    ]


def test_level_0_has_no_types_and_leaves_no_statistics_of_an_earlier_export(tmp_path):
    written(write_cases(tmp_path / "1" / "PROF"), tmp_path / "out")
    tables = written(write_cases(tmp_path / "0" / "PROF", level=0), tmp_path / "out")
    assert list(tables) == ["PROF/op_summary.csv"]
    rows = columns(tables["PROF/op_summary.csv"], "Op Name", "OP Type", "Task Type")
    assert ("undescribed", "N/A", "N/A") in rows and ("mm_1", "N/A", "N/A") in rows


@needs_shared
@pytest.mark.parametrize("case", ["made-acl-graph", "made-train", "made-static-graph", "real-910b-torch-matmul"])
def test_events_give_the_same_files(case, tmp_path):
    from_folder = written(CORPUS / case, tmp_path / "a")
    assert from_folder and written(events_of(CORPUS / case, tmp_path / "events"), tmp_path / "b") == from_folder


@needs_shared
def test_a_lone_scalar_of_a_kernel_in_an_acl_graph_has_no_shape(tmp_path):
    _, rows = written(CORPUS / "made-acl-graph", tmp_path).values()
    assert (rows[7]["Output Shapes"], rows[7]["Output Formats"] == "N/A") == ("N/A", False)


def test_names_stay_text(tmp_path):
    names = ["=1+1", "+a", "-b", "@c", "\td", '=A1,"x"', "a=b"]
    with CaptureWriter(tmp_path / "PROF") as capture:
        job = Job(capture)
        for at, name in enumerate([*names, "return"]):
            job.kernel(name, name, (100 + 20 * at, 10 - at))
    events = events_of(tmp_path / "PROF", tmp_path / "events")
    events.write_text(events.read_text().replace('"return"', r'"\r=e"'))
    summary, statistic = reversed(written(events, tmp_path / "out").values())
    cells = ["'=1+1", "'+a", "'-b", "'@c", "'\td", '\'=A1,"x"', "a=b", "'\r=e"]
    assert columns(summary, "Op Name", "OP Type") == list(zip(cells, cells, strict=True))
    assert [row["OP Type"] for row in statistic] == cells


def test_capture_names_stay_inside_the_folder_and_apart(tmp_path):
    names = ["../up", str(tmp_path / "absolute"), "..", "", "a\0b", "é" * 300, "same", "same", "SAME", "same-2"]
    events = list(map(json.loads, events_of(write_cases(tmp_path / "in" / "PROF"), tmp_path / "in" / "1").open()))
    with open(tmp_path / "in" / "all", "w") as file:
        for number, name in enumerate(names):
            for event in events:
                ids = {key: f"{number}{event[key]}" for key in ("id", "task") if key in event}
                print(json.dumps(event | ids | {"capture": name}), file=file)
    tables = written(tmp_path / "in" / "all", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    assert len({name.casefold() for name in tables}) == 2 * len(names)
    assert {name.count("/") for name in tables} == {1}


def test_a_link_in_the_folder_is_not_followed(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out" / "PROF").symlink_to(tmp_path / "elsewhere")
    [problem] = write_csv([str(write_cases(tmp_path / "PROF"))], KafkaOptions(), tmp_path / "out")
    assert "is a link" in problem and not any((tmp_path / "elsewhere").iterdir())
