import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from laggard.api.watch import watch
from laggard.lake import Lake
from laggard.operations.watch import webhook
from support.cli import laggard
from support.live_job import LiveJob
from support.webhooks import SECRET, webhook_server

EXAMPLE = Path(__file__).parents[2] / "data/gloo-slow-rank"


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("LAGGARD_WEBHOOK", raising=False)
    monkeypatch.setattr(webhook, "_RETRY_DELAYS_S", (0, 0))


@pytest.fixture
def job(tmp_path):
    job = LiveJob(tmp_path / "run")
    job.now = time.time()
    return job


@pytest.fixture
def slack():
    with webhook_server() as server:
        yield server


def once(job, *options):
    return laggard("watch", job.folder, "--once", *options)


def test_runs_from_cron_alert_once_and_keep_failing(job):
    assert once(job.run(50), "--fail-on", "trouble").status == 0
    first = once(job.run(50, slow=[5]), "--fail-on", "trouble")
    assert "run is straggling: rank 5 late by" in first.stdout
    second = once(job.run(50, slow=[5]), "--fail-on", "trouble")
    assert (first.status, second.status, second.stdout) == (3, 3, "")
    (alert,) = once(job.run(50), "--format", "json").json()
    assert (alert["state"], alert["previous"], alert["source"]) == (
        "healthy",
        "straggling",
        "steps",
    )


def test_the_webhook_is_retried_and_gets_escaped_text(job, slack):
    slack.statuses = [429, 0]
    once(job.run(50, slow=[5]), "--webhook", slack.url, "--job", "<!channel>")
    (text,) = slack.texts
    assert text.startswith("&lt;!channel&gt; is straggling: rank 5")


def test_alerts_outlast_an_outage_in_order_and_the_url_is_never_kept(job, slack, tmp_path):
    slack.statuses = [503] * 3
    first = once(job.run(50, slow=[5]), "--webhook", slack.url)
    assert "status 503" in first.stderr
    kept = b"".join(path.read_bytes() for path in (tmp_path / "state/laggard").iterdir())
    assert b"straggling" in kept
    assert SECRET not in first.stdout + first.stderr + kept.decode("latin-1")
    for _ in range(2):
        once(job.run(50), "--webhook", slack.url)
    assert [text.split(":")[0] for text in slack.texts] == ["run is straggling", "run is healthy"]


def test_a_refused_alert_is_not_sent_for_ever(job, slack):
    slack.statuses = [404]
    assert "status 404" in once(job.run(50, slow=[5]), "--webhook", slack.url).stderr
    once(job, "--webhook", slack.url)
    assert slack.texts == []


@pytest.mark.parametrize("url", [f"hooks/{SECRET}", f"file:///{SECRET}", f"http://[{SECRET}"])
def test_a_bad_url_is_refused_without_being_shown(job, url):
    run = once(job, "--webhook", url)
    assert run.status == 2
    assert SECRET not in run.stderr


def test_state_files_are_guarded(job, tmp_path):
    state = tmp_path / "precious"
    state.write_text("my thesis")
    assert (once(job, "--state", state).status, state.read_text()) == (1, "my thesis")
    state.write_bytes(b"laggard watch state\n\xc1")
    assert "starting afresh" in once(job, "--state", state).stderr
    running = watch(job.folder)
    next(running)
    assert "another watcher" in once(job).stderr
    running.close()
    assert laggard("watch", tmp_path / "absent", "--once").status == 1


def test_new_traces_are_diagnosed_once_all_have_arrived(job):
    def arrive(*ranks):
        for rank in ranks:
            path = shutil.copy(EXAMPLE / f"rank-{rank}.json.gz", job.folder)
            os.utime(path, (time.time() - 5,) * 2)
        return next(polls).alerts

    polls = watch(job.folder, interval_s=0.01)
    assert arrive(0, 1, 3) == []
    (alert,) = arrive(2)
    assert (alert.source, alert.state, alert.ranks) == ("traces", "straggling", [2])
    assert alert.hosts == ["node-2"]
    assert arrive() == []
    polls.close()
    assert Lake().job_ids() == [job.folder.name]
    assert f"laggard diagnose {job.folder.name}" in alert.text


def test_a_running_watcher_prints_at_once_and_stops_on_an_interrupt(job):
    command = [sys.executable, "-m", "laggard", "watch", job.run(50).folder, "--interval", "50ms"]
    with subprocess.Popen(
        [*command, "--format", "jsonl"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert b"no change: healthy" in process.stderr.readline()
            job.run(50, slow=[5])
            assert json.loads(process.stdout.readline())["ranks"] == [5]
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
