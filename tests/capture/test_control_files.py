import json

import pytest

from cannstream.capture.folder import Folder
from cannstream.capture.info import CaptureError, read_clock, read_info
from cannstream.demo.writer import CaptureWriter, Origin


@pytest.fixture
def host(tmp_path):
    return CaptureWriter(tmp_path / "PROF").path / "host"


def clock(host):
    with Folder.open(host) as folder:
        return read_clock(folder, read_info(folder))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n\n"])
def test_counter_stamps_keep_their_precision_hours_either_side_of_the_anchor(host, line_end):
    anchor = 2**60 + 1
    (host / "info.json").write_text(json.dumps({"CPU": [{"Frequency": "100.0"}]}))
    lines = ["[Host]", f"clock_monotonic_raw: {Origin().stamp}", f"cntvct: {anchor}", "cntvct_diff: 3", ""]
    (host / "host_start.log").write_bytes(line_end.join(lines).encode())
    for ticks in (-3_600_000_000_001, 0, 3_600_000_000_001):
        assert clock(host).at(anchor + ticks) == Origin().wall_us * 1000 + (ticks + 3) * 10


def test_without_start_info_the_end_marker_gives_the_time(tmp_path):
    with CaptureWriter(tmp_path / "PROF", start_info=False) as capture:
        pass
    estimated = clock(capture.path / "host")
    assert (estimated.estimated, estimated.at(Origin().stamp + 5)) == (True, Origin().wall_ns(Origin().stamp + 5))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("info.json", '{"CPU": [', "info.json is not a JSON object"),
        ("info.json", '{"CPU": []}', "no readable CPU Frequency"),
        ("info.json", '{"CPU": [{"Frequency": "nan"}]}', "Frequency of nan"),
        ("host_start.log", "clock_monotonic_raw: 1\ncntvct: 12", "no clock anchor"),
        ("host_start.log", None, "host_start.log is missing"),
    ],
)
def test_a_bad_control_file_is_named(host, name, content, cause):
    (host / name).unlink()
    if content:
        (host / name).write_text(content)
    with pytest.raises(CaptureError, match=cause):
        clock(host)
