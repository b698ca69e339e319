import numpy as np
import pytest

from laggard.analysis.series.change_points import find_change_points

STEADY = {
    "plain": lambda rng, n: rng.normal(1, 0.02, n),
    "heavy tails": lambda rng, n: 1 + 0.02 * rng.standard_t(2, n),
    "spikes": lambda rng, n: rng.normal(1, 0.02, n) + 2 * (rng.random(n) < 0.03),
    "checkpoints": lambda rng, n: rng.normal(1, 0.02, n) + (np.arange(n) % 25 == 0),
    "drift": lambda rng, n: rng.normal(1, 0.005, n) + np.linspace(0, 0.3, n),
    "slow start": lambda rng, n: rng.normal(1, 0.02, n) + 40 * (np.arange(n) < 2),
    "constant": lambda rng, n: np.ones(n),
}


@pytest.mark.parametrize("kind", STEADY)
@pytest.mark.parametrize("length", [30, 200, 3000])
def test_a_steady_series_has_none(kind, length):
    assert find_change_points(STEADY[kind](np.random.default_rng(1), length)) == []


@pytest.mark.parametrize("kind", STEADY)
@pytest.mark.parametrize(("start", "stop"), [(121, 300), (82, 94), (288, 300), (33, 212)])
def test_a_slow_stretch_is_found_to_the_step(kind, start, stop):
    series = STEADY[kind](np.random.default_rng(2), 300)
    series[start:stop] += 0.3
    assert find_change_points(series) == ([start] if stop == 300 else [start, stop])


def test_a_recent_change_in_a_long_run():
    series = STEADY["spikes"](np.random.default_rng(3), 1_000_000)
    series[999_950:] *= 1.25
    assert find_change_points(series) == [999_950]


def test_missing_samples_keep_their_places():
    series = np.repeat([1.0, np.nan, 1.0, 2.0], [20, 7, 20, 20])
    assert find_change_points(series) == [47]


@pytest.mark.parametrize("series", [[], [1.0], [np.nan] * 50, [1.0] * 99 + [1.01] * 99, [0.0] * 50])
def test_too_little_data_or_too_small_a_shift(series):
    assert find_change_points(np.array(series)) == []
