"""A server beside real gloo jobs that `laggard run` records."""

import pytest

pytest.importorskip("torch")

from benchmarks.unchanged_jobs import jobs
from benchmarks.unchanged_jobs.jobs import Job
from laggard.recorder import Recorder
from support.served import server, until
from support.unchanged_jobs import launched


def test_an_alert_has_the_job_profiled_and_leads_to_the_operator(tmp_path, slack):
    (root := tmp_path / "jobs").mkdir()
    (tmp_path / "watched").mkdir()
    (root / "watched").symlink_to(tmp_path / "watched")
    plan = {"watched": Job("ddp", "slow", steps=2000, layer_s=0.003, factor=5)}
    with server(root, capture=True, webhook=slack.url, interval_s=1) as client:
        with launched(plan, tmp_path):
            cause = until(lambda: [text for text in slack.texts if "report: " in text])[0]
            assert "profiling a few steps" in slack.texts[0]
            jobs.stop("watched", tmp_path)
        assert "rank 1, in unchanged::attend" in cause
        page = cause.partition("report: ")[2].split()[0].removeprefix(client.url)
        assert page == "/jobs/watched/ranks/1"
        assert "unchanged::attend" in client.get(f"{page}?part=operators").text
        client.wait_for("watched", culprit_ranks=[1])


def test_a_job_waits_for_its_first_step_and_its_failure_reaches_the_page(root, slack):
    with server(root, webhook=slack.url) as client:
        with pytest.raises(ValueError), Recorder(root / "run", rank=0, flush_s=0.02) as recorder:
            client.wait_for("run")
            until(lambda: "laggard_server_ingest_lag_seconds 0.0\n" in client.get("/metrics").text)
            client.wait_for("run", state="waiting", error=None)
            for step in range(5):
                recorder.step(step)
            client.wait_for("run", state="running")
            raise ValueError("the loss is <nan>")
        client.wait_for("run", state="failed")
        until(lambda: 'id="failure"' in client.get("/jobs/run").text)
        assert "the loss is &lt;nan&gt;" in client.get("/jobs/run").text
        assert until(lambda: slack.texts)[0].startswith("run has failed")
