"""The three jobs of "Understanding Stragglers in Large Model Training" (OSDI 2025)."""

import json

import numpy as np
import pytest

import laggard

JOBS = ("AR", "SE", "ST")


@pytest.fixture(scope="module")
def lake(samples, tmp_path_factory):
    lake = laggard.Lake(tmp_path_factory.mktemp("lake"))
    for job in JOBS:
        laggard.ingest(samples / "osdi25-whatif" / job, job=job, lake=lake)
    return lake


def published(samples, kind, job):
    return json.loads((samples / "osdi25-whatif" / "expected" / f"{kind}-{job}.json").read_text())


@pytest.mark.parametrize("job", JOBS)
def test_replay_gives_the_authors_figures(samples, lake, job):
    found, result = laggard.whatif(job, lake=lake).to_dict(), published(samples, "result", job)
    means = {"replayed": "step_t_nodelay", "ideal": "step_t_noblk", "recorded": "step_t_base"}
    for ours, theirs in means.items():
        expected = np.mean(list(result[theirs].values()))
        assert found[f"{ours}_step_s"] == pytest.approx(expected, rel=1e-5)
    for ours, theirs in (("stage", "stage"), ("replica", "dp_rank"), ("type", "optype")):
        expected = result[f"blocking_decompose_by_{theirs}"]
        assert found[f"by_{ours}"] == pytest.approx(expected, rel=1e-5)
    assert found["slowdown"] == pytest.approx(result["blocking_slowdown"], rel=1e-5)
    assert found["last_stage_gain"] == pytest.approx(published(samples, "ms", job)["Ms"], rel=1e-4)
    assert found["worst_workers_gain"] == pytest.approx(
        published(samples, "mw", job)["Mw"], rel=1e-4
    )
    assert found["replay_error"] < 0.02


@pytest.mark.parametrize(
    ("job", "slowdown", "expected"),
    [
        ("AR", 1.97305, [("slow_worker", [0], 0)]),
        ("ST", 1.17870, [("stage_imbalance", [], 3)]),
        ("SE", 1.53736, [("sequence_imbalance", [], None), ("stage_imbalance", [], 1)]),
    ],
)
def test_each_job_gets_its_known_causes_and_no_other(lake, job, slowdown, expected):
    diagnosis = laggard.diagnose(job, lake=lake)
    assert [(f.cause, f.ranks, f.stage) for f in diagnosis.findings] == expected
    assert diagnosis.slowdown == pytest.approx(slowdown, abs=1e-5)
    assert diagnosis.coverage.missing_ranks == []


def test_a_worker_of_four_gpus_is_priced_over_all_64(lake):
    diagnosis = laggard.diagnose("AR", lake=lake)
    [finding] = diagnosis.findings
    hours = 64 * 44 * diagnosis.step_s / 3600
    assert finding.lost_gpu_hours == pytest.approx(finding.lost_fraction * hours, rel=0.01)
    assert "4 GPUs" in finding.action
    assert lake.sql(finding.sql)["rank"][0] == 0


def test_fixing_the_slow_worker_and_fixing_its_cause_are_one_fix(lake):
    by_rank, by_cause, by_both, innocent = (
        laggard.whatif("AR", fixes=fixes, lake=lake).fixed_gain
        for fixes in (
            ["rank=0"],
            ["cause=slow_worker"],
            ["rank=0", "cause=slow_worker"],
            ["rank=20"],
        )
    )
    assert by_rank == pytest.approx(0.5, abs=0.02)
    assert [by_cause, by_both] == pytest.approx([by_rank] * 2, abs=0.01)
    assert abs(innocent) < 0.005
