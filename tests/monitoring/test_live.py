"""A real Prometheus scrapes the demo, and is asked all that the dashboards and the rules would ask."""

import re
import time
from urllib.parse import urlsplit
from urllib.request import urlopen

from support.command import metrics_url, started
from support.monitoring import (
    DASHBOARDS,
    RULES,
    interpolate,
    needs_prometheus,
    prometheus,
    promtool,
    queries,
    regex_format,
)

# Breaks a query that puts it in as it is.
AWKWARD_NODE = 'node "7" (a\\b|c).*}'
INTERVALS = {"__rate_interval": "1m", "__range": "1h", "window": "5m"}


def empty_panels(server, dashboard, *, pick_all):
    variables = dict(INTERVALS)
    for choice in dashboard["templating"]["list"]:
        if choice["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", choice["query"]).groups()
            values = server.get(f"label/{label}/values", **{"match[]": interpolate(series, variables)})
            if not values:
                return [choice["name"]]
            variables[choice["name"]] = choice["allValue"] if pick_all else regex_format(values)
    return [title for title, query in queries(dashboard) if not server.query(interpolate(query, variables))]


def all_that_is_empty(server):
    # Every metric that a rule reads or records, since a misspelt one would silently never alert.
    names = set(re.findall(r"[\w:]*cannstream_[\w:]+", RULES.read_text()))
    empty = [name for name in (*names, 'ALERTS{alertname="CannstreamStraggler"}') if not server.query(name)]
    return empty or [
        panel
        for dashboard in DASHBOARDS.values()
        for pick_all in (True, False)
        for panel in empty_panels(server, dashboard, pick_all=pick_all)
    ]


@needs_prometheus
def test_every_query_has_data_and_the_alert_names_the_rank(tmp_path):
    # One host that starves its device gives a finding on the node and one across ranks.
    with started("demo", "--seconds", 0, "--ranks", 3, "--fault", "idle:1", env={"TMPDIR": str(tmp_path)}) as demo:
        url = metrics_url(demo)
        with prometheus(tmp_path, urlsplit(url).netloc, {"instance": AWKWARD_NODE}) as server:
            deadline = time.monotonic() + 60
            while empty := all_that_is_empty(server):
                assert time.monotonic() < deadline, empty
                time.sleep(1)
            alerts = server.query('ALERTS{alertname=~"Cannstream(Hang|Mismatch|Straggler)"}')
            assert {(alert["alertname"], alert["rank"]) for alert in alerts} == {("CannstreamStraggler", "1")}
            assert {rule["health"] for group in server.get("rules")["groups"] for rule in group["rules"]} == {"ok"}
        promtool("check", "metrics", input=urlopen(url).read().decode())
