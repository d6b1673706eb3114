"""The graph benchmark still runs, on dumps that are what it says they are. No figure is judged here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import graph_shapes, graphs
from cannstream.graphs.advisor import advise
from cannstream.graphs.reading import read_dump
from support.dumps import write_dump


def test_it_reports_both_tables():
    options = ["--megabytes", "0.1", "--nodes", "100", "--runs", "1", "--only", "payloads", "execute_launches"]
    command = [sys.executable, Path(__file__).with_name("graphs.py"), *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"^\| (\w+).* \d+ MB \| \S+ \|$", result.stdout, re.MULTILINE)
    assert rows == ["Text"] * 3 + ["JSON"] * 3 + ["execute_launches"]


@pytest.mark.parametrize("shape", graphs.SHAPES)
def test_each_shape_has_its_size_and_gives_the_analyses_work(tmp_path, shape):
    dump = read_dump(write_dump(tmp_path, graph_shapes.SHAPES[shape](330)))
    assert 330 <= len(list(dump.root.all_nodes())) + 9 <= 350
    assert any(priced.finding.nodes for priced in advise(dump).findings)


@pytest.mark.parametrize("is_json", [False, True])
def test_weights_fill_the_file_and_differ(tmp_path, is_json):
    graph_shapes.write_payloads(path := tmp_path / "dump", 1_000_000, 3, is_json=is_json)
    assert path.stat().st_size == pytest.approx(1_000_000, rel=0.02)
    assert len({node.attrs["value"] for node in read_dump(path).root.nodes if node.type == "Const"}) == 3
