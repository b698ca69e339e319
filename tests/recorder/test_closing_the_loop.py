"""From a running gloo job to the operator or line at fault: captures, alerts and drills."""

import gzip
import json
import re
from pathlib import Path

import pytest

pytest.importorskip("torch")

import laggard
from benchmarks.unchanged_jobs import jobs
from benchmarks.unchanged_jobs.jobs import Job
from support import cli
from support.recordings import eventually, rows, status
from support.unchanged_jobs import PATIENCE_S, ended, launched

DRILL = {"LAGGARD_DRILL": "rank=2,delay=200ms,from=15,steps=15"}
PLAN = {
    "captured": Job("fsdp2", "debugs", steps=2000, layer_s=0.005, delay_s=0.3),
    "watched": Job("ddp", "slow", steps=2000, layer_s=0.003, factor=5),
    "drilled": Job("accumulation", steps=40, environment=DRILL),
    "evaluates": Job("ddp", "evaluates", rank=0, steps=21, layer_s=0.005, delay_s=0.4),
    "saves": Job("ddp", "saves", rank=0, steps=16, layer_s=0.005, delay_s=0.4),
}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """What `capture` and `watch --capture` gave while their jobs ran."""
    root = tmp_path_factory.mktemp("loop")
    seen = {"root": root}
    with launched(PLAN, root):
        eventually(lambda: len(rows(root / "captured")) > 8, PATIENCE_S)
        seen["capture"] = cli.laggard(
            "capture", root / "captured", "--steps", 5, "--format", "json"
        )
        jobs.stop("captured", root)
        eventually(lambda: len(rows(root / "watched")) > 55, PATIENCE_S)
        options = {"once": True, "capture": True, "lake": root / "lake"}
        [seen["poll"]] = laggard.watch(root / "watched", state=root / "one", **options)
        [seen["full"]] = laggard.watch(
            root / "watched", state=root / "two", capture_bytes=1000, **options
        )
        jobs.stop("watched", root)
        ended("saves", root)
    return seen


def test_all_ranks_profile_the_same_steps_under_the_job_s_own_numbers(live):
    capture = live["capture"].json()
    steps = list(range(capture["first_step"], capture["last_step"] + 1))
    assert (capture["ranks"], len(steps)) == ([0, 1, 2], 5)
    traces = sorted(Path(capture["folder"]).iterdir())
    assert len(traces) == 3
    for path in traces:
        marks = re.findall(rb'"ProfilerStep#([0-9]+)"', gzip.decompress(path.read_bytes()))
        assert sorted(map(int, marks)) == steps


def test_the_capture_joins_the_table_and_names_the_line(live):
    diagnosis = laggard.diagnose(live["root"] / "captured")
    finding = diagnosis.findings[0]
    assert (finding.ranks, finding.hosts) == ([1], ["node-1"])
    assert finding.first_step < live["capture"].json()["first_step"]
    assert finding.frames[0].function == "dump_activations"
    assert finding.frames[0].file.endswith("plain_loop.py")
    assert finding.action.startswith("Start with dump_activations")


def test_an_alert_is_followed_by_the_operator_its_cost_and_a_report(live):
    alert, cause = live["poll"].alerts[0], live["poll"].alerts[-1]
    assert (alert.state, alert.ranks, alert.source) == ("straggling", [1], "steps")
    assert (cause.state, cause.ranks, cause.source) == ("straggling", [1], "traces")
    assert re.search(r"in unchanged::attend.*costing [0-9]+%", cause.message)
    assert "<html" in Path(cause.message.partition("report: ")[2]).read_text()


def test_no_capture_is_taken_beyond_the_budget_for_disk(live):
    assert "not profiled, as captures may take only" in live["full"].alerts[0].message
    assert len(list((live["root"] / "watched" / "captures").iterdir())) == 1


def test_a_job_that_has_ended_cannot_be_captured(live, tmp_path):
    for folder in (live["root"] / "saves", live["root"] / "captured"):
        run = cli.laggard("capture", folder)
        assert (run.status, "the job has ended" in run.stderr) == (1, True)
    assert "no job records here" in cli.laggard("capture", tmp_path).stderr
    assert status(live["root"] / "saves")["state"] == "finished"


def test_a_drill_is_found_priced_and_not_held_against_its_host(live):
    outcome = ended("drilled", live["root"])
    planted = {int(row["step"]) for row in rows(outcome.folder, 2) if row["drill_time_us"]}
    assert planted == set(range(15, 30))
    finding = cli.laggard("diagnose", outcome.folder, "--format", "json").json()["findings"][0]
    assert (finding["ranks"], finding["drill"]) == ([2], True)
    assert finding["first_step"] == pytest.approx(15, abs=2)
    assert finding["last_step"] == pytest.approx(29, abs=2)
    assert finding["lost_fraction"] == pytest.approx(3.0 / sum(outcome.times[0]), rel=0.3)
    hosts = json.dumps(cli.laggard("nodes", "--format", "json").json())
    assert "slow_worker" not in hosts


def test_an_evaluation_on_one_rank_is_extra_work(live):
    found = rows(live["root"] / "evaluates")
    assert [int(row["step"]) for row in found if row["evaluation_time_us"]] == [4, 9, 14, 19]
    finding = laggard.diagnose(live["root"] / "evaluates").findings[0]
    assert (finding.cause, finding.ranks, finding.pattern) == ("extra_work", [0], "periodic")


def test_a_save_is_a_checkpoint(live):
    finding = laggard.diagnose(live["root"] / "saves").findings[0]
    assert (finding.cause, finding.ranks) == ("checkpoint", [])
