import gzip
import socket
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from cannstream.metrics.health import Health
from cannstream.metrics.progress import Counters, HealthState
from cannstream.metrics.registry import Metrics
from cannstream.metrics.server import MAX_CONNECTIONS, serve
from cannstream.sinks.base import SinkStats
from cannstream.time_source import SYSTEM_TIME
from support.scrapes import value


def serving(host="127.0.0.1", port=0, health_state=None, sink=None):
    sink = sink or SinkStats()
    metrics = Metrics(Counters(), sink, {})
    metrics.health = Health(health_state or HealthState(), sink)
    return serve(host, port, metrics.registry, metrics.health)


def get(port, path, headers=None, host="127.0.0.1"):
    with closing(HTTPConnection(host, port, timeout=5)) as connection:
        connection.request("GET", path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture
def daemon():
    health_state, sink = HealthState(), SinkStats()
    with serving(health_state=health_state, sink=sink) as port:
        yield SimpleNamespace(port=port, health_state=health_state, sink=sink)


def test_a_starting_daemon_is_alive_but_not_ready(daemon):
    assert get(daemon.port, "/healthz") == (200, b"ok\n")
    assert get(daemon.port, "/readyz") == (503, b"starting\n")
    assert value(get(daemon.port, "/metrics")[1], "ready") == 0
    daemon.health_state.problems.clear()
    assert get(daemon.port, "/readyz?verbose") == (200, b"ok\n")
    assert value(get(daemon.port, "/metrics")[1], "ready") == 1


def test_readiness_gives_each_reason_on_a_line_of_plain_text(daemon):
    daemon.health_state.problems = {"watch": "/prof/\x1b[2J\n\udcff算 is gone"}
    daemon.sink.problem = "no broker answers"
    assert get(daemon.port, "/readyz") == (503, "/prof/\\x1b[2J\\n\\udcff算 is gone\nno broker answers\n".encode())
    assert get(daemon.port, "/healthz")[0] == 200


@pytest.mark.parametrize(("age", "status"), [(50, 200), (61, 503)])
def test_a_daemon_that_stops_turning_fails_both_checks(daemon, age, status):
    daemon.health_state.problems.clear()
    daemon.health_state.last_turn = time.monotonic() - age
    assert [get(daemon.port, path)[0] for path in ("/healthz", "/readyz")] == [status, status]
    assert value(get(daemon.port, "/metrics")[1], "last_turn_age_seconds") >= age


def test_a_daemon_that_never_turns_is_not_alive_for_ever(daemon, monkeypatch):
    monkeypatch.setattr(SYSTEM_TIME, "monotonic", lambda: time.monotonic() + 61)
    status, body = get(daemon.port, "/healthz")
    assert (status, body[:8]) == (503, b"stalled:")


def test_scrapes_can_be_compressed_and_in_openmetrics(daemon):
    headers = {"Accept-Encoding": "gzip", "Accept": "application/openmetrics-text;version=1.0.0"}
    scrape = gzip.decompress(get(daemon.port, "/metrics", headers)[1])
    assert b"\ncannstream_sink_up 1.0\n" in scrape
    assert scrape.endswith(b"# EOF\n")


def test_other_paths_are_not_found(daemon):
    assert get(daemon.port, "/health")[0] == 404


def test_slow_clients_hold_up_neither_a_probe_nor_the_stop(capfd):
    with ExitStack() as stack:
        with serving() as port:
            slow = []
            for _ in range(MAX_CONNECTIONS + 5):
                slow.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=5)))
            slow[-1].sendall(b"GET /met")
            assert get(port, "/healthz")[0] == 200
            assert slow[0].recv(1) == b""
        slow[-1].setblocking(False)
        with pytest.raises(BlockingIOError):
            slow[-1].recv(1)
    assert capfd.readouterr().err == ""


def test_a_port_in_use_is_an_error_and_is_free_again_after_the_stop():
    with serving() as port:
        get(port, "/healthz")
        with pytest.raises(OSError, match="in use"), serving(port=port):
            pass
    with serving(port=port) as again:
        assert get(again, "/healthz")[0] == 200


def test_a_malformed_host_is_an_error():
    with pytest.raises(OSError, match="not a host name"), serving("a..b"):
        pass


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with serving("::1") as port:
        assert get(port, "/healthz", host="::1")[0] == 200
