"""A quick, seeded share of the soak. It forks, so it needs a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def soak(*arguments, sabotage=""):
    code = f"{sabotage}\nimport sys, benchmarks.soak\nsys.exit(benchmarks.soak.main())"
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    "share",
    [
        "ingest compact diagnose expire fleet --moments=1 --crowds=0",
        "append --moments=2 --crowds=1 --seed=1",
        "recordings live format-1 repair serve --moments=1 --fault=kill --crowds=0",
    ],
)
def test_nothing_is_lost_to_a_kill_ctrl_c_a_full_disk_or_eight_writers(share):
    run = soak(*share.split())
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_soak_notices_a_lake_that_does_not_recover():
    sabotage = "from laggard.lake import commit\ncommit.recover = lambda store, scope: None"
    run = soak("compact", "--moments=5", "--fault=kill", "--crowds=0", sabotage=sabotage)
    assert run.returncode == 1
    assert "stock readers would see other files" in run.stderr


def test_the_soak_notices_a_failure_that_is_reported_as_success():
    sabotage = (
        "from laggard import cli\nmain = cli.main\ncli.main = lambda words: main(words) and 0"
    )
    run = soak("compact", "--moments=2", "--fault=full-disk", "--crowds=0", sabotage=sabotage)
    assert "it reported success and did not do the work" in run.stderr


def test_the_soak_notices_a_lost_alert():
    sabotage = "import laggard.operations.watch.webhook as w\nw.Webhook.post = lambda *_: True"
    run = soak("serve", "--moments=1", sabotage=sabotage)
    assert "the alert about job a was lost" in run.stderr
