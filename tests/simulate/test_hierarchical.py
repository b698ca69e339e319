import numpy as np
import pytest
from scipy import stats

from laggard import simulate


def test_synchronous_steps_stall_if_anyone_does():
    result = simulate.hierarchical(gpus=64, stall_rate=0.01, allreduce_ms=20, steps=100_000)
    assert result.synchronous_step_s == pytest.approx(0.075 + 1 - 0.99**64, rel=0.01)


def test_local_sgd_waits_for_the_most_stalls_in_a_period():
    result = simulate.hierarchical(gpus=64, levels={8: 64}, stall_rate=0.02, steps=100_000)
    most = np.sum(1 - stats.binom.cdf(range(9), 8, 0.02) ** 64)
    assert result.step_s == pytest.approx(0.055 + most / 8, rel=0.01)
    assert result.speedup == pytest.approx(result.synchronous_step_s / result.step_s)


def test_noise_averages_out_over_a_period_even_in_the_far_tail():
    result = simulate.hierarchical(
        gpus=20_000, levels={4: 20_000}, stall_rate=0, variability=0.2, steps=2000
    )
    grid = np.linspace(0, 8, 8001)
    largest = np.trapezoid(1 - stats.norm.cdf(grid) ** 20_000, grid)
    assert result.step_s == pytest.approx(0.055 * (1 + 0.2 / 2 * largest), rel=0.004)


@pytest.mark.parametrize("levels", [{1: 2, 4: 12}, {2: 3, 3: 4, 12: 12}, {2: 2, 4: 6, 8: 12}])
def test_levels_against_a_step_by_step_reference(levels):
    random, clocks = np.random.default_rng(0), np.zeros((2000, 12))
    for step in range(1, 25):
        clocks += 0.055 * random.normal(1, 0.1, clocks.shape) + (random.random(clocks.shape) < 0.05)
        due = [size for period, size in levels.items() if step % period == 0]
        if due:
            groups = clocks.reshape(2000, -1, due[-1])
            groups[:] = groups.max(axis=2, keepdims=True) + 0.03 * (1 - 1 / due[-1]) / (11 / 12)
    result = simulate.hierarchical(
        gpus=12, levels=levels, stall_rate=0.05, variability=0.1, allreduce_ms=30, steps=200_000
    )
    assert result.step_s == pytest.approx(clocks.mean() / 24, rel=0.015)


def test_it_does_nothing_for_a_gpu_that_is_always_slow():
    result = simulate.hierarchical(stall_rate=0, slow_gpus=1, slow_speed=0.5)
    assert (result.step_s, result.speedup) == pytest.approx((0.11, 1))


def test_warm_up_steps_are_synchronous():
    none, half, whole = (simulate.hierarchical(warmup_steps=n) for n in (0, 5000, 10_000))
    assert whole.speedup == 1
    assert half.step_s == pytest.approx((none.step_s + whole.step_s) / 2, rel=0.02)


def test_threads_do_not_change_the_result(monkeypatch):
    results = []
    for threads in ("1", "3"):
        monkeypatch.setenv("LAGGARD_THREADS", threads)
        results.append(simulate.hierarchical(gpus=4096, steps=5000))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("gpus", "levels"), [(1, {8: 1}), (8, {8: 8}), (24, {2: 8, 8: 24}), (64, {2: 8, 4: 32, 8: 64})]
)
def test_default_levels_fit_any_cluster(gpus, levels):
    assert simulate.hierarchical(gpus=gpus, steps=100).levels == levels
