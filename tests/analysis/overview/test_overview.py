import numpy as np
import polars as pl
import pytest

from laggard.analysis.overview.summary import HEAT_COLUMNS, HEAT_ROWS, POINTS, overview
from support.step_jobs import store_matrix


def noisy(steps, ranks, spread=0.02):
    return np.round(1e8 * np.random.default_rng(0).normal(1, spread, (steps, ranks)))


def test_reduction_keeps_the_one_slow_rank_and_the_one_spike(tmp_path):
    work = noisy(3_100, 300, spread=0.05)
    work[:, 217] *= 1.1
    work[2_345, 41] *= 2
    seen = overview(store_matrix(tmp_path, work.round()))
    assert len(seen.points) <= POINTS
    assert seen.heat_ms.shape <= (HEAT_ROWS, HEAT_COLUMNS)
    slowest = seen.points.sort("step_ms").row(-1, named=True)
    assert (slowest["step"], slowest["latest_rank"]) == (2_345, 41)
    assert seen.columns[seen.spikes].select("step", "rank").rows() == [(2_345, 41)]
    # The noise of single steps reaches further than the slow rank, which must still stand alone.
    hottest = seen.heat_rank[seen.heat_ms.argmax(axis=0), np.arange(len(seen.columns))]
    assert np.mean(hottest == 217) > 0.98
    assert np.mean(seen.history_ms[217]) == pytest.approx(10, abs=0.5)


def test_the_answer_does_not_depend_on_the_chunk_size(tmp_path):
    work = noisy(1_700, 5)
    work[900:] += 3e7
    work[np.random.default_rng(1).random(work.shape) < 0.05] = np.nan
    job = store_matrix(tmp_path, work, steps=np.arange(1_700) * 10**9)
    whole, pieces = overview(job), overview(job, steps_per_chunk=37)
    assert whole.change_steps == pieces.change_steps == [900 * 10**9]
    assert whole.points.equals(pieces.points)
    assert whole.columns.equals(pieces.columns)
    np.testing.assert_allclose(whole.heat_ms, pieces.heat_ms, atol=2e-3)
    late = work - np.nanmedian(work, axis=1, keepdims=True)
    np.testing.assert_allclose(pieces.ranks["late_ms"], np.nanmean(late, axis=0) / 1e6, atol=1e-3)
    assert list(pieces.ranks["worst_step"]) == list(np.nanargmax(late, axis=0) * 10**9)


def test_percentiles_are_those_of_the_last_steps(tmp_path):
    work = noisy(300, 2)
    seen = overview(store_matrix(tmp_path, work), steps_per_chunk=7)
    step = pl.Series(work.max(axis=1) / 1e6)
    expected = step.rolling_quantile(0.95, "linear", seen.window, min_samples=1)
    np.testing.assert_allclose(seen.points["p95_ms"], expected, atol=1e-3)


def test_ranks_are_compared_within_their_stage_unless_a_stage_is_in_question(tmp_path):
    work = np.tile([1e8, 1e8, 1e8, 1e8, 2e8, 2e8], (4, 1))
    job = store_matrix(tmp_path, work, stages=[0, 0, 1, 1, 2, 2])
    assert overview(job).ranks["late_ms"].to_list() == [0] * 6
    assert overview(job, within_stage=False).ranks["late_ms"].to_list() == [0, 0, 0, 0, 100, 100]
