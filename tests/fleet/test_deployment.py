"""The files in deploy/ and the metrics, checked by the programs that read them."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from laggard.api.fleet import fleet
from laggard.report.exports.fleet_metrics import fleet_metrics
from support.fleets import DAY

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = DEPLOY / "prometheus" / "alerts.yml"


def check(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"needs {program} on the PATH")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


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
