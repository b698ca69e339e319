"""A server keeps up with a root whose folders come, grow and go wrong."""

import os
import shutil
import signal
import time

from laggard.api.synth import Recording, synth
from laggard.errors import InputError
from laggard.lake import Lake
from laggard.server import follower, job_ingest
from support.cli import laggard
from support.live_job import HEADER
from support.served import running_job, server, server_process, until

TABLE = Recording(kind="csv")
ROWS = "SELECT count(*), count(DISTINCT (rank, step)) FROM (FROM steps UNION ALL FROM redone_steps)"


def test_each_job_gets_its_own_verdict_and_alerts_that_link_to_its_page(root, slack):
    sound = running_job(root / "sound").run(60)
    with server(root, webhook=slack.url) as client:
        client.wait_for("sound", state="running", verdict="healthy", steps=60)
        sick = running_job(root / "sick one", seed=1).run(60)
        client.wait_for("sick one", verdict="healthy", steps=60)
        sick.run(40, slow=[5], factor=1.4)
        sound.run(40)
        client.wait_for("sick one", verdict="straggling", steps=100, culprit_ranks=[5])
        assert until(lambda: client.jobs()["sick one"]["alert"])["ranks"] == [5]
        client.wait_for("sound", verdict="healthy", steps=100, alert=None)
        [text] = until(lambda: slack.texts)
        assert text.startswith("sick one is straggling: rank 5")
        page = client.get(text.split()[-1].removeprefix(client.url))
        assert "Rank 5 on node-1" in page.text
        until(lambda: Lake().job("sick one").sql(ROWS).row(0) == (800, 800))
        told = laggard("diagnose", "sick one", "--format", "json").json()
        until(lambda: client.get("/api/jobs/sick%20one").json(), lambda served: served == told)
        sick.run(60)
        client.wait_for("sick one", alert=None)
        assert "is healthy" in until(lambda: slack.texts[1:])[0]
        assert client.get("/healthz").status == 200
    verdicts = {job["job"]: job["verdict"] for job in laggard("jobs", "--format", "json").json()}
    assert verdicts["sound"] == "healthy"


def test_a_job_that_slows_down_does_not_queue_behind_the_healthy_ones(root, monkeypatch):
    jobs = {name: running_job(root / name, seed=seed).run(60) for seed, name in enumerate("abc")}
    with server(root) as client:
        for name in jobs:
            client.wait_for(name, verdict="healthy", steps=60)
    update_next = follower.Follower._update_next

    def with_a_busy_routine_thread(self, *, urgent):
        return update_next(self, urgent=True) if urgent else 0.1

    monkeypatch.setattr(follower.Follower, "_update_next", with_a_busy_routine_thread)
    with server(root) as client:
        jobs["a"].run(5)
        jobs["b"].run(5)
        # Too few steps for an alert.
        jobs["c"].run(5, slow=[5], factor=1.6)
        client.wait_for("c", steps=65, alert=None)
        assert [client.jobs()[name]["steps"] for name in "ab"] == [60, 60]


def test_bad_files_are_that_jobs_error_until_they_are_mended(root):
    running_job(root / "good").run(30)
    for name in ("bad", "empty", ".hidden"):
        (root / name).mkdir()
    (root / "bad" / "steps.csv").write_text("rank,step_time\n0,1\n")
    with server(root, lake=root / "lake") as client:
        assert "needs a step column" in client.wait_for("bad", state="error")["error"]
        client.wait_for("good", verdict="healthy")
        assert {job: row["state"] for job, row in client.jobs().items()} == {
            "bad": "error",
            "empty": "waiting",
            "good": "running",
        }
        assert "needs a step column" in client.get("/jobs/bad").text
        statuses = [client.get(f"/api/jobs/{job}").status for job in ("bad", "empty", "none")]
        assert (statuses, client.get("/healthz").status) == ([422, 503, 404], 200)
        (root / "bad" / "steps.csv").unlink()
        running_job(root / "bad").run(30)
        client.wait_for("bad", state="running", verdict="healthy", error=None)


def test_a_job_that_is_being_launched_waits_and_is_an_error_only_if_no_step_comes(
    root, monkeypatch
):
    files = {
        "logs/slurm-7.out": "loading the data set\n",
        "logs/config.yaml": "rate: 0.1\n",
        "header/rank-0.csv": HEADER,
        "bad/slurm-8.out": "loading the data set\n",
        "bad/steps.csv": HEADER + "no,row\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    with server(root) as client:
        client.wait_for("bad", state="error")
        until(lambda: "laggard_server_ingest_lag_seconds 0.0\n" in client.get("/metrics").text)
        states = {job: row["state"] for job, row in client.jobs().items()}
        assert states == {"bad": "error", "logs": "waiting", "header": "waiting"}
        running_job(root / "header").run(30)
        client.wait_for("header", state="running", verdict="healthy", error=None)
        monkeypatch.setattr(job_ingest, "_LAUNCH_S", 0.0)
        assert "no known format" in client.wait_for("logs", state="error")["error"]


def test_a_file_that_is_made_readable_is_tried_again(root, monkeypatch):
    running_job(root / "run").run(30)
    (locked := root / "run" / "rank-0.csv").chmod(0o600)
    ingest = job_ingest.ingest

    def as_another_user(folder, **options):
        """Permissions do not bind the root user, whom tests may run as."""
        if not locked.stat().st_mode & 0o004:
            raise InputError(locked, "Permission denied")
        return ingest(folder, **options)

    monkeypatch.setattr(job_ingest, "ingest", as_another_user)
    with server(root) as client:
        client.wait_for("run", state="error")
        locked.chmod(0o644)
        client.wait_for("run", verdict="healthy", error=None)


def test_an_alert_names_the_host_that_the_hosts_file_names_by_then(root, slack):
    job = running_job(root / "run").run(50)
    (hosts := root / "run" / "hosts.csv").write_text("rank,host\n5,replaced\n")
    with server(root, webhook=slack.url) as client:
        client.wait_for("run", state="running", verdict="healthy")
        (root / "run" / ".new").write_text("rank,host\n5,spare\n")
        (root / "run" / ".new").replace(hosts)
        job.run(40, slow=[5], factor=1.4)
        assert "(host spare)" in until(lambda: slack.texts)[0]


def test_new_traces_join_their_job_and_raise_its_alert(root, slack, tmp_path):
    synth(tmp_path / "traces", ranks=4, steps=8, faults=["slow_worker:ranks=2"])
    with server(root, webhook=slack.url) as client:
        (tmp_path / "traces").rename(root / "profiled")
        client.wait_for("profiled", verdict="straggling", culprit_ranks=[2])
        [text] = until(lambda: slack.texts)
        assert "rank 2" in text and text.endswith("/jobs/profiled")
    assert Lake().job_ids() == ["profiled"]


def test_old_folders_are_ingested_without_alerts_and_silence_is_no_certain_hang(root, slack):
    running_job(root / "last year").run(60, slow=[1], factor=1.5)
    for path in (root / "last year").iterdir():
        os.utime(path, (1.7e9, 1.7e9))
    running_job(root / "today").run(30)
    with server(root, webhook=slack.url, hang_after_s=0.5) as client:
        client.wait_for("last year", state="finished", verdict="straggling", alert=None)
        client.wait_for("today", state="stopped", verdict="healthy")
        [text] = until(lambda: slack.texts)
        assert text.startswith("today is hung")


def test_it_sees_what_other_commands_do_to_the_lake(root, tmp_path):
    synth(
        tmp_path / "elsewhere", steps=40, ranks=16, faults=["slow_worker:ranks=9"], recording=TABLE
    )
    with server(root) as client:
        assert laggard("ingest", tmp_path / "elsewhere").status == 0
        client.wait_for("elsewhere", state="stored", verdict="straggling")
        assert laggard("nodes", "quarantine", "gpu-0000").status == 0
        until(lambda: "quarantined" in client.get("/hosts/gpu-0000").text)
        manifest = tmp_path / "default-lake" / "_manifests" / "job=elsewhere.json"
        whole = manifest.read_bytes()
        manifest.write_text("{")
        assert "damaged" in client.wait_for("elsewhere", state="error")["error"]
        manifest.write_bytes(whole)
        client.wait_for("elsewhere", state="stored", verdict="straggling")
        assert laggard("lake", "remove", "elsewhere").status == 0
        until(client.jobs, lambda jobs: not jobs)


def test_health_fails_while_the_lake_or_the_root_is_gone(root, tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "_BEHIND_S", 0.0)
    (tmp_path / "lake").mkdir()
    (tmp_path / "lake" / "_locks").write_text("in the way")
    with server(root, lake=tmp_path / "lake") as client:
        running_job(root / "run").run(60, slow=[3], factor=1.5)
        assert until(lambda: client.wait_for("run", state="error")["alert"])["ranks"] == [3]
        assert until(lambda: client.get("/healthz"), lambda a: "behind" in a.text).status == 503
        assert "This may be out of date. Ingest is" in client.get("/").text
        shutil.rmtree(root)
        until(lambda: "No such file" in client.get("/healthz").text)


def test_killed_at_any_moment_it_counts_no_row_twice_and_loses_no_alert(root, slack, tmp_path):
    jobs = [running_job(root / name, seed=seed).run(50) for seed, name in enumerate("ab")]
    arguments = (root, "--webhook", slack.url, "--interval=100ms", "--hang-after=1h")
    slack.statuses += [503] * 10**4
    for pause_s in (0.1, 0.3):
        with server_process(tmp_path / "log", *arguments) as (process, client):
            client.wait_for("a", steps=jobs[0].step)
            for job in jobs:
                job.run(20, slow=[2], factor=1.4)
            time.sleep(pause_s)
            process.send_signal(signal.SIGKILL)
    slack.statuses.clear()
    with server_process(tmp_path / "log", *arguments) as (process, client):
        for name in "ab":
            client.wait_for(name, verdict="straggling", steps=90)
        until(lambda: {text.split(":")[0] for text in slack.texts}, lambda said: len(said) == 2)
        second = laggard("serve", root, "--port=0")
        assert (second.status, "another watcher" in second.stderr) == (1, True)
        process.terminate()
        assert process.wait(60) == 0
    # The alert that was being posted at a kill may come twice.
    assert {text[:23] for text in slack.texts} == {f"{n} is straggling: rank 2" for n in "ab"}
    assert len(slack.texts) <= 3
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert [Lake().job(name).sql(ROWS).row(0) for name in "ab"] == [(720, 720)] * 2
    assert laggard("lake", "verify").status == 0
