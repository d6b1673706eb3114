import random
import re
import socket
import subprocess

import pytest
from rich.cells import cell_len

from cannstream.views.scrape import ScrapeError, ScrapeHistory, parse
from cannstream.views.top import frame
from support.command import cannstream, metrics_url, started, wait_for


def metrics(host, device, name="PROF_A", born=1):
    """A daemon's answer after so many units of host and of device work."""
    return f"""process_start_time_seconds {born}
cannstream_ready 1
cannstream_sink_up 0
cannstream_tasks_total{{capture="{name}",kind="compute"}} {host * 3000}
cannstream_tasks_total{{capture="{name}",kind="host"}} {host * 1000}
cannstream_lag_seconds{{capture="{name}"}} 0.25
cannstream_findings{{capture="{name}",rule="idle_device"}} 2
cannstream_step_seconds_count{{capture="{name}"}} {host * 4}
cannstream_step_seconds_sum{{capture="{name}"}} {host * 2}
cannstream_launches_total{{capture="{name}",op_type="Add"}} {host * 100}
cannstream_launch_seconds_total{{capture="{name}",op_type="Add"}} {host / 1000}
cannstream_collectives_total{{capture="{name}",op_type="allReduce",group="g"}} {host * 10}
cannstream_collective_bytes_total{{capture="{name}",op_type="allReduce",group="g"}} {host * 4e6}
cannstream_device_observed_seconds_total{{capture="{name}"}} {100 + device * 40}
cannstream_device_busy_seconds_total{{capture="{name}"}} {100 + device * 10}
cannstream_device_seconds_total{{capture="{name}",kind="compute",op_type="Add"}} {device}
cannstream_device_seconds_total{{capture="{name}",kind="compute",op_type="MatMul"}} {device * 9}
""".encode()


def shown(*answers, every=2, width=100, height=None):
    history = ScrapeHistory()
    readings = [history.add(at * every, parse(answer)) for at, answer in enumerate(answers)]
    return [line.plain for line in frame(readings[-1], "here:1", width, height)]


def words(lines):
    return [" ".join(line.split()) for line in lines]


def test_figures():
    lines = words(shown(metrics(5, 0), metrics(6, 1)))
    assert [line for line in lines[2:] if line] == [
        "SINK STALLED",
        *("CAPTURE TASKS/S LAG STEP BUSY FINDINGS", "PROF_A 2.0k 250.0 ms 500.0 ms 25% 2"),
        *("FINDING OPEN CAPTURES", "idle_device 2 1"),
        *("DEVICE TIME SHARE KIND", "MatMul 90% compute", "Add 10% compute"),
        *("LAUNCH TIME SHARE LAUNCHES/S MEAN", "Add 100% 50 10.0 us"),
        *("COLLECTIVE CALLS/S BYTES/S", "allReduce g 5 2.0M"),
    ]


def test_device_figures_hold_between_bursts_while_rates_fall():
    assert "PROF_A 0 250.0 ms 500.0 ms 25% 2" in words(shown(metrics(5, 0), *[metrics(6, 1)] * 20))


def test_no_rate_spans_a_restart():
    assert "PROF_A - 250.0 ms 500.0 ms 100% 2" in words(shown(metrics(5, 1), metrics(90, 0, born=2)))


def test_a_frame_fits_any_screen_and_names_stay_text():
    name = "算子" * 9 + "\x1b[2J[red]\\n\u202e"
    answers = metrics(1, 0, name), metrics(2, 1, name)
    assert any(r"算子\x1b[2J[red]\n\u202e" in line for line in shown(*answers, width=160))
    for width in range(1, 100):
        lines = shown(*answers, width=width, height=width // 2 + 1)
        assert len(lines) <= width // 2 + 1
        assert all(cell_len(line) <= width and line.isprintable() for line in lines)


def test_damaged_answers_are_shown_or_refused():
    chance, outcomes = random.Random(1), set()
    for _ in range(400):
        answer = bytearray(metrics(2, 1))
        answer[chance.randrange(len(answer))] = chance.choice(b'\0\xff\n{}",=# -e9')
        try:
            outcomes.add(bool(shown(metrics(1, 0), bytes(answer))))
        except ScrapeError:
            outcomes.add(False)
    assert outcomes == {True, False}
    with pytest.raises(ScrapeError, match="not those of a cannstream daemon"):
        parse(b"up 1\n")


def test_once_fails_with_no_daemon():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = cannstream("top", f"127.0.0.1:{deaf.getsockname()[1]}", "--once")
    assert (result.returncode, result.stdout) == (1, "")
    assert "no daemon at 127.0.0.1:" in result.stderr


def test_it_shows_a_daemon_and_outlives_it():
    with started("demo", "--ranks", "2", "--listen", "127.0.0.1:0") as demo:
        address = metrics_url(demo).split("/")[2]
        at_work = re.compile(r"^PROF_\w+ +[1-9]", re.MULTILINE)
        wait_for(lambda: at_work.search(cannstream("top", address, "--once", "--interval", "1").stdout))
        with started("top", address, "--interval", "0.2", stdout=subprocess.PIPE) as top:
            assert top.stdout.readline().startswith(f"ready at {address}")
            demo.terminate()
            assert any(line.startswith("no daemon at") for line in top.stdout)
            top.terminate()
            assert top.wait() == 0
        demo.wait()
