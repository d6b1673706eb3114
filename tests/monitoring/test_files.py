import re
import runpy
from pathlib import Path

import pytest

from support.monitoring import DASHBOARDS, GRAFANA, ROOT, RULES, needs_prometheus, promtool, queries

RULE_TESTS = Path(__file__).with_name("rules_test.yaml")


def test_the_dashboards_are_what_the_script_writes():
    written = runpy.run_path(str(GRAFANA / "generate.py"))["files"]()
    assert {path.name: path.read_text() for path in GRAFANA.glob("*.json")} == written, "run deploy/grafana/generate.py"


@pytest.mark.parametrize("name", DASHBOARDS)
def test_label_values_reach_queries_only_escaped_and_inside_raw_strings(name):
    choices = [each for each in DASHBOARDS[name]["templating"]["list"] if each["type"] == "query"]
    for query in [*(query for _, query in queries(DASHBOARDS[name])), *(each["query"] for each in choices)]:
        rest = re.sub(r"=~`\$\{\w+:regex\}`|\[\$(window|__rate_interval|__range)\]", "", query)
        assert "$" not in rest
    for each in choices:
        offered = [value for value in ('a"b\\.*', "a`b") if re.search(each["regex"].strip("/"), value)]
        assert offered == ['a"b\\.*']


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panels_do_not_overlap_and_use_the_chosen_data_source(name):
    cells = []
    for panel in DASHBOARDS[name]["panels"]:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        assert x + width <= 24
        cells += [(x + across, y + down) for across in range(width) for down in range(height)]
        assert {each["datasource"]["uid"] for each in (panel, *panel["targets"])} == {"${datasource}"}
    assert len(cells) == len(set(cells))


def test_each_alert_has_a_runbook_and_a_test():
    alerts = re.findall(r"- alert: (\w+)", RULES.read_text())
    assert re.findall(r"runbook: docs/monitoring.md#(\w+)", RULES.read_text()) == [name.lower() for name in alerts]
    assert re.findall(r"^### (\w+)$", (ROOT / "docs" / "monitoring.md").read_text(), re.MULTILINE) == alerts
    assert set(re.findall(r"alertname: (\w+)\n +exp_alerts", RULE_TESTS.read_text())) == set(alerts)


@needs_prometheus
@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "rules", "--lint-fatal", RULES),
        ("check", "config", RULES.with_name("prometheus.yaml")),
        ("test", "rules", RULE_TESTS),
    ],
    ids=lambda arguments: " ".join(arguments[:2]),
)
def test_promtool_passes(arguments):
    promtool(*arguments)
