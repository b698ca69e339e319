"""Every command tells of the same lost time, the same causes and the same unmeasured time."""

import csv
import io
import json

import polars as pl
import pytest
from pytest import approx

import laggard
from laggard.analysis.diagnosis import causes
from laggard.analysis.diagnosis.causes.cause import Cause, Explanation
from laggard.analysis.replay.profile import Part
from laggard.report.exports.fleet_metrics import fleet_metrics
from laggard.units import percent
from support.fleets import SmallFleet
from support.live_job import LiveJob


@pytest.fixture
def site(tmp_path):
    return SmallFleet(tmp_path)


@pytest.mark.parametrize(("slow", "true"), [({3: 0.3}, 0.3 / 1.3), ({3: 0.3, 6: 0.5}, 0.5 / 1.5)])
def test_all_lead_with_the_time_lost(site, slow, true):
    job = site.run(slow=slow)
    lost = laggard.diagnose(job, lake=site.lake).lost_fraction
    assert lost == approx(true, abs=0.01)
    for command in (("diagnose", job), ("goodput", job), ("fleet",)):
        assert percent(lost) in "".join(site.cli(*command).stdout.splitlines()[:3])
    report = laggard.fleet(lake=site.lake)
    assert report.jobs["lost_fraction"].to_list() == [lost]
    assert report.period.waste_fraction == approx(lost, abs=0.001)
    assert laggard.nodes(lake=site.lake)["lost_fraction"].sum() == approx(lost)
    watched = LiveJob(site.folder / "live")
    watched.write("steps.csv", pl.read_parquet(site.folder / "input-1.parquet").write_csv(), "")
    assert watched.poll()[0].lost_fraction == approx(lost, abs=0.01)
    rows = list(csv.DictReader(io.StringIO(site.cli("diagnose", job, "--format", "csv").stdout)))
    low, high = json.loads(rows[0]["lost_fraction_range"])
    assert rows[0]["confidence"] == "likely" and low <= float(rows[0]["lost_fraction"]) <= high


def test_a_new_cause_shows_everywhere(site, monkeypatch):
    def explain(excess, evidence):
        return Explanation("confirmed", "Dust {place}.") if excess.part is Part.COMPUTE else None

    dust = Cause(
        name="dust",
        title="a dusty fan",
        explain=explain,
        host_at_fault="yes",
        own_time=("productive",),
        details=frozenset(),
        repair=None,
    )
    monkeypatch.setattr(causes, "CAUSES", (dust, *causes.CAUSES))
    job = site.run(slow={3: 0.3})
    text = site.cli("diagnose", job).stdout
    assert "a dusty fan" in text and "Dust b (rank 3)." in text
    spent = laggard.goodput(job, lake=site.lake)
    assert spent.gpu_hours["dust"] / spent.allocated_gpu_hours == approx(0.3 / 1.3, abs=0.01)
    assert spent.goodput == approx(0.85 / 1.3, abs=0.01)
    report = laggard.fleet(lake=site.lake)
    assert list(report.period.lost_gpu_hours_by_cause) == ["dust"]
    assert 'laggard_fleet_lost_gpu_seconds{cause="dust"} 2' in fleet_metrics(report, 0)
    assert site.unhealthy() == {"b": "replace_now"}
    fixed = site.cli("whatif", job, "--fix", "cause=dust")
    assert fixed.status == 0 and "cause=dust" in fixed.stdout


def blank_waits(rows):
    return rows.with_columns(
        pl.lit(None, pl.Float64).alias(c) for c in ("wait_time", "compute_time")
    )


def compute_holds_the_wait(rows):
    whole = pl.col("step_time") - pl.col("dataload_time")
    return rows.with_columns(compute_time=whole).drop("wait_time")


@pytest.mark.parametrize("change", [blank_waits, compute_holds_the_wait])
def test_unmeasured_time_is_a_part_of_its_own(site, change):
    job, lake, share = site.run(change=change), site.lake, approx(0.95, abs=0.005)
    spent = laggard.goodput(job, lake=lake)
    assert {kind for kind, hours in spent.gpu_hours.items() if hours > 1e-4} == {
        "unmeasured",
        "data_loading",
    }
    assert spent.goodput is None
    assert spent.gpu_hours["unmeasured"] / spent.allocated_gpu_hours == share
    assert "unknown, since 95" in site.cli("goodput", job).stdout
    assert laggard.fleet(lake=lake).period.unmeasured_gpu_hours / (800 / 3600) == share
    idle = laggard.bubbles(job, lake=lake).row(0, named=True)
    assert (idle["idle_fraction"], idle["unmeasured_fraction"]) == (approx(0.05, abs=0.005), share)
    step = laggard.step(job, 50, lake=lake)
    assert step.slowest_rank is None and step.waits.is_empty()
    assert set(step.critical_path["activity"]) == {"dataload", "unmeasured"}
    assert step.ranks["unmeasured_ns"][0] / 1e9 == approx(0.95, abs=0.01)
    row = laggard.query("time_breakdown", {"job": job}, lake=lake).row(0, named=True)
    assert (row["work_ns"], row["compute_ns"], row["unmeasured_ns"] / 1e9) == (None, None, share)


def test_steps_that_were_not_timed_hold_their_share_of_a_finding(site):
    def every_other(rows):
        return rows.with_columns(
            pl.when(pl.col("step") % 2 == 0).then(pl.col("^(wait|compute)_time$"))
        )

    job = site.run(slow={3: 0.3}, change=every_other)
    spent = laggard.goodput(job, lake=site.lake)
    shares = {kind: hours / spent.allocated_gpu_hours for kind, hours in spent.gpu_hours.items()}
    assert (shares["slow_worker"], shares["productive"], shares["unmeasured"]) == approx(
        (0.3 / 1.3, 0.425 / 1.3, 0.5 / 1.3), abs=0.01
    )
    assert set(laggard.step(job, 51, lake=site.lake).critical_path["activity"]) <= {
        "dataload",
        "unmeasured",
    }


def test_an_evaluation_that_all_ranks_share_is_productive_and_no_part_of_a_cost(site):
    def evaluating(rows):
        spent = (pl.col("step") % 20 == 19) * 10.0
        rows = rows.with_columns(pl.col("step_time") + spent, evaluation_time=spent)
        return rows.drop("timestamp")

    spent = laggard.goodput(site.run(slow={3: 0.3}, change=evaluating), lake=site.lake)
    seconds = {kind: hours * 3600 / 8 for kind, hours in spent.gpu_hours.items()}
    assert (seconds["slow_worker"], seconds["productive"]) == approx((30, 85 + 50), rel=0.02)


def test_a_step_still_names_a_rank_that_is_late_in_a_measured_part(site):
    job = site.run(slow={3: 0.3}, part="dataload", change=compute_holds_the_wait)
    assert laggard.step(job, 50, lake=site.lake).slowest_rank == 3
