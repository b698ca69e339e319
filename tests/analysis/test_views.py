"""Each analysis of a job with a table, a profile and a restart takes the part that can answer."""

import json

import polars as pl
import pytest

import laggard
from laggard.lake import Lake
from support.lockstep import noisy_work
from support.runs import Attempt


def slow_attempt():
    work = noisy_work(60, 4)
    work[:, 1] *= 1.5
    return Attempt(work, "abcd")


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """Rank 1 is slow on b and profiled in steps 20-27. From step 50 it runs well on e."""
    folder, first = tmp_path_factory.mktemp("views") / "run", slow_attempt()
    first.write_profile(folder / "profile", 20, 8, host="vm")
    first.write_table(folder / "1.csv")
    Attempt(noisy_work(60, 4, seed=1), "aecd", first_step=50, at_s=60).write_table(folder / "2.csv")
    return Lake(folder.with_name("lake")).job(
        laggard.ingest(folder, lake=folder.with_name("lake")).job
    )


@pytest.fixture(scope="module")
def without_waits(tmp_path_factory):
    folder, attempt = tmp_path_factory.mktemp("views") / "run", slow_attempt()
    attempt.write_profile(folder / "profile", 20, 8)
    attempt.table().drop("wait_time_ms").write_csv(folder / "steps.csv")
    return Lake(folder.with_name("lake")).job(
        laggard.ingest(folder, lake=folder.with_name("lake")).job
    )


@pytest.mark.parametrize(
    ("step", "host", "op"), [(5, "b", None), (22, "b", "all_reduce"), (55, "e", None)]
)
def test_a_step_is_told_from_its_attempt_and_its_profile(restarted, step, host, op):
    story = laggard.step(restarted, step)
    assert story.ranks.filter(rank=1)["host"].item() == host
    assert set(story.waits["op"]) == {op}


def test_a_host_is_repaired_in_the_attempt_that_it_ran(restarted):
    gains = [laggard.whatif(restarted, fixes=[f"host={host}"]).fixed_gain for host in "be"]
    assert gains == pytest.approx([laggard.diagnose(restarted).lost_fraction, 0], abs=0.02)


def test_advice_names_the_host_that_was_slow(restarted, without_waits):
    for job in (restarted, without_waits):
        assert "b (rank 1)" in laggard.advise(job).options[0].action


def test_idle_time_comes_from_the_profile_where_there_is_one(restarted):
    assert laggard.bubbles(restarted, by="step")["step"].to_list() == list(range(20, 28))
    assert laggard.bubbles(restarted, by="step", steps=(70, 71))["step"].to_list() == [70, 71]


def test_exports_and_the_page_open_on_a_profiled_step(restarted, tmp_path):
    events = json.loads(laggard.export_trace(restarted, tmp_path / "t.json").read_text())
    assert "backward_gemm" in {event["name"] for event in events["traceEvents"]}
    assert pl.DataFrame(laggard.export_table(restarted, "attempts"))["host"].to_list() == [
        *"abcdaecd"
    ]
    assert laggard.write_report(restarted, tmp_path / "page.html", step=55).stat().st_size


def test_telemetry_is_read_for_the_host_that_ran_the_slow_steps(restarted, tmp_path):
    from laggard.analysis.correlate import culprit_telemetry

    rows = (
        f"{1_700_000_000 + s},{host},0,power_w,{w}\n"
        for s in range(9)
        for host, w in (("b", 111), ("e", 222))
    )
    (tmp_path / "power.csv").write_text("time,host,gpu,metric,value\n" + "".join(rows))
    laggard.ingest(tmp_path / "power.csv", lake=restarted.lake)
    finding = laggard.diagnose(restarted).findings[0]
    assert finding.hosts == ["b"]
    assert set(culprit_telemetry(restarted, finding)["culprit"]) == {111}


def test_a_profile_stands_in_for_the_waits_that_a_table_lacks(without_waits):
    assert laggard.skew(without_waits)["step"].to_list() == list(range(20, 28))
    assert laggard.skew(without_waits, metric="step").height == 60
    assert laggard.whatif(without_waits, fixes=["rank=1"]).fixed_gain == pytest.approx(
        49 / 152, abs=0.02
    )
    spent = laggard.goodput(without_waits)
    assert spent.goodput == pytest.approx(100 / 152, abs=0.02)
    assert spent.allocated_gpu_hours == pytest.approx(4 * 60 * 0.152 / 3600, rel=0.02)
