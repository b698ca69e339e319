"""/metrics, as a real Prometheus reads it."""

import json
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from support.programs import check, running_prometheus
from support.served import running_job, server, until

RULES = Path(__file__).parents[2] / "deploy" / "prometheus" / "alerts.yml"
ODD_NAME = 'we"ird\\ {job}'


def test_prometheus_scrapes_each_job_and_host_and_its_rules_fire(root, tmp_path, monkeypatch):
    monkeypatch.setenv("LAGGARD_TOKEN", "secret")
    running_job(root / ODD_NAME).run(100, slow=[5], factor=1.6)
    running_job(root / "narrow", ranks=2).run(50)
    running_job(root / "wide", ranks=128, noise=0.005).run(50)
    with server(root) as client:
        client.token = "secret"
        lost = client.wait_for(ODD_NAME, verdict="straggling")["lost_fraction"]
        for job in ("narrow", "wide"):
            client.wait_for(job, verdict="healthy")
        scrape = {
            "job_name": "laggard",
            "static_configs": [{"targets": [f"127.0.0.1:{client.port}"]}],
            "authorization": {"credentials": "secret"},
        }
        timing = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": timing, "scrape_configs": [scrape], "rule_files": [str(RULES)]}
        (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
        with running_prometheus(tmp_path) as url:

            def query(expression):
                address = f"{url}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
                with urllib.request.urlopen(address) as answer:
                    found = json.load(answer)["data"]["result"]
                return [(series["metric"], float(series["value"][1])) for series in found]

            [(labels, value)] = until(lambda: query("laggard_job_lost_ratio > 0"))
            assert (labels["training_job"], labels["job"]) == (ODD_NAME, "laggard")
            assert value == pytest.approx(lost)
            [(alert, _)] = until(lambda: query('ALERTS{alertname="LaggardJobSlow"}'))
            assert client.get(alert["page"].removeprefix(client.url)).status == 200
            [(host, _)] = until(lambda: query("laggard_host_state"))
            assert host["host"] == "node-1"
            counts = query('count by (training_job) ({training_job=~"narrow|wide"})')
            assert len(counts) == 2 and counts[0][1] == counts[1][1]
            assert query('{rank!=""}') == []
        check("promtool", "check", "metrics", input=client.get("/metrics").text)
