"""`laggard ingest ROOT --each`."""

import json
import os

from laggard.api.synth import Recording, synth
from laggard.lake import Lake
from laggard.server import job_ingest
from support.cli import laggard
from support.served import running_job


def one_pass(root, *options):
    run = laggard("ingest", root, "--each", "--format", "json", *options)
    return run, {row["job"]: row for row in json.loads(run.stdout)}


def test_each_folder_is_a_job_and_a_bad_one_stops_no_other(root, monkeypatch):
    growing = running_job(root / "growing").run(40)
    nameless = Recording(kind="parquet", columns=("wait_time", "compute_time"))
    synth(root / "done", steps=40, faults=["slow_worker:ranks=3"], recording=nameless)
    (root / "done" / "hosts.csv").write_text("rank,host\n3,slow-one\n")
    for name, text in (
        ("bad", "no,table\n1,2\n"),
        ("readings", "time,host,power_w\n1700000000,a,1\n"),
    ):
        (root / name).mkdir()
        (root / name / "file.csv").write_text(text)
    run, jobs = one_pass(root)
    assert (run.status, "done.truth.json" in run.stderr) == (1, True)
    verdicts = {"bad": None, "done": "straggling", "growing": "healthy"}
    assert {job: row["verdict"] for job, row in jobs.items()} == verdicts
    assert "file.csv" in jobs["bad"]["error"]
    assert Lake().sql("FROM telemetry").height == 1
    assert Lake().sql("SELECT hosts FROM findings").rows() == [(["slow-one"],)]

    growing.run(10)
    assert laggard("ingest", growing.folder, "--job", "growing").status == 0
    listed = laggard("jobs", "--format", "json").json()
    assert [(job["job"], job["verdict"]) for job in listed] == [
        ("done", "straggling"),
        ("growing", None),
    ]
    read, ingest = [], job_ingest.ingest
    monkeypatch.setattr(
        job_ingest, "ingest", lambda p, **more: read.append(p.name) or ingest(p, **more)
    )
    _, jobs = one_pass(root)
    assert "done" not in read
    assert (jobs["done"]["verdict"], jobs["growing"]["steps"]) == ("straggling", 50)


def test_with_a_webhook_each_change_is_posted_once(root, slack):
    job = running_job(root / "run").run(50)
    # Passes may take minutes on a loaded machine, and the job must not look hung meanwhile.
    options = ("--webhook", slack.url, "--url", "https://laggard.example/", "--hang-after=1h")
    assert one_pass(root, *options)[0].status == 0
    job.run(40, slow=[6], factor=1.4)
    for _ in range(2):
        assert one_pass(root, *options)[1]["run"]["verdict"] == "straggling"
    [text] = slack.texts
    assert text.startswith("run is straggling: rank 6")
    assert text.endswith(" https://laggard.example/jobs/run")
    one_pass(root, *options, "--hang-after=1ms")
    assert [text.partition(":")[0] for text in slack.texts[1:]] == ["run is hung"]


def test_any_folder_name_gets_a_job_of_its_own(root):
    names = ["a b", "a-b", "tab\there", "é" * 100, os.fsdecode(b"\xff"), "NULL"]
    for name in names:
        running_job(root / name, ranks=2).run(3)
    run, jobs = one_pass(root)
    assert run.status == 0, run.stderr
    assert len(jobs) == len(names) and {"a b", "a-b", "NULL"} < set(jobs)


def test_a_root_that_is_ingested_as_one_job_is_pointed_to_each(root):
    for seed, name in enumerate("ab"):
        running_job(root / name, ranks=2, seed=seed).run(5)
    run = laggard("ingest", root)
    assert (run.status, "with --each" in run.stderr) == (1, True)


def test_what_cannot_be_meant_is_refused(root):
    assert laggard("ingest", root, root, "--each").status == 2
    assert "hosts.csv" in laggard("ingest", root, "--each", "--job", "x").stderr
    assert "no such folder" in laggard("ingest", root / "none", "--each").stderr
    assert laggard("serve").status == 2
