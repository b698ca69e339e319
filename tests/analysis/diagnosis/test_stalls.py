"""Stalls that fall on ranks at random, beside faults that come and go on one rank."""

import numpy as np
import pytest

import laggard
from laggard.api.synth import Fault, Recording
from support.barrier_tables import diagnose_table, summary
from support.lockstep import noisy_work


def heavy_tailed_work(steps, ranks, seed):
    random = np.random.default_rng(seed)
    return 100 * random.normal(1, 0.004, ranks) + random.standard_t(3, (steps, ranks)), random


def lost_share(healthy, work):
    return 1 - (healthy.max(axis=1) + 10).sum() / (work.max(axis=1) + 10).sum()


@pytest.mark.parametrize(("ranks", "steps"), [(8, 30), (16, 100), (64, 100), (256, 300)])
@pytest.mark.parametrize("stall_ms", [50, 1000])
def test_random_stalls_are_priced_and_name_nobody(tmp_path, ranks, steps, stall_ms):
    healthy, random = heavy_tailed_work(steps, ranks, seed=ranks)
    work, hit = healthy.copy(), np.arange(1, steps, 2)
    work[hit, random.integers(ranks, size=len(hit))] += stall_ms

    diagnosis = diagnose_table(tmp_path, compute=work)

    assert summary(diagnosis) == [("jitter", [])]
    assert diagnosis.findings[0].lost_fraction == pytest.approx(lost_share(healthy, work), rel=0.15)


def test_two_stalls_in_three_steps_are_bad_luck_when_others_stall_too(tmp_path):
    work = noisy_work(30, 16)
    work[np.arange(2, 30, 2), [3, 9, 0, 12, 7, 2, 2, 15, 5, 11, 8, 1, 14, 4]] += 50
    assert summary(diagnose_table(tmp_path, compute=work)) == [("jitter", [])]


@pytest.mark.parametrize("seed", range(4))
def test_a_flapping_rank_is_named_alone_among_noisy_peers(tmp_path, seed):
    work, random = heavy_tailed_work(1000, 16, seed)
    work[:, 1] += 3
    work[random.random(1000) < 0.3, 9] *= 1.6
    assert summary(diagnose_table(tmp_path, compute=work)) == [("slow_worker", [9])]


def test_ranks_that_flap_together_are_slow_workers(tmp_path):
    work, random = heavy_tailed_work(200, 16, seed=0)
    work[random.random(200) < 0.25, 4:8] *= 1.5
    assert summary(diagnose_table(tmp_path, compute=work)) == [("slow_worker", [4, 5, 6, 7])]


def test_a_late_rank_s_relapses_are_the_same_finding(tmp_path):
    work, loading = noisy_work(30, 16), np.ones((30, 16))
    loading[[3, 8, 22, 23, 24, 25, 26], 4] += 100
    diagnosis = diagnose_table(tmp_path, compute=work, dataload=loading)
    assert summary(diagnosis) == [("data_loading", [4])]
    assert diagnosis.findings[0].first_step == 3


def test_only_the_ranks_that_got_the_odd_input_are_named(tmp_path):
    work, _ = heavy_tailed_work(100, 256, seed=1)
    tokens, odd = np.full(work.shape, 4096), ([10, 45, 80], [7, 100, 201])
    work[odd] *= 4
    tokens[odd] *= 4
    diagnosis = diagnose_table(tmp_path, compute=work, extra={"tokens": tokens})
    assert summary(diagnosis) == [("outlier_input", [7, 100, 201])]


@pytest.mark.parametrize("ranks", [2, 4, 32])
def test_wide_but_even_noise_is_not_taken_for_stalls(tmp_path, ranks):
    work = np.random.default_rng(ranks).normal(100, 4.5, (200, ranks))
    assert diagnose_table(tmp_path, compute=work).verdict == "healthy"


def test_slightly_uneven_input_shows_in_both_passes_without_shapes(tmp_path):
    fault = Fault("sequence_imbalance", size=0.055, marked=False)
    truth = laggard.synth(
        tmp_path / "job", ranks=16, steps=20, faults=[fault], recording=Recording(shapes=False)
    )
    assert summary(laggard.diagnose(truth.path)) == [("sequence_imbalance", [])]


@pytest.mark.parametrize(("last_step", "confidence"), [(6, "likely"), (12, "confirmed")])
def test_one_stall_does_not_confirm_that_its_host_is_at_fault(tmp_path, last_step, confidence):
    fault = f"host_stall:ranks=3,size=2,first_step=6,last_step={last_step}"
    laggard.synth(tmp_path / "job", ranks=8, steps=14, faults=[fault])
    [found] = laggard.diagnose(tmp_path / "job").findings
    assert (found.cause, found.ranks, found.confidence) == ("host_stall", [3], confidence)
