"""The files of deploy/. tests/e2e/test_page.py checks their metric names against a real server."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from manifests import EVERYTHING, chart

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
HPA_TOLERANCE = 1.1


@pytest.fixture
def promtool():
    if not shutil.which("promtool"):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("promtool is not on PATH; Debian's prometheus package has it")

    def run(*arguments):
        result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


def test_alerts_fire_when_they_should(promtool):
    promtool("check", "config", DEPLOY / "prometheus.yml")
    promtool("test", "rules", DEPLOY / "alerts_test.yml")


def test_every_alert_has_cases_that_fire_and_do_not_and_is_documented():
    groups = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]
    alerts = [rule["alert"] for group in groups for rule in group["rules"]]
    tests = yaml.safe_load((DEPLOY / "alerts_test.yml").read_text())["tests"]
    cases = {(c["alertname"], bool(c["exp_alerts"])) for t in tests for c in t["alert_rule_test"]}
    assert cases == {(alert, fires) for alert in alerts for fires in (True, False)}
    manual = (DEPLOY.parent / "docs/operating.md").read_text()
    assert [alert for alert in alerts if f"`{alert}`" not in manual] == []


@pytest.mark.parametrize(
    ("name", "selector"),
    [
        ("grafana.json", '{model_name=~"$model",instance=~"$instance"'),
        ("grafana-gate.json", '{instance=~"$instance"'),
        ("grafana-store.json", '{instance=~"$instance"'),
    ],
)
def test_a_dashboards_queries_are_valid_and_follow_its_variables(
    promtool, tmp_path, name, selector
):
    dashboard = json.loads((DEPLOY / name).read_text())
    variables = {variable["name"]: variable for variable in dashboard["templating"]["list"]}
    assert variables["datasource"]["type"] == "datasource"
    rules = []
    for panel in dashboard["panels"]:
        assert panel["datasource"]["uid"] == "${datasource}"
        for target in panel["targets"]:
            query = target["expr"].replace("$__rate_interval", "1m")
            assert query.count("{") == query.count(selector)
            rules.append({"record": f"query_{len(rules)}", "expr": query})
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


@pytest.fixture(scope="module")
def objects():
    return chart(**EVERYTHING)


@pytest.fixture(scope="module")
def triggers(objects):
    return {t["name"]: t["metadata"] for t in objects["ScaledObject", "kvkeep"]["spec"]["triggers"]}


def test_the_autoscaler_acts_before_the_watermark_and_before_90_percent(objects, triggers):
    [container] = objects["StatefulSet", "kvkeep"]["spec"]["template"]["spec"]["containers"]
    flags = dict(word.split("=") for word in container["args"] if word.startswith("--"))
    acts_at = float(triggers["kv-memory"]["threshold"]) * HPA_TOLERANCE
    assert acts_at < float(flags["--admission-watermark"]) < 0.9


def test_the_autoscalers_queries_add_up_pods_and_leave_out_the_background_queue(
    promtool, tmp_path, triggers
):
    def pod(name, namespace="llm"):
        return f'job="kvkeep",namespace="{namespace}",pod="{name}"'

    series = {
        f"vllm:kv_cache_usage_perc{{{pod('kvkeep-0')}}}": 0.75,
        f"vllm:kv_cache_usage_perc{{{pod('kvkeep-1')}}}": 0.5,
        f"vllm:kv_cache_usage_perc{{{pod('kvkeep-large-0')}}}": 1,
        f"vllm:kv_cache_usage_perc{{{pod('kvkeep-0', 'other')}}}": 1,
        f'kvkeep_requests_waiting{{{pod("kvkeep-0")},class="interactive"}}': 1,
        f'kvkeep_requests_waiting{{{pod("kvkeep-1")},class="interactive"}}': 2,
        f'kvkeep_requests_waiting{{{pod("kvkeep-1")},class="background"}}': 500,
    }
    case = {
        "interval": "10s",
        "input_series": [{"series": name, "values": f"{v}x12"} for name, v in series.items()],
        "promql_expr_test": [
            {"expr": triggers[name]["query"], "eval_time": "2m", "exp_samples": [{"value": value}]}
            for name, value in {"kv-memory": 1.25, "waiting": 3}.items()
        ],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [case]}))
    promtool("test", "rules", tmp_path / "test.yml")


@pytest.mark.parametrize("name", ["kvkeep.service", "kvkeep-store.service"])
def test_systemd_finds_nothing_wrong_with_a_unit(name, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not on PATH")
    # It wants the program to exist.
    text = (DEPLOY / name).read_text().replace("/opt/kvkeep/bin/kvkeep", shutil.which("true"))
    (tmp_path / name).write_text(text)
    command = ["systemd-analyze", "verify", tmp_path / name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert name not in result.stderr  # An unknown setting is only a warning.
