import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from laggard.errors import UsageError
from laggard.kernels import bubbles
from support import kernel_references as reference
from support.kernel_references import DTYPES, as_tuples

NAN, INF = np.nan, np.inf
ORDERS = {
    "sorted": lambda rng, n: np.arange(n),
    "nearly sorted": lambda rng, n: np.argsort(np.arange(n) + rng.normal(0, 4, n)),
    "two streams": lambda rng, n: np.r_[0:n:2, 1:n:2],
    "halves swapped": lambda rng, n: np.roll(np.arange(n), n // 2),
    "reversed": lambda rng, n: np.arange(n)[::-1],
    "shuffled": lambda rng, n: rng.permutation(n),
}


def by_sorting(start, end):
    """Sorted apart, starts and ends cross exactly where nothing is running."""
    start, end = np.sort(start[end > start]), np.sort(end[end > start])
    gap = start[1:] > end[:-1]
    return end[:-1][gap], start[1:][gap]


def assert_gaps(start, end):
    for ours, theirs in zip(bubbles(start, end)[:2], by_sorting(start, end), strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_nested_touching_and_empty_intervals():
    start, end = [30, 0, 2, 10, 25, 50], [40, 10, 4, 20, 25, 60]
    assert as_tuples(bubbles(start, end)) == [(20, 30, 0), (40, 50, 0)]
    assert as_tuples(bubbles(start, end, bounds=(-5, 45))) == [(-5, 0, 0), (20, 30, 0), (40, 45, 0)]


def test_a_group_with_no_intervals_is_all_idle():
    gaps = bubbles([1, 12], [4, 20], [0, 2], bounds=([0, 5, 10], [5, 10, 15]))
    assert as_tuples(gaps) == [(0, 1, 0), (4, 5, 0), (5, 10, 1), (10, 12, 2)]
    assert as_tuples(bubbles([], [], bounds=(2**60, 2**60 + 1))) == [(2**60, 2**60 + 1, 0)]
    assert as_tuples(bubbles([], [])) == as_tuples(bubbles([], [], [])) == []


def test_groups_may_have_any_numbers():
    start, end, groups = [0, 0, 5, 7], [1, 2, 6, 8], [10**12, -3, -3, 10**12]
    assert as_tuples(bubbles(start, end, groups)) == [(2, 5, -3), (1, 7, 10**12)]
    assert as_tuples(bubbles([0], [1], [4], bounds=(0, 2))) == [(1, 2, 4)]


def test_each_row_is_a_group_and_nan_pads_it():
    start, end = [[0, 3, NAN], [1, 2, 6]], [[1, 4, NAN], [2, 5, INF]]
    assert as_tuples(bubbles(start, end)) == [(1, 3, 0), (5, 6, 1)]
    gaps = bubbles(start, end, bounds=(0, [4.5, 9]))
    assert as_tuples(gaps) == [(1, 3, 0), (4, 4.5, 0), (0, 1, 1), (5, 6, 1)]


def test_bounds_are_never_rounded():
    assert as_tuples(bubbles([1], [2], bounds=(0.5, 2))) == [(0.5, 1, 0)]
    assert bubbles([2**60], [2**60 + 1], bounds=(0.0, 2.0**61)).start.tolist() == [0, 2**60 + 1]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(-40, 200), st.integers(0, 9), st.integers(0, 2)), max_size=150),
    st.sampled_from(DTYPES),
    st.booleans(),
)
def test_any_small_input_agrees_with_the_reference(rows, dtype, bounded):
    start, length, groups = np.array(rows, np.int64).reshape(-1, 3).T
    start, end = start.astype(dtype), (start + length).astype(dtype)
    edges = {0: (-50, 300), 1: (0, 20), 2: (7, 7), 3: (1, 2)} if bounded else None
    bounds = tuple(zip(*edges.values(), strict=True)) if bounded else None
    expected = reference.bubbles(start, end, groups, edges)
    assert as_tuples(bubbles(start, end, groups, bounds=bounds)) == expected
    assert as_tuples(bubbles(start, end)) == reference.bubbles(start, end)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("longest", [2, 25])
@pytest.mark.parametrize("oddity", [(0, 0), (0, 400), (-700, 3), (-4, 1), (30, 1)])
def test_ordered_intervals_with_an_odd_one_at_any_place(dtype, longest, oddity):
    rng, size = np.random.default_rng(longest), 270
    start = np.cumsum(rng.integers(0, 10, size)).astype(dtype)
    end = start + rng.integers(1, longest, size).astype(dtype)
    for place in range(size):
        odd_start, odd_end = start.copy(), end.copy()
        odd_start[place] += oddity[0]
        odd_end[place] = odd_start[place] + oddity[1]
        assert_gaps(odd_start, odd_end)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("longest", [8, 25, 200])
def test_many_intervals_in_any_order(monkeypatch, dtype, order, longest):
    monkeypatch.setenv("LAGGARD_THREADS", "3")
    rng, size = np.random.default_rng(longest), 310_000
    start = np.cumsum(rng.integers(0, 10, size)) + (2**60 if dtype == "int64" else -1000)
    end = start + rng.integers(0, longest, size)
    end[size // 4] = start[size // 2 + 9]  # One interval spans the threads' shares.
    rows = ORDERS[order](rng, size)
    assert_gaps(start[rows].astype(dtype), end[rows].astype(dtype))


@pytest.mark.parametrize("size", [3000, 210_000])
def test_clusters_outliers_and_extremes(size):
    rng = np.random.default_rng(size)
    clusters = rng.choice([-(2**63), 0, 2**40, 2**62], size) + rng.integers(0, size, size)
    assert_gaps(clusters, clusters + 1)
    anywhere = rng.integers(-(2**63), 2**63 - 9, size)
    assert_gaps(anywhere, anywhere + 5)
    scales = rng.choice([-1, 1], size) * 10.0 ** rng.uniform(-320, 308, size)
    end = np.nextafter(scales, INF)
    scales[::11], scales[5::13], end[7::17] = NAN, NAN, NAN
    scales[np.nanargmin(scales)] = -INF
    assert_gaps(scales, end)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(4))
def test_shuffled_intervals_of_very_different_lengths(dtype, seed):
    rng, size = np.random.default_rng(seed), 40_003
    start = rng.integers(0, 4 * 10**6, size)
    end = start + np.minimum(rng.pareto(1.2, size) * 50 * (1 + seed), 10**5).astype(int)
    start, end = start.astype(dtype), end.astype(dtype)
    if dtype != "int64":
        start[::50], end[1::50] = NAN, NAN
        start[start < 300], end[end > 4 * 10**6] = -INF, INF
    assert_gaps(start, end)
    gaps = bubbles(start, end, bounds=(-1, 5 * 10**6))
    assert len(gaps.start) == len(by_sorting(start, end)[0]) + 2 * (dtype == "int64")


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("group_count", [2, 700])
def test_many_grouped_intervals(monkeypatch, in_order, group_count):
    monkeypatch.setenv("LAGGARD_THREADS", "3")
    rng, size = np.random.default_rng(0), 300_000
    groups, start = rng.integers(0, group_count, size), rng.integers(0, 10**6, size)
    groups = np.sort(groups) if in_order else groups
    end = start + rng.integers(0, 5 * group_count, size)
    gaps = bubbles(start, end, groups)
    # Laid end to end, the groups are one series.
    idle_from, idle_until = by_sorting(start + groups * 10**8, end + groups * 10**8)
    within = idle_from // 10**8 == idle_until // 10**8
    assert_array_equal(gaps.start + gaps.group * 10**8, idle_from[within])
    assert_array_equal(gaps.end + gaps.group * 10**8, idle_until[within])


@pytest.mark.parametrize("order", ["sorted", "shuffled"])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("length", [1, 30])
def test_an_interval_that_ends_before_it_starts_is_named(order, grouped, length):
    start = 3 * ORDERS[order](np.random.default_rng(0), 60_000)
    end = start + length
    end[50_000] = start[50_000] - 1
    with pytest.raises(UsageError, match="interval 50000 ends at"):
        bubbles(start, end, start % 2 if grouped else None)


@pytest.mark.parametrize(
    ("arguments", "bounds", "message"),
    [
        (([1, 2], [3]), None, "one shape"),
        (([1], [3], [0.5]), None, "one integer for each"),
        (([1], [3], [0, 1]), None, "one integer for each"),
        (([[1]], [[3]], [[0]]), None, "each row"),
        (([1], [3], [2]), ([0, 0], [5, 5]), "groups 0 to 1"),
        (([1], [3]), ([0, 0], [5, 5]), "one per group"),
        (([1], [3]), (5, 0), "no later"),
        (([1], [3]), (0, INF), "finite"),
        (([1], [3]), 5, "a pair"),
    ],
)
def test_bad_arguments(arguments, bounds, message):
    with pytest.raises(UsageError, match=message):
        bubbles(*arguments, bounds=bounds)
