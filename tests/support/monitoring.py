"""A real Prometheus, and the dashboards' queries as Grafana would send them."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from support.command import wait_for

ROOT = Path(__file__).resolve().parents[2]
GRAFANA = ROOT / "deploy" / "grafana"
RULES = ROOT / "deploy" / "prometheus" / "rules.yaml"
DASHBOARDS = {path.name: json.loads(path.read_text()) for path in sorted(GRAFANA.glob("*.json"))}

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="prometheus and promtool are not on PATH (Debian's prometheus package has both)",
)


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def queries(dashboard):
    return [(panel["title"], target["expr"]) for panel in dashboard["panels"] for target in panel["targets"]]


def regex_format(values):
    """Grafana's `${name:regex}`."""
    escaped = [re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", value) for value in values]
    return escaped[0] if len(escaped) == 1 else f"({'|'.join(escaped)})"


def interpolate(query, variables):
    return re.sub(r"\$\{(\w+):regex\}|\$(\w+)", lambda found: variables[found[1] or found[2]], query)


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def ready(self):
        try:
            return urlopen(f"{self._url}/-/ready").status == 200
        except (URLError, ConnectionError):
            return False

    def get(self, path, **parameters):
        try:
            return json.load(urlopen(f"{self._url}/api/v1/{path}?{urlencode(parameters)}"))["data"]
        except HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def query(self, expression):
        """The labels of each series that has a number."""
        found = self.get("query", query=expression)["result"]
        return [series["metric"] for series in found if series["value"][1] not in ("NaN", "+Inf", "-Inf")]


@contextmanager
def prometheus(folder, target, labels):
    """A server with the project's rules that scrapes `target` alone, twice a second."""
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "cannstream", "static_configs": [{"targets": [target], "labels": labels}]}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]
    with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder) as process:
        try:
            server = Prometheus(port)
            wait_for(lambda: process.poll() is not None or server.ready())
            assert process.poll() is None, "Prometheus did not start"
            yield server
        finally:
            process.kill()
