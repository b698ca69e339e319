import numpy as np
import pytest
from scipy import integrate, stats

from laggard import simulate
from laggard.kernels.simulation.draws import normal_above


@pytest.mark.parametrize(("gpus", "lost"), [(64, 366.7), (1024, 5867)])
def test_one_gpu_at_70_percent(gpus, lost):
    result = simulate.barrier(gpus=gpus, slow_gpus=1, slow_speed=0.7)
    assert result.step_s == pytest.approx(0.11 + 0.3 / 0.7)
    assert result.efficiency == pytest.approx(0.7613, abs=5e-5)
    assert result.lost_gpu_hours_per_day == pytest.approx(lost, rel=1e-4)
    assert result.lost_gpu_hours_per_month == pytest.approx(30 * lost, rel=1e-4)
    assert result.useful_compute == pytest.approx(0.3 / result.step_s)
    assert result.reported_utilization == pytest.approx(1 - 0.05 / result.step_s)
    assert result.lost_cost_per_day is None


@pytest.mark.parametrize(("gpus", "efficiency"), [(8, 0.95), (1024, 0.89)])
def test_noise_alone_costs_more_on_more_gpus(gpus, efficiency):
    result = simulate.barrier(gpus=gpus, slow_gpus=0, variability=0.05)
    assert round(result.efficiency, 2) == efficiency
    curve = [point.efficiency for point in result.curve]
    assert curve == sorted(curve, reverse=True)


def expected_step(healthy, slow, speed, variability):
    def unfinished(seconds):
        done = [stats.norm.cdf((seconds * s / 0.3 - 1) / variability) for s in (1, speed)]
        return 1 - done[0] ** healthy * done[1] ** slow

    return 0.11 + integrate.quad(unfinished, 0, 1, points=[0.3, 0.4, 0.5])[0]


@pytest.mark.parametrize(("gpus", "slow"), [(1, 0), (3, 3), (64, 4), (100_000, 10)])
def test_the_mean_step_is_the_integral(gpus, slow):
    result = simulate.barrier(gpus=gpus, slow_gpus=slow, slow_speed=0.85, variability=0.08)
    assert result.step_s == pytest.approx(expected_step(gpus - slow, slow, 0.85, 0.08), rel=0.002)


def test_the_interval_covers_the_truth_19_times_in_20():
    truth = expected_step(2**14, 2**14, 0.9, 0.05)
    job = {"gpus": 2**15, "slow_gpus": 2**14, "slow_speed": 0.9, "variability": 0.05, "steps": 50}
    intervals = [simulate.barrier(**job, seed=seed).step_interval_s for seed in range(200)]
    assert 178 <= sum(low <= truth <= high for low, high in intervals) <= 198


def test_everyone_in_the_timeline_waits_for_the_slowest():
    timeline = simulate.barrier(gpus=1000, slow_gpus=0, variability=0.1).timeline
    assert min(gpu.wait_s for gpu in timeline) == 0
    assert np.ptp([gpu.compute_s + gpu.wait_s for gpu in timeline]) < 1e-12


def test_a_perfect_job_loses_nothing():
    result = simulate.barrier(slow_gpus=0, price=2)
    assert (result.lost_gpu_hours_per_day, result.lost_cost_per_day) == (0, 0)


def test_the_normal_quantile_is_exact_in_the_far_tail():
    chances = [1e-200, 1e-15, 1e-6, 0.01, 0.3, 0.5, 0.9, 1 - 1e-9]
    assert [normal_above(c) for c in chances] == pytest.approx(stats.norm.isf(chances), abs=1e-9)
