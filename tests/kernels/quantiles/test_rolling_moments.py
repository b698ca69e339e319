import statistics

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from laggard.kernels import rolling_moments
from support.kernel_references import DTYPES, samples

NAN = np.nan


def exact_moments(row, window):
    for step in range(len(row)):
        held = [value for value in row[max(0, step + 1 - window) : step + 1] if value == value]
        mean = statistics.mean(held) if held else NAN
        yield float(mean), float(statistics.variance(held)) if len(held) > 1 else NAN


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", ["holes", "outage", "constant"])
@pytest.mark.parametrize("window", [1, 2, 13, 500])
def test_agrees_with_exact_arithmetic(dtype, pattern, window):
    x = samples(pattern, (2, 60), dtype)
    expected = [list(exact_moments(row, window)) for row in x.tolist()]
    assert_allclose(np.stack(rolling_moments(x, window, offset=5), axis=-1), expected, rtol=1e-9)


def test_an_outlier_leaves_nothing_behind():
    mean, variance = rolling_moments([1, 1e300, np.inf, 1, 2, 3, 4], 3)
    assert mean[2:].tolist() == [np.inf, np.inf, np.inf, 2, 3]
    assert variance[5:].tolist() == [1, 1]


def test_large_integers_keep_their_variance():
    assert rolling_moments(2**62 + np.arange(9), 3).variance[2:].tolist() == [1] * 7


@pytest.mark.parametrize("cut", [1, 17, 40, 93])
def test_a_piece_gives_the_same_bits_as_the_whole(cut):
    x = samples("holes", (3, 200), "float64")
    whole, piece = rolling_moments(x, 20), rolling_moments(x[:, cut:], 20, offset=cut)
    assert_array_equal(np.array(piece)[..., 19:], np.array(whole)[..., cut + 19 :])


def test_empty_input():
    assert rolling_moments(np.empty((2, 0)), 5).mean.shape == (2, 0)
