"""A table's columns are tested before they are trusted."""

import numpy as np
import pytest

from support.barrier_tables import diagnose_table, summary
from support.lockstep import noisy_work

STEPS, RANKS, START = 120, 8, 1_790_000_000


@pytest.fixture
def work():
    return noisy_work(STEPS, RANKS, spread=0.005)


def on(rank, ms):
    return np.where(np.arange(RANKS) == rank, ms, 1.0) * np.ones((STEPS, 1))


def lengths(own):
    return (own.max(axis=1) + 10)[:, None] * np.ones(RANKS)


@pytest.mark.parametrize("overhead_ms", [0, 8])
def test_a_compute_column_that_holds_the_wait_blames_no_victim(tmp_path, work, overhead_ms):
    loading = on(2, 40)
    timed = {"compute_time_ms": lengths(work + loading) - loading - overhead_ms}

    diagnosis = diagnose_table(
        tmp_path, compute=work, dataload=loading, extra=timed, drop=["wait_time_ms"]
    )

    assert summary(diagnosis) == [("data_loading", [2])]
    assert diagnosis.findings[0].lost_fraction == pytest.approx(39 / 150, rel=0.1)
    assert diagnosis.coverage.unmeasured_fraction > 0.9


@pytest.mark.parametrize("overhead_ms", [0, 5])
def test_such_a_column_cannot_clear_a_job(tmp_path, work, overhead_ms):
    work[:, 5] *= 1.5
    timed = {"compute_time_ms": lengths(work) - overhead_ms}
    diagnosis = diagnose_table(tmp_path, compute=work, extra=timed, drop=["wait_time_ms"])
    assert (diagnosis.verdict, diagnosis.findings) == ("inconclusive", [])
    assert "compute" not in diagnosis.time_shares


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_wait_column_that_never_grows_blames_no_victim(tmp_path, work, ranks):
    work = work[:, :ranks].copy()
    pauses = np.zeros_like(work)
    pauses[5::20, 1] = 200
    constant = {"wait_time_ms": np.full_like(work, 10)}
    diagnosis = diagnose_table(tmp_path, compute=work, gc=pauses, extra=constant)
    assert summary(diagnosis) == [("gc_pause", [1])]


def test_beside_a_wait_column_it_is_no_host_stall(tmp_path, work):
    work[:, 5] *= 1.5
    diagnosis = diagnose_table(tmp_path, compute=work, extra={"compute_time_ms": lengths(work)})
    assert summary(diagnosis) == [("unknown", [5])]


def test_a_wait_column_that_misses_the_waits_cannot_clear_a_job(tmp_path, work):
    work[:, 5] *= 2
    few = {"wait_time_ms": np.random.default_rng(0).uniform(0.2, 1, work.shape)}
    diagnosis = diagnose_table(tmp_path, compute=work, extra=few, drop=["compute_time_ms"])
    assert diagnosis.verdict == "inconclusive"


@pytest.mark.parametrize("column", ["compute_time_ms", "wait_time_ms"])
def test_either_column_alone_earns_healthy(tmp_path, work, column):
    diagnosis = diagnose_table(tmp_path, compute=work, drop=[column])
    assert (diagnosis.verdict, diagnosis.coverage.unmeasured_fraction) == ("healthy", 0)


@pytest.mark.parametrize("stamps", ["start", "end", "whole seconds", "none"])
@pytest.mark.parametrize("timed_loader", [True, False])
def test_loading_between_steps_is_found(tmp_path, work, stamps, timed_loader):
    loading = on(6, 40)
    whole = lengths(work + loading)
    ends = START + np.cumsum(whole, axis=0) / 1000
    starts = ends - (whole - loading) / 1000
    times = {"start": starts, "end": ends, "whole seconds": np.floor(starts), "none": starts}
    extra = {"step_time_ms": whole - loading, "timestamp": times[stamps]}
    drop = ["timestamp"] * (stamps == "none") + ["dataload_time_ms"] * (not timed_loader)

    diagnosis = diagnose_table(tmp_path, compute=work, dataload=loading, extra=extra, drop=drop)

    assert summary(diagnosis) == [("data_loading", [6])]
    assert diagnosis.findings[0].lost_fraction == pytest.approx(39 / 150, rel=0.1)
    assert diagnosis.findings[0].confidence == ("confirmed" if timed_loader else "likely")


def test_gaps_that_all_ranks_share_and_unlogged_steps_are_no_bar(tmp_path, work):
    gaps = np.where(np.arange(STEPS) % 30 == 0, 60_000, 20)[:, None]
    extra = {
        "timestamp": START + np.cumsum(lengths(work) + gaps, axis=0) / 1000 - lengths(work) / 1000
    }
    assert diagnose_table(tmp_path, compute=work, extra=extra).verdict == "healthy"
    (tmp_path / "tenth").mkdir()
    extra["step"] = 10 * np.arange(STEPS)[:, None]
    assert diagnose_table(tmp_path / "tenth", compute=work, extra=extra).verdict == "healthy"


def sampled(folder, work, timed):
    waits = np.where(timed[:, None], lengths(work) - work, np.nan)
    return diagnose_table(
        folder, compute=work, extra={"wait_time_ms": waits}, drop=["compute_time_ms"]
    )


def test_sampled_steps_speak_for_the_rest(tmp_path, work):
    timed = np.arange(STEPS) % 5 == 0
    assert sampled(tmp_path, work, timed).verdict == "healthy"
    work[:, 3] *= 1.4
    (tmp_path / "slow").mkdir()
    [found] = sampled(tmp_path / "slow", work, timed).findings
    assert (found.ranks, found.lost_fraction) == ([3], pytest.approx(39 / 150, rel=0.05))
    assert found.lost_gpu_hours == pytest.approx(39 * STEPS * RANKS / 3.6e6, rel=0.05)


@pytest.mark.parametrize("timed_until", [10, 90])
def test_but_not_for_steps_unlike_them(tmp_path, work, timed_until):
    work[90:, 3] *= 1.5 if timed_until == 90 else 1
    diagnosis = sampled(tmp_path, work, np.arange(STEPS) < timed_until)
    assert diagnosis.verdict == "inconclusive"
    assert diagnosis.coverage.unmeasured_fraction > 0.2


def test_a_compute_column_that_times_only_launches_cannot_clear_a_job(tmp_path, work):
    launches = {"compute_time_ms": work / 10}
    diagnosis = diagnose_table(tmp_path, compute=work, extra=launches, drop=["wait_time_ms"])
    assert diagnosis.verdict == "inconclusive"


def test_compute_longer_than_its_step_blames_nobody(tmp_path, work):
    timed = work.copy()
    timed[50, 3] = 4_294_967
    diagnosis = diagnose_table(
        tmp_path, compute=work, extra={"compute_time_ms": timed}, drop=["wait_time_ms"]
    )
    assert diagnosis.verdict == "healthy"
    assert "check their unit" in diagnosis.coverage.warnings[0]
