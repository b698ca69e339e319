import numpy as np
import pytest

import laggard
from laggard.analysis.step.critical_path import critical_path, ideal_timeline, recorded_timeline
from support.barrier_tables import barrier_table
from support.cli import laggard as run
from support.lockstep import noisy_work, write_lockstep

WORK = np.tile([90.0, 90, 150, 90], (5, 1))


@pytest.fixture(params=["trace", "table"])
def job(request, tmp_path):
    """Steps of 150 + 10 ms, which would take 105 + 10 if the work were shared."""
    if request.param == "trace":
        return write_lockstep(tmp_path / "job", WORK, transfer_ms=10)
    return barrier_table(tmp_path / "job.parquet", compute=WORK)


def test_slowdowns_follow_from_the_times(job):
    result = run("whatif", job, "--format", "json").json()
    assert result["recorded_step_s"] == result["replayed_step_s"] == pytest.approx(0.16)
    assert result["ideal_step_s"] == pytest.approx(0.115, rel=1e-4)
    expected = {"0": 1, "1": 1, "2": 160 / 115, "3": 1}
    assert result["by_rank"] == pytest.approx(expected, rel=1e-4)
    assert result["worst_workers"] == [2]
    assert result["worst_workers_gain"] == pytest.approx(1, rel=1e-3)


def test_a_repaired_rank_runs_at_its_peers_median(job):
    assert laggard.whatif(job, fixes=["rank=2"]).fixed_step_s == pytest.approx(0.1)
    assert laggard.whatif(job, fixes=["rank=1"]).fixed_gain == pytest.approx(0)
    assert "100 ms a step, saving 37.5%" in run("whatif", job, "--fix", "cause=slow_worker").stdout


@pytest.mark.parametrize("fix", ["rank", "rank=x", "rank=9", "gpu=1", "cause=gremlins", "stage=2"])
def test_an_impossible_fix_is_a_usage_error(job, fix):
    result = run("whatif", job, "--fix", fix)
    assert (result.status, result.stdout) == (2, "")
    assert fix.split("=")[-1] in result.stderr


def test_a_step_is_laid_out_as_recorded_and_as_ideal(job):
    stored = laggard.Lake().job(laggard.ingest(job).job)

    def milliseconds(rows, rank):
        own = rows.filter(rank=rank).select("start_ns", "duration_ns")
        return np.round(own.to_numpy() / 1e6).tolist()

    recorded = recorded_timeline(stored, 2)
    assert milliseconds(recorded, 0) == [[0, 90], [90, 60], [150, 10]]
    assert recorded.filter(rank=0)["activity"].to_list()[:2] == ["compute", "wait"]
    assert milliseconds(ideal_timeline(stored, 2), 2) == [[0, 105], [105, 10]]
    assert critical_path(stored, 2).row(0) == (2, "compute", 0, 150_000_000)


def test_compare_finds_the_gain_and_where_it_came_from(tmp_path):
    before, after, again = (noisy_work(60, 8, seed=seed) for seed in range(3))
    before[:, 5] *= 1.5
    slow, fast, same = (
        barrier_table(tmp_path / f"{name}.parquet", compute=work)
        for name, work in (("slow", before), ("fast", after), ("same", again))
    )

    result = laggard.compare(slow, fast)

    assert result.verdict == "faster"
    assert result.change_low < (101.4 + 10) / 160 - 1 < result.change_high < -0.28
    assert result.moved[0].activity == "wait"
    moved = sum(shift.change_s for shift in result.moved)
    assert moved == pytest.approx(result.after_step_s - result.before_step_s)
    assert laggard.compare(fast, same).verdict == "no_clear_change"
    assert run("compare", fast, slow, "--fail-on", "slower").status == 3


def test_two_steps_give_no_interval(tmp_path):
    table = barrier_table(tmp_path / "two.parquet", compute=noisy_work(2, 4))
    result = laggard.compare(table, table)
    assert (result.verdict, result.change_low) == ("inconclusive", None)
