"""The Compose file, as Compose itself reads it. No container is started."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pytest

from support.command import environment, metrics_url, started, wait_for
from support.monitoring import DASHBOARDS, RULES, needs_prometheus, promtool

FILE = Path(__file__).resolve().parents[2] / "deploy" / "compose" / "compose.yaml"


@pytest.fixture(scope="module")
def services():
    if not (shutil.which("docker-compose") or shutil.which("docker")):
        pytest.skip("neither docker-compose nor docker is on PATH")
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    command = [*compose, "-f", FILE, "config", "--format", "json"]
    result = subprocess.run(command, env=environment(FAULT=""), capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def mounts(service):
    return {each["target"]: Path(each["source"]) for each in service.get("volumes", [])}


def test_ports_are_on_loopback_and_paths_exist(services):
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    assert [path for service in services.values() for path in mounts(service).values() if not path.exists()] == []
    assert Path(services["demo"]["build"]["context"], services["demo"]["build"]["dockerfile"]).is_file()


@needs_prometheus
def test_prometheus_has_the_rules_and_scrapes_the_demo(services, tmp_path):
    for target, source in mounts(services["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(target).relative_to("/etc/prometheus"))
    promtool("check", "config", tmp_path / "prometheus.yml")
    assert (tmp_path / "rules.yaml").read_text() == RULES.read_text()
    [port] = re.findall(r'"demo:(\d+)"', (tmp_path / "prometheus.yml").read_text())
    assert f"--listen=0.0.0.0:{port}" in services["demo"]["command"]


def test_grafana_is_pointed_at_the_dashboards(services):
    mounted = mounts(services["grafana"])
    [folder] = re.findall(r"path: (\S+)", mounted["/etc/grafana/provisioning/dashboards/cannstream.yaml"].read_text())
    assert {path.name for path in mounted[folder].glob("*.json")} == DASHBOARDS.keys()
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert home in [f"{folder}/{name}" for name in DASHBOARDS]


def test_the_demos_command_feeds_kafka_and_serves_metrics(services, kafka):
    [inside] = re.findall(r"INSIDE://([^,]+)", services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"])
    line = " ".join(services["demo"]["command"])
    assert f"--sink=kafka://{inside}/cannstream" in line
    # As in the Compose file, the broker makes the topic on demand.
    line = line.replace(f"{inside}/cannstream", f"{kafka.server}/compose").replace("0.0.0.0:9478", "127.0.0.1:0")
    with started(*line.split()) as demo:
        url = metrics_url(demo)
        wait_for(lambda: re.search(rb"^cannstream_sink_events_total\S* [1-9]", urlopen(url).read(), re.MULTILINE))
        demo.terminate()
        assert demo.wait(60) == 0
    assert b'"node":"demo"' in kafka.lines("compose")
