import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

from laggard.errors import UsageError
from laggard.kernels import rolling_quantiles
from support import kernel_references as reference
from support.kernel_references import DTYPES, PATTERNS, samples

LEVELS = (0, 0.01, 0.37, 0.5, 0.95, 0.99, 1)
NAN, INF = np.nan, np.inf


def by_sorting(x, window, levels):
    """The reference again, sorting every window at once so that it can serve long rows."""
    padded = np.concatenate([np.full(window - 1, NAN), x.astype(np.float64)])
    ordered = np.sort(sliding_window_view(padded, window), axis=1)
    last = (~np.isnan(ordered)).sum(axis=1) - 1
    steps, position = np.arange(len(x)), np.multiply.outer(levels, last.clip(0))
    low, high = (ordered[steps, side(position).astype(int)] for side in (np.floor, np.ceil))
    part = position % 1
    out = np.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))
    return out.astype(np.float32 if x.dtype == np.float32 else np.float64)


def test_windows_are_short_at_the_start_and_skip_nan():
    result = rolling_quantiles([4, 2, NAN, 8, NAN, NAN, NAN, 1], 3, (0, 0.5))
    assert_array_equal(result, [[4, 2, 2, 2, 8, 8, NAN, 1], [4, 3, 3, 5, 8, 8, NAN, 1]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [1, 2, 9, 70, 500])
def test_every_bit_agrees_with_numpy(dtype, window):
    x = samples("holes", (2, 200), dtype)
    expected = reference.rolling_quantiles(x, window, LEVELS)
    assert_array_equal(rolling_quantiles(x, window, LEVELS), expected, strict=True)
    assert_array_equal(by_sorting(x[0], window, LEVELS), expected[:, 0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_long_rows_of_every_pattern(dtype, pattern):
    for window in (3, 16, 33, 65, 150, 700):
        x = samples(pattern, (2500 + window % 7,), dtype, seed=window)
        assert_array_equal(rolling_quantiles(x, window, LEVELS), by_sorting(x, window, LEVELS))


@pytest.mark.parametrize("pattern", ["drifting", "outage", "tied"])
@pytest.mark.parametrize("window", [5, 90, 20_000])
def test_one_row_cut_between_threads(monkeypatch, pattern, window):
    x = samples(pattern, (200_003,), "float32")
    monkeypatch.setenv("LAGGARD_THREADS", "1")
    whole = rolling_quantiles(x, window)
    monkeypatch.setenv("LAGGARD_THREADS", "3")
    assert_array_equal(rolling_quantiles(x, window), whole)
    held = x[150_001 - window : 150_001].astype(np.float64)
    assert_array_equal(whole[:, 150_000], np.float32(np.nanquantile(held, (0.5, 0.95, 0.99))))


@pytest.mark.parametrize("window", [6, 100])
def test_many_rows_between_threads(monkeypatch, window):
    monkeypatch.setenv("LAGGARD_THREADS", "3")
    x = samples("holes", (400, 300), "float64")
    result = rolling_quantiles(x, window, LEVELS)
    for row in (0, 199, 200, 399):
        assert_array_equal(result[:, row], by_sorting(x[row], window, LEVELS))


def test_infinities_are_samples():
    result = rolling_quantiles([1, INF, INF, -INF, 2], 2, (0, 0.5, 1))
    expected = [[1, 1, INF, -INF, -INF], [1, INF, INF, NAN, -INF], [1, INF, INF, INF, 2]]
    assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [5, 201])
def test_the_extremes_of_each_dtype(dtype, window):
    pool = [-(2**63), -1, 0, 5, 2**63 - 1] if dtype == "int64" else [-INF, -1, 0, 5, INF]
    x = np.random.default_rng(1).choice(np.array(pool, dtype), 900)
    ordered = np.sort(sliding_window_view(x, window), axis=1)
    result = rolling_quantiles(x, window, (0, 0.25, 0.5, 0.75, 1))[:, window - 1 :]
    assert_array_equal(result, ordered[:, :: window // 4].T.astype(result.dtype))


def test_distances_beyond_the_dtype_do_not_overflow():
    assert rolling_quantiles(np.array([-(2**63), 2**63 - 1]), 2, 0.75)[1] == 2.0**62
    assert rolling_quantiles([-1.5e308, 1.5e308], 2, 0.5)[1] == 0


def test_shapes_and_layouts():
    x = samples("noise", (2, 3, 40), "float64")
    expected = reference.rolling_quantiles(x, 6, (0.5, 0.95, 0.99))
    for same in (x, np.asfortranarray(x), np.repeat(x, 2, axis=-1)[..., ::2], x.astype(">f8")):
        assert_array_equal(rolling_quantiles(same, 6), expected)
    assert_array_equal(rolling_quantiles(x, 6, 0.95), expected[1])
    assert_array_equal(rolling_quantiles(x, 10**30), rolling_quantiles(x, 40))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 5)])
def test_empty_input(shape):
    assert rolling_quantiles(np.empty(shape), 4).shape == (3, *shape)


def test_masked_samples_are_missing():
    x = np.ma.array([1, 100, 3], mask=[False, True, False])
    assert_array_equal(rolling_quantiles(x, 3, 1), [1, 1, 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], 0), "window"),
        (([1.0], 2.5), "window"),
        (([1.0], True), "window"),
        (([1.0], 2, (50, 99)), "from 0 to 1"),
        (([1.0], 2, NAN), "from 0 to 1"),
        (([1.0], 2, "p99"), "from 0 to 1"),
        ((1.0, 2), "dimension"),
        ((["a"], 2), "float32, float64 or int64"),
        (([1j], 2), "float32, float64 or int64"),
        (([[1], [1, 2]], 2), "NumPy or CuPy array"),
        ((np.array([2**63], np.uint64), 2), "too large"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        rolling_quantiles(*arguments)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sorted_stretches_broken_by_any_other_kind(dtype):
    rng = np.random.default_rng(0)
    kinds = rng.choice(["rising", "falling", "rising", "falling", *PATTERNS], 16)
    x = np.concatenate([samples(kind, (rng.integers(1, 400),), dtype) for kind in kinds])
    for values in (x, np.repeat(x[::3], 3)):
        result = rolling_quantiles(values, 70, (0, 0.5, 0.97, 1))
        assert_array_equal(result, reference.rolling_quantiles(values, 70, (0, 0.5, 0.97, 1)))
