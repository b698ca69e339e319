"""Totals across jobs, periods, and analysing only what is new."""

import csv
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest

from laggard.analysis.diagnosis import diagnose as diagnosing
from laggard.analysis.diagnosis import stored as stored_diagnosis
from laggard.api.diagnose import diagnose
from laggard.api.fleet import fleet
from laggard.api.ingest import ingest
from laggard.api.lake import expire_lake
from laggard.api.nodes import record_node_action
from laggard.lake import layout
from support.fleets import DAY, HOUR

TRACES = Path(__file__).parents[2] / "data" / "gloo-slow-rank"


def only_step_times(rows):
    return rows.select("step", "rank", "timestamp", "step_time")


def test_totals_match_what_was_planted(site):
    site.run()
    site.run(slow={3: 0.5}, job="worst")
    site.run("bacd", slow={0: 0.06})
    site.run("efgh", slow={1: 0.2}, part="dataload")
    site.run(slow={3: 0.5}, change=only_step_times)
    site.run(ago=9 * DAY)
    site.run(ago=30 * DAY)
    report = fleet(lake=site.lake)
    period, hours = report.period, 8 * 100 / 3600
    assert period.verdicts == {"healthy": 1, "straggling": 3, "hung": 0, "inconclusive": 1}
    assert period.gpu_hours == pytest.approx(4.76 * hours, rel=0.01)
    assert period.lost_gpu_hours_by_cause == pytest.approx(
        {"slow_worker": 0.56 * hours, "data_loading": 0.2 * hours}, rel=0.03
    )
    assert period.waste_fraction == pytest.approx(0.76 / 4.76, rel=0.03)
    assert (period.slow_jobs, period.slow_job_share) == (2, 0.5)
    assert report.worst_jobs()["job"].to_list() == ["worst", "job-4", "job-3"]
    assert report.repeat_offenders.select("host", "slow_jobs").rows() == [("b", 2)]
    assert report.trend["lost_gpu_hours"].sum() == pytest.approx(period.lost_gpu_hours)
    assert (report.previous.jobs, report.previous.waste_fraction) == (1, 0)
    assert report.jobs_outside_period == 2
    assert fleet(since="all", lake=site.lake).period.jobs == 7
    text = site.cli("fleet").stdout
    assert "Outside the period: 2 jobs" in text
    assert "points of waste" in text
    rows = list(csv.DictReader(io.StringIO(site.cli("fleet", "--format", "csv").stdout)))
    assert [row["job"] for row in rows] == report.jobs["job"].to_list()


def test_a_job_across_the_boundary_is_split_and_its_loss_goes_where_it_happened(site):
    site.run(slow={3: 0.5}, steps=1000, rows=slice(100), ago=DAY + 500)
    report = fleet(since="1d", lake=site.lake)
    assert (report.period.lost_gpu_hours, report.period.slow_jobs) == (0, 0)
    assert report.previous.lost_gpu_hours == pytest.approx(8 * 50 / 3600, rel=0.03)
    both = report.period.gpu_hours + report.previous.gpu_hours
    assert both == pytest.approx(8 * 1050 / 3600, rel=0.01)


def test_a_job_resumed_after_weeks_counts_only_when_it_ran(site):
    job = site.run(slow={3: 0.5}, ago=30 * DAY)
    site.run(job=job, ago=DAY, change=lambda rows: rows.with_columns(pl.col("step") + 100))
    hours = 8 * 100 / 3600
    report = fleet(lake=site.lake)
    assert report.period.gpu_hours == pytest.approx(hours, rel=0.01)
    assert (report.period.lost_gpu_hours, report.period.slow_jobs) == (0, 0)
    assert report.previous.jobs == report.worst_jobs().height == 0
    then = fleet(until="25d", lake=site.lake)
    assert then.period.lost_gpu_hours == pytest.approx(0.5 * hours, rel=0.03)
    assert then.jobs["slowdown"].to_list() == pytest.approx([1.5], rel=0.02)


def test_until_shows_the_fleet_as_it_stood(site):
    site.run(slow={3: 0.3}, ago=3 * DAY)
    record_node_action("repair", "b", at="1d", lake=site.lake)
    then = fleet(since="2d", until="2d", lake=site.lake)
    assert (then.period.jobs, then.node_states["replace_now"]) == (1, 1)
    assert fleet(lake=site.lake).node_states["replace_now"] == 0
    assert site.cli("fleet", "--since", "2020-01-01").status == 0


def timed_from_zero(rows):
    return rows.with_columns(pl.col("timestamp") - pl.col("timestamp").min())


@pytest.mark.parametrize("change", [lambda rows: rows.drop("timestamp"), timed_from_zero])
def test_a_job_without_a_clock_counts_from_its_ingest(site, change):
    site.run(slow={3: 0.3}, change=change)
    report = fleet(since="1h", lake=site.lake)
    assert (report.period.jobs, report.undated_jobs, report.period.slow_jobs) == (1, 1, 1)
    assert report.node_states["replace_now"] == 1
    assert fleet(since="all", lake=site.lake).trend["gpu_hours"].sum() > 0


@pytest.mark.parametrize(
    "options",
    [
        ("--since", "soon"),
        ("--since", "0d"),
        ("--since", "7"),
        ("--html", "."),
        ("--since", "2026-01-02", "--until", "2026-01-01"),
    ],
)
def test_periods_that_make_no_sense_are_wrong_usage(site, options):
    assert site.cli("fleet", *options).status == 2


def test_an_empty_lake_has_no_waste_figure_and_is_not_created(site):
    run = site.cli("fleet", "--since", "all", "--format", "json")
    assert run.json()["period"]["waste_fraction"] is None
    assert "no lake" in run.stderr
    assert site.cli("fleet").status == site.cli("nodes").status == 0
    assert not site.lake.exists()


def test_broken_jobs_are_reported_and_the_rest_go_on(site):
    site.damage(site.run())
    (Path(site.lake.location) / layout.manifest_key(layout.job_scope(site.run()))).write_text("{")
    site.run(slow={3: 0.3})
    report = site.cli("fleet", "--format", "json").json()
    assert [job["job"] for job in report["broken_jobs"]] == ["job-1", "job-2"]
    assert all("damaged" in job["error"] for job in report["broken_jobs"])
    assert report["period"]["jobs"] == 1
    assert site.cli("fleet", "--fail-on", "broken").status == 3
    assert site.cli("fleet", "--fail-on", "hung").status == 0
    assert "job-1 is left out" in site.cli("nodes").stderr


@pytest.fixture
def diagnosed(monkeypatch):
    """The jobs on which the costly part has run."""
    jobs, real = [], diagnosing.diagnose
    monkeypatch.setattr(
        diagnosing, "diagnose", lambda job, loss: jobs.append(job.id) or real(job, loss)
    )
    return jobs


def add_throttling(site, ago, hosts="b"):
    moments = pl.DataFrame({"time_ns": [int((site.now - ago + s) * 1e9) for s in range(0, 130, 5)]})
    rows = moments.join(pl.DataFrame({"host": list("abcd")}), how="cross").with_columns(
        gpu=0, metric=pl.lit("thermal_throttled"), value=pl.col("host").is_in([*hosts]).cast(float)
    )
    with site.lake.write_cluster() as writer:
        writer.append("telemetry", rows)


def test_only_new_data_is_analysed(site, diagnosed):
    site.run(slow={3: 0.3}, ago=5 * DAY)
    site.run(ago=5 * DAY)
    first, again = fleet(lake=site.lake), fleet(lake=site.lake)
    assert (first.jobs_analysed, again.jobs_analysed) == (2, 0)
    assert first.jobs.equals(again.jobs)
    assert first.unhealthy_nodes.equals(again.unhealthy_nodes)
    record_node_action("quarantine", "a", lake=site.lake)
    add_throttling(site, ago=HOUR)
    site.run()
    assert fleet(lake=site.lake).jobs_analysed == 1
    later = lambda rows: rows.with_columns(pl.col("step") + 100)  # noqa: E731
    site.run(job="job-3", change=later)
    assert fleet(lake=site.lake).jobs_analysed == 1
    assert diagnosed == ["job-1", "job-2", "job-3", "job-3"]


def test_late_telemetry_adds_detail_without_a_new_diagnosis_and_outlives_expiry(site, diagnosed):
    job = site.run(slow={3: 0.3}, ago=5 * DAY)
    assert diagnose(job, lake=site.lake).findings[0].detail is None
    add_throttling(site, ago=5 * DAY)
    assert "thermal_throttle" in fleet(lake=site.lake).unhealthy_nodes["reason"][0]
    with site.lake.write_cluster() as writer:
        writer.drop("telemetry")
    assert diagnose(job, lake=site.lake).findings[0].detail == "thermal_throttle"
    assert diagnosed == [job]


def test_a_healthy_diagnosis_follows_telemetry_that_arrives_later(site, diagnosed):
    job = site.run(ago=5 * DAY)
    assert fleet(lake=site.lake).period.verdicts["healthy"] == 1
    add_throttling(site, ago=5 * DAY, hosts="abcd")
    assert fleet(lake=site.lake).period.verdicts["inconclusive"] == 1
    add_throttling(site, ago=5 * DAY - 1, hosts="abcd")
    assert diagnose(job, lake=site.lake).suspects[0].detail == "thermal_throttle"
    assert "cooling" in site.cli("diagnose", job).stdout
    assert diagnosed == [job] and site.unhealthy() == {}


def test_a_diagnosis_is_made_again_once_the_code_has_changed(site, diagnosed, monkeypatch):
    job = site.run(slow={3: 0.3})
    code = site.folder / "laggard" / "analysis" / "diagnosis" / "stored.py"
    code.parent.mkdir(parents=True)
    monkeypatch.setattr(stored_diagnosis, "__file__", str(code))
    monkeypatch.setattr(stored_diagnosis, "code_version", stored_diagnosis.code_version.__wrapped__)
    for text, times in (("LIMIT = 1", 1), ("LIMIT = 1", 1), ("LIMIT = 2", 2)):
        code.write_text(text)
        diagnose(job, lake=site.lake)
        assert len(diagnosed) == times


def test_an_expired_job_keeps_its_diagnosis(site, diagnosed, monkeypatch):
    ingest(TRACES, job="old", lake=site.lake)
    before = diagnose("old", lake=site.lake)
    expire_lake("1ms", lake=site.lake)
    assert site.lake.job("old").expired
    assert diagnose("old", lake=site.lake, min_loss=0.95).findings == []
    monkeypatch.setattr(stored_diagnosis, "code_version", lambda: "other code")
    assert fleet(since="all", lake=site.lake).period.verdicts["straggling"] == 1
    assert diagnose("old", lake=site.lake) == before
    assert len(diagnosed) == 2


def test_overlapping_runs_agree_and_store_each_finding_once(site):
    for size in (0.1, 0.2, 0.4):
        site.run(slow={3: size})
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda _: fleet(lake=site.lake), range(3)))
    assert all(report.jobs.equals(reports[0].jobs) for report in reports)
    assert site.lake.sql("FROM findings").height == 3
    assert fleet(lake=site.lake).jobs_analysed == 0


def test_one_run_under_two_names_is_pointed_out(caplog):
    ingest(TRACES, job="first")
    fleet(since="all")
    assert "same files" not in caplog.text
    ingest(TRACES, job="second")
    fleet(since="all")
    assert "one run counts more than once (first = second)" in caplog.text
