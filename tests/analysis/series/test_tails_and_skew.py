import warnings

import numpy as np
import polars as pl
import pytest

from laggard.api.skew import skew
from laggard.api.tails import tail_series, tails
from laggard.errors import InputError, UsageError
from support.cli import laggard
from support.step_jobs import step_rows, store_matrix

RANKS = [0, 1, 2, 3, 4, 7]
STAGES = [0, 1, 0, 1, 0, 1]
STEPS = np.arange(90) * 2


@pytest.fixture(params=[(7, 60, 9), (50, 200, 40), None], ids=["tiny", "small", "one chunk"])
def chunking(request, monkeypatch):
    if request.param:
        group, band, chunk = request.param
        monkeypatch.setattr("laggard.lake.step_files.GROUP_ROWS", group)
        monkeypatch.setattr("laggard.analysis.step_matrix.GROUP_ROWS", group)
        monkeypatch.setattr("laggard.analysis.series.tails._BAND_CELLS", band)
        monkeypatch.setattr("laggard.analysis.series.tails._CHUNK_CELLS", chunk)
        monkeypatch.setattr("laggard.analysis.series.skew._FRAME_ROWS", chunk)


@pytest.fixture
def work():
    rng = np.random.default_rng(0)
    work = rng.integers(10**8, 10**9, (len(STEPS), len(RANKS))).astype(float)
    work[:, 1:][rng.random((len(STEPS), 5)) < 0.15] = np.nan
    work[40, 1::2] = np.nan
    return work


def windows(work, size):
    """[statistic, step, rank]: p50, p95, p99 and variance, the slow way."""
    with warnings.catch_warnings(action="ignore"):
        parts = [work[max(0, stop - size) : stop] for stop in range(1, len(work) + 1)]
        rows = [[*np.nanquantile(p, [0.5, 0.95, 0.99], 0), np.nanvar(p, 0, ddof=1)] for p in parts]
    return np.array(rows).transpose(1, 0, 2)


def test_skew_is_per_stage(tmp_path, chunking, work):
    job = store_matrix(tmp_path, work, steps=STEPS, ranks=RANKS, stages=STAGES)
    expected = []
    for step, row in zip(STEPS, work, strict=True):
        for stage in (0, 1):
            peers = row[stage::2]
            if not np.isnan(peers).all():
                top, middle = np.nanmax(peers), np.nanmedian(peers)
                slowest = RANKS[stage::2][np.nanargmax(peers)]
                expected.append((step, stage, top - middle, middle, top, slowest))
    assert skew(job).rows() == expected
    assert skew(job, top=3).rows() == sorted(expected, key=lambda row: -row[2])[:3]
    assert skew(job, steps=(9, 12)).rows() == [row for row in expected if 9 <= row[0] <= 12]
    assert set(skew(job, ranks=[2])["skew_ns"]) == {0}


@pytest.mark.parametrize("window", [1, 8, 200])
def test_tails_whatever_the_chunk_size(tmp_path, chunking, work, window):
    job, expected = store_matrix(tmp_path, work, steps=STEPS, ranks=RANKS), windows(work, window)
    columns = ["p50_ns", "p95_ns", "p99_ns", "variance_ns2"]
    series = pl.DataFrame(tail_series(job, metric="work", window=window)).sort("step", "rank")
    assert series["value_ns"].to_list() == work[~np.isnan(work)].tolist()
    np.testing.assert_allclose(series[columns].to_numpy().T, expected[:, ~np.isnan(work)])

    summary = tails(job, metric="work", window=window)
    np.testing.assert_allclose(summary.ranks[columns].to_numpy().T, expected[:, -1])
    first = min(window, len(work)) - 1
    np.testing.assert_allclose(summary.ranks["worst_p99_ns"], np.nanmax(expected[2, first:], 0))
    at = first + np.nanargmax(expected[2, first:], 0)
    assert summary.ranks["worst_step"].to_list() == STEPS[at].tolist()
    assert (summary.steps, summary.p95_ns) == (90, np.quantile(np.nanmax(work, 1), 0.95))


def test_a_very_long_job_is_sampled_evenly(tmp_path, chunking, work, monkeypatch):
    monkeypatch.setattr("laggard.analysis.series.tails._MAX_OVERALL_STEPS", 25)
    summary = tails(store_matrix(tmp_path, work), window=3)
    assert (summary.every, summary.p50_ns) == (4, np.median(np.nanmax(work, 1)[::4]))


def test_changes_of_level_and_of_scatter(tmp_path):
    noise = np.random.default_rng(1).normal(size=(900, 1)) * np.repeat([1, 1, 12], 300)[:, None]
    work = np.repeat([1e9, 1.3e9, 1.3e9], 300)[:, None] + noise * 1e7
    level, scatter = tails(store_matrix(tmp_path, work.round())).changes
    assert (level.kind, level.step, scatter.kind) == ("level", 300, "scatter")
    assert level.after_ns / level.before_ns == pytest.approx(1.3, abs=0.01)
    assert scatter.step == pytest.approx(600, abs=5)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"metric": "loss"}, UsageError, "one of step, work"),
        ({"metric": "gc"}, InputError, "did not measure gc"),
        ({"ranks": [99]}, UsageError, "none of those ranks"),
        ({"steps": (500, 600)}, UsageError, "no steps in that range"),
        ({"window": 10**9}, UsageError, "window"),
    ],
)
def test_a_choice_that_selects_nothing_is_refused(tmp_path, work, options, error, cause):
    with pytest.raises(error, match=cause):
        tails(store_matrix(tmp_path, work), **options)


def test_the_commands(tmp_path):
    table = step_rows(range(60), range(3)).with_columns(step_time=1 + (pl.col("step") >= 40))
    table.write_csv(path := tmp_path / "steps.csv")
    assert laggard("skew", path, "--format", "json").json()[0] == {
        "step": 0,
        "stage": None,
        "skew_ns": 10_000_000,
        "median_ns": 890_000_000,
        "max_ns": 900_000_000,
        "slowest_rank": 0,
    }
    assert len(laggard("skew", path, "--top", "2", "--format", "json").json()) == 2
    assert "Changed at step 40: median from 1" in laggard("tails", path).stdout
    assert laggard("tails", path, "--format", "json").json()["changes"][0]["step"] == 40
    series = laggard("tails", path, "--series", "--ranks", "1", "--window", "3", "--format", "json")
    assert [row["p50_ns"] for row in series.json()[40:42]] == [1e9, 2e9]
