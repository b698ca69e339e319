import numpy as np
import pytest

from laggard import simulate


def methods(**parameters):
    return {method.method: method for method in simulate.asynchronous(**parameters).methods}


def harmonic(n):
    return sum(1 / i for i in range(1, n + 1))


@pytest.fixture(scope="module")
def eight():
    return methods(workers=8, k=5, random_ms=100, draws=40)


@pytest.mark.parametrize(
    ("method", "k"), [("sync", 8), ("k_sync", 5), ("k_async", 5), ("async", 1)]
)
def test_an_update_waits_for_the_kth_of_eight_exponentials(eight, method, k):
    expected = 0.1 * (harmonic(8) - harmonic(8 - k))
    assert eight[method].update_s == pytest.approx(expected, rel=0.015)


def test_k_sync_discards_what_the_late_workers_did(eight):
    assert eight["k_sync"].discarded_fraction == pytest.approx(
        3 * (harmonic(8) - harmonic(3)) / 5, rel=0.015
    )
    assert eight["sync"].discarded_fraction == eight["k_async"].discarded_fraction == 0
    assert eight["k_sync"].staleness == [1]


@pytest.mark.parametrize(("method", "share"), [("k_async", 5 / 8), ("async", 1 / 8)])
def test_staleness_is_geometric(eight, method, share):
    assert eight[method].mean_staleness == pytest.approx(1 / share - 1, rel=0.02)
    expected = share * (1 - share) ** np.arange(5)
    assert eight[method].staleness[:5] == pytest.approx(expected, abs=0.005)


def test_asynchrony_gets_there_sooner_and_settles_higher(eight):
    assert eight["async"].time_to_target_s < eight["k_sync"].time_to_target_s
    assert eight["k_sync"].time_to_target_s < eight["sync"].time_to_target_s
    assert eight["async"].final_error_interval[0] > eight["sync"].final_error_interval[1]


def test_the_error_floor_is_the_closed_form():
    result = methods(workers=4, k=2, learning_rate=0.5, gradient_noise=1, steps=100, draws=600)
    curvature = np.geomspace(0.1, 1, 8)
    floor = np.sum(0.5 / (2 - 0.5 * curvature)) / curvature.sum()
    assert result["sync"].final_error == pytest.approx(floor / 4, rel=0.06)
    assert result["k_sync"].final_error == pytest.approx(floor / 2, rel=0.06)


def test_k_sync_leaves_a_slow_worker_behind():
    result = methods(workers=4, k=3, fixed_ms=100, random_ms=0, slow_workers=1, slow_speed=0.5)
    assert (result["sync"].update_s, result["k_sync"].update_s) == pytest.approx((0.2, 0.1))
    assert result["k_sync"].discarded_fraction == pytest.approx(0.25)


def test_stale_gradients_diverge_at_a_rate_that_fresh_ones_bear():
    result = methods(workers=16, learning_rate=1, gradient_noise=0.1)
    assert result["sync"].final_error < 0.01
    assert result["async"].final_error > 1e6
