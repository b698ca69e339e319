"""The files in deploy/ and the metrics, checked by the programs that read them."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from laggard.api.fleet import fleet
from laggard.api.synth import Recording, synth
from laggard.report.exports.fleet_metrics import fleet_metrics
from support.cli import laggard
from support.fleets import DAY
from support.programs import check

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = DEPLOY / "prometheus" / "alerts.yml"


def samples_of(text):
    return dict(line.split() for line in text.splitlines() if not line.startswith("#"))


def test_promtool_accepts_the_metrics_and_no_name_becomes_a_label(site, tmp_path):
    site.run(['x"y\\', "b"], slow={1: 0.3}, job='we"ird')
    assert site.cli("fleet", "--metrics", tmp_path / "a.prom").status == 0
    text = (tmp_path / "a.prom").read_text()
    check("promtool", "check", "metrics", input=text)
    assert samples_of(text)['laggard_nodes{state="replace_now"}'] == "1"
    site.run("efgh", slow={1: 0.1}, part="dataload")
    assert samples_of(fleet_metrics(fleet(lake=site.lake), 0)).keys() == samples_of(text).keys()


def test_the_rules_fire_on_real_metrics_and_only_when_they_should(site, tmp_path):
    check("promtool", "check", "rules", "--lint-fatal", RULES)
    empty = fleet_metrics(fleet(lake=site.lake), 0)
    site.run(ago=10 * DAY)
    site.run()
    well = fleet_metrics(fleet(lake=site.lake), 3 * 3600)
    site.run("abcdefgh", slow={0: 0.9, 2: 0.1})
    site.damage(site.run())
    unwell = fleet_metrics(fleet(lake=site.lake), 3 * 3600)
    alerts = {rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
    silence = {"LaggardNoJobs", "LaggardReportStale"}
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": series, "values": f"{float(value):f}x240"}
                for series, value in samples_of(text).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "4h",
                    "exp_samples": [{"labels": f'{{alertname="{a}"}}', "value": 1} for a in firing],
                }
            ],
        }
        for text, firing in ((well, ()), (unwell, alerts - silence), (empty, silence))
    ]
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    check("promtool", "test", "rules", tmp_path / "test.yml")


def test_the_shipped_tests_of_the_rules_pass_and_prometheus_takes_the_configuration():
    check("promtool", "test", "rules", RULES.with_name("alerts_test.yml"))
    check("promtool", "check", "config", RULES.with_name("prometheus.yml"))


def test_systemd_accepts_the_units():
    units = sorted((DEPLOY / "systemd").iterdir())
    assert "laggard" not in check("systemd-analyze", "verify", *units)


def scheduled_commands():
    service = (DEPLOY / "systemd" / "laggard-fleet.service").read_text().replace("\\\n", "")
    yield shlex.split(re.search(r"^ExecStart=\S+ laggard (.*)", service, re.M)[1])
    yield shlex.split((DEPLOY / "slurm" / "scrontab").read_text().splitlines()[-1])[6:]
    cron_job = yaml.safe_load((DEPLOY / "kubernetes" / "cronjob.yaml").read_text())
    yield cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]["command"][
        1:
    ]


@pytest.mark.parametrize("command", [*scheduled_commands()], ids=["systemd", "slurm", "kubernetes"])
def test_each_scheduled_command_runs(site, tmp_path, command):
    site.run()
    run = site.cli(*(re.sub(r"(^|=)/", rf"\1{tmp_path}/", word) for word in command))
    assert run.status == 0, run.stderr
    assert len([*tmp_path.rglob("fleet.html"), *tmp_path.rglob("laggard.prom")]) == 2


def test_the_scheduled_ingests_make_a_job_of_each_folder(tmp_path):
    service = (DEPLOY / "systemd" / "laggard-fleet.service").read_text()
    scrontab = (DEPLOY / "slurm" / "scrontab").read_text()
    for name in "ab":
        synth(tmp_path / "shared" / "steps" / name, steps=12, recording=Recording(kind="csv"))
    for text in (service, scrontab):
        command = re.search(r"laggard (ingest .*)", text)[1].replace(" /", f" {tmp_path}/")
        jobs = laggard(*command.split(), "--format", "json").json()
        assert [(job["job"], job["steps"]) for job in jobs] == [("a", 12), ("b", 12)]
