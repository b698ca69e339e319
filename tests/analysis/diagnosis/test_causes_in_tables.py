import numpy as np
import polars as pl
import pytest

import laggard
from laggard.analysis.replay import windows
from support.barrier_tables import barrier_table, diagnose_table, summary
from support.cli import laggard as run
from support.lockstep import noisy_work


@pytest.fixture
def work():
    return noisy_work(200, 16, spread=0.01)


@pytest.mark.parametrize("ranks", [2, 4, 8, 64, 1024])
@pytest.mark.parametrize("steps", [3, 20, 300])
def test_healthy_machines_that_differ_and_have_bad_moments_are_not_named(tmp_path, ranks, steps):
    random = np.random.default_rng([ranks, steps])
    work = (
        noisy_work(steps, ranks, seed=ranks, spread=0.01) + random.standard_t(4, (steps, ranks)) / 2
    )
    work[0] *= 3
    loading = random.exponential(0.5, work.shape)
    assert diagnose_table(tmp_path, compute=work, dataload=loading).verdict == "healthy"


def test_a_slow_worker_is_priced_by_what_repairing_it_saves(tmp_path, work):
    healthy = (work.max(axis=1) + 10).sum()
    work[120:, 5] *= 1.3
    recorded = (work.max(axis=1) + 10).sum()

    [finding] = diagnose_table(tmp_path, compute=work).findings

    assert (finding.cause, finding.ranks, finding.pattern) == ("slow_worker", [5], "persistent")
    assert (finding.first_step, finding.last_step) == (120, 199)
    assert finding.lost_fraction == pytest.approx(1 - healthy / recorded, rel=0.01)
    assert finding.lost_gpu_hours == pytest.approx((recorded - healthy) * 16 / 3.6e6, rel=0.01)
    assert laggard.sql(finding.sql)["rank"][0] == 5


def test_a_rank_that_recovers_is_transient(tmp_path, work):
    work[40:70, 5] *= 1.3
    [finding] = diagnose_table(tmp_path, compute=work).findings
    assert (finding.pattern, finding.first_step, finding.last_step) == ("transient", 40, 69)


@pytest.mark.parametrize(("ranks", "slow"), [(4, [1, 3]), (16, list(range(8, 16))), (2, [1])])
def test_half_of_the_ranks_can_be_slow_together(tmp_path, ranks, slow):
    work = noisy_work(30, ranks)
    work[:, slow] *= 1.3
    [finding] = diagnose_table(tmp_path, compute=work).findings
    assert finding.ranks == slow
    assert finding.lost_fraction == pytest.approx(30 / 141, abs=0.02)


def test_a_culprit_that_another_hides_is_reported_and_says_so(tmp_path, work):
    loading = np.ones_like(work)
    work[:, 3] *= 1.6
    loading[:, 9] = 20

    diagnosis = diagnose_table(tmp_path, compute=work, dataload=loading)

    assert summary(diagnosis) == [("slow_worker", [3]), ("data_loading", [9])]
    assert sum(f.lost_fraction for f in diagnosis.findings) == pytest.approx(57 / 171, abs=0.02)
    assert "hides it" in diagnosis.findings[1].evidence[-1]


def test_time_in_no_listed_part_is_a_host_stall(tmp_path, work):
    stall = np.zeros_like(work)
    stall[:, 7] = 25
    assert summary(diagnose_table(tmp_path, compute=work, unlisted_ms=stall)) == [
        ("host_stall", [7])
    ]


def test_waits_alone_name_the_rank_but_not_the_cause(tmp_path, work):
    work[:, 7] *= 1.3
    assert summary(diagnose_table(tmp_path, compute=work, drop=["compute_time_ms"])) == [
        ("unknown", [7])
    ]


def test_step_times_alone_are_inconclusive_but_show_the_change(tmp_path, work):
    work[150:, 7] *= 1.5
    diagnosis = diagnose_table(tmp_path, compute=work, drop=["compute_time_ms", "wait_time_ms"])
    assert (diagnosis.verdict, diagnosis.findings) == ("inconclusive", [])
    assert all(
        words in " ".join(diagnosis.coverage.warnings) for words in ("wait_time", "step 150")
    )


@pytest.mark.parametrize("marked", [True, False])
def test_collections_that_visit_every_rank_blame_none(tmp_path, work, marked):
    pause = 40.0 * (np.arange(200)[:, None] % 32 == 2 * np.arange(16))
    parts = {"gc": pause} if marked else {"unlisted_ms": pause}
    [finding] = diagnose_table(tmp_path, compute=work, **parts).findings
    assert (finding.cause, finding.ranks, finding.pattern) == ("gc_pause", [], "rotating")
    assert finding.lost_fraction == pytest.approx(19 / 132, abs=0.015)


@pytest.mark.parametrize(("seconds", "expected"), [(1.0, [("checkpoint", [])]), (0.05, [])])
def test_checkpoints_count_if_they_cost_enough(tmp_path, work, seconds, expected):
    saving = np.zeros_like(work)
    saving[25::50, 0] = seconds * 1000
    assert summary(diagnose_table(tmp_path, compute=work, checkpoint=saving)) == expected


def test_uneven_tokens_are_the_workload_and_no_machine(tmp_path, work):
    tokens = np.random.default_rng(1).integers(3000, 5000, work.shape)
    diagnosis = diagnose_table(tmp_path, compute=work * tokens / 4000, extra={"tokens": tokens})
    assert summary(diagnosis) == [("sequence_imbalance", [])]


@pytest.mark.parametrize("drop", [[], ["compute_time_ms"]])
def test_a_rank_with_more_tokens_is_no_slow_worker(tmp_path, work, drop):
    tokens = np.where(np.arange(16) == 4, 6000, 4000)
    diagnosis = diagnose_table(
        tmp_path, compute=work * tokens / 4000, extra={"tokens": tokens}, drop=drop
    )
    assert summary(diagnosis) == [("sequence_imbalance", [4])]


def test_rare_huge_batches_are_outliers(tmp_path, work):
    tokens = np.full(work.shape, 4000)
    tokens[[30, 90, 140], [2, 11, 6]] = 20_000
    [finding] = diagnose_table(
        tmp_path, compute=work * tokens / 4000, extra={"tokens": tokens}
    ).findings
    assert (finding.cause, finding.first_step, finding.last_step) == ("outlier_input", 30, 140)


@pytest.mark.parametrize("slow_network", [False, True])
def test_a_pause_that_peers_wait_for_in_the_next_step_counts_once(tmp_path, work, slow_network):
    steps = np.arange(1, 199, 3)
    pause, transfer = np.zeros(work.shape), np.full(200, 10.0)
    pause[steps, np.arange(len(steps)) % 16] = 80
    transfer[100:] += 30 * slow_network
    starts, lengths = np.zeros(16), np.empty(work.shape)
    for step in range(200):
        ends = (starts + work[step]).max() + transfer[step] + pause[step]
        lengths[step], starts = ends - starts, ends
    times = {"step_time_ms": lengths, "wait_time_ms": lengths - work - pause}

    diagnosis = diagnose_table(tmp_path, compute=work, gc=pause, extra=times)

    assert summary(diagnosis) == [("gc_pause", [])] + [("network", [])] * slow_network
    assert diagnosis.step_s == pytest.approx(lengths.mean() / 1000, rel=0.01)
    lost = 1 - (work.max(axis=1) + transfer).sum() / starts.max()
    assert diagnosis.findings[0].lost_fraction == pytest.approx(lost, rel=0.05)


@pytest.mark.parametrize(("slower", "named"), [(1.08, []), (1.4, list(range(8, 16)))])
def test_many_ranks_a_little_slower_while_they_wait_are_not_blamed(tmp_path, work, slower, named):
    work[:, 8:] *= slower
    stall = np.where(np.arange(16) == 0, 60.0, 0.0)
    found = dict(summary(diagnose_table(tmp_path, compute=work, unlisted_ms=stall)))
    assert (found["host_stall"], found.get("slow_worker", [])) == ([0], named)


def test_transfers_that_move_with_another_fault_are_not_the_network(tmp_path, work):
    work[100:, 5] *= 1.5
    transfer = np.where(np.arange(200) < 100, 10.0, 18.0)
    diagnosis = diagnose_table(tmp_path, compute=work, transfer_ms=transfer)
    assert summary(diagnosis) == [("slow_worker", [5])]


def test_costs_from_the_table_of_a_pipeline_are_called_rough(tmp_path, work):
    work[:, 5] *= 1.3
    for name, extra in {"flat": {}, "piped": {"stage": np.arange(16) // 4}}.items():
        table = barrier_table(tmp_path / f"{name}.parquet", compute=work, extra=extra)
        warnings = laggard.diagnose(table).coverage.warnings
        assert any("bubble hides" in warning for warning in warnings) == (name == "piped")


def test_a_heavy_stage_names_no_rank(tmp_path, work):
    stage = np.arange(16) // 4
    [finding] = diagnose_table(
        tmp_path, compute=work * (1 + 0.4 * (stage == 2)), extra={"stage": stage}
    ).findings
    assert (finding.cause, finding.stage, finding.ranks) == ("stage_imbalance", 2, [])


def test_a_period_of_long_transfers_is_the_network(tmp_path, work):
    transfer = np.where((np.arange(200) >= 80) & (np.arange(200) < 130), 50.0, 10.0)
    [finding] = diagnose_table(tmp_path, compute=work, transfer_ms=transfer).findings
    assert (finding.cause, finding.first_step, finding.last_step) == ("network", 80, 129)


def test_a_slow_network_is_charged_for_steps_that_lost_a_row(tmp_path, work):
    transfer = np.where((np.arange(200) >= 80) & (np.arange(200) < 130), 50.0, 10.0)
    table = barrier_table(tmp_path / "steps.parquet", compute=work, transfer_ms=transfer)
    lost = (pl.col("step") % 3 == 0) & (pl.col("rank") == pl.col("step") % 16)
    pl.read_parquet(table).filter(~lost).write_parquet(table)

    [finding] = laggard.diagnose(table).findings

    recorded = (work.max(axis=1) + transfer).sum()
    assert finding.cause == "network"
    assert finding.lost_fraction == pytest.approx(50 * 40 / recorded, rel=0.05)


def test_transfers_that_start_up_hid_do_not_make_the_later_ones_slow(tmp_path, work):
    work[:2] *= [[2.5], [1.3]]
    transfer = np.r_[25.0, 28.0, np.full(98, 40.0)]
    assert diagnose_table(tmp_path, compute=work[:100], transfer_ms=transfer).verdict == "healthy"


@pytest.mark.parametrize(("waiting", "expected"), [(8.0, []), (20.0, [("data_loading", [])])])
def test_a_loader_that_is_slow_everywhere_is_told_of(tmp_path, work, waiting, expected):
    diagnosis = diagnose_table(tmp_path, compute=work, dataload=np.full_like(work, waiting))
    assert summary(diagnosis) == expected
    assert [s.cause for s in diagnosis.suspects] == ([] if expected else ["data_loading"])


@pytest.mark.parametrize(("group", "cause"), [(1, "jitter"), (8, "sequence_imbalance")])
@pytest.mark.parametrize("seed", range(4))
def test_large_noise_names_no_rank_even_when_ranks_share_it(tmp_path, group, cause, seed):
    work = noisy_work(150, 16 // group, seed=seed, noise=0.25).repeat(group, axis=1)
    work *= noisy_work(150, 16, seed=seed + 9, spread=0.01, base=1)
    assert summary(diagnose_table(tmp_path, compute=np.abs(work))) == [(cause, [])]


@pytest.mark.parametrize("first", [0, 2_990, 3_002, 8_950])
def test_a_long_job_gives_one_answer_whatever_its_windows(tmp_path, monkeypatch, first):
    work = noisy_work(9_000, 8)
    work[first:, 6] *= 1.2
    table = barrier_table(tmp_path / "long.parquet", compute=work)
    [whole] = laggard.diagnose(table, lake=tmp_path / "whole").findings
    monkeypatch.setattr(windows, "_MOST_STEPS", 1_000)

    [pieced] = laggard.diagnose(table, lake=tmp_path / "pieced").findings

    assert (pieced.ranks, pieced.first_step, pieced.last_step) == ([6], first, 8_999)
    assert pieced.pattern == "persistent"
    assert pieced.lost_fraction == pytest.approx(whole.lost_fraction, rel=1e-3)


def test_min_loss_and_fail_on_decide_the_exit_status(tmp_path, work):
    work[:, 1] *= 1.15
    table = barrier_table(tmp_path / "t.parquet", compute=work)
    assert run("diagnose", table, "--fail-on", "straggling").status == 3
    assert run("diagnose", table, "--fail-on", "straggling", "--min-loss", "0.2").status == 0
    assert run("diagnose", table, "--min-loss", "3").status == 2


@pytest.mark.parametrize(("ranks", "steps"), [(2, 8), (3, 16)])
@pytest.mark.parametrize("seed", range(4))
def test_a_rank_that_is_far_behind_in_every_step_is_no_jitter(tmp_path, ranks, steps, seed):
    random = np.random.default_rng(seed)
    work = random.uniform(30, 100, (steps, ranks))
    work[:, 1] = work.max(axis=1) * random.uniform(1.7, 5, steps)
    assert diagnose_table(tmp_path, compute=work).findings[0].ranks == [1]
