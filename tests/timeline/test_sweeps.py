import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.kernels.graph.coverage import paint, stalls, time_between
from laggard.kernels.graph.pairing import group_by_end
from laggard.kernels.spread.runs import best_runs, cells_above
from laggard.timeline.columns import group_median, group_mode, number_groups, ordinals

seeds = st.integers(0, 2**32)
quick = settings(max_examples=50, deadline=None, derandomize=True)


@quick
@given(seeds)
def test_each_moment_goes_to_the_highest_label_that_covers_it(seed):
    random = np.random.default_rng(seed)
    start, end = np.sort(random.integers(5, 60, (2, random.integers(0, 12))), axis=0)
    label = random.integers(1, 4, len(start), np.int8)
    since, until = np.sort(random.integers(0, 70, (2, 6)), axis=0)

    found = time_between(*paint(start, end, label, 4), 4, since, until)

    owner = [max(label[(start <= t) & (t < end)], default=0) for t in range(70)]
    expected = [[owner[a:b].count(n) for n in range(4)] for a, b in zip(since, until, strict=True)]
    assert found.tolist() == expected


def test_only_idle_time_that_little_work_follows_is_a_stall():
    # Idle 0-10, busy 10-50, idle 50-100, and busy for the operation's last 2.
    edges, free = np.array([0, 10, 50, 100, 102]), np.array([True, False, True, False, True])
    found = stalls(edges, free, np.array([0]), np.array([102]), 0.25)
    assert [column.tolist() for column in found] == [[0], [50], [100]]


def test_operations_group_only_if_they_overlap_end_together_and_differ_in_rank():
    rank, start, end = np.array([[0, 1, 0, 1, 2], [0, 5, 6, 30, 0], [10, 10, 11, 40, 90]])
    found = group_by_end(np.zeros(5, np.int64), rank, start, end, np.full(5, 3), 0)
    assert found.tolist() == [0, 0, 1, 2, 3]


@quick
@given(seeds)
def test_the_best_run_is_the_best_of_all_runs(seed):
    random = np.random.default_rng(seed)
    values = random.integers(-6, 9, (12, 3)).astype(float)
    values[random.random(values.shape) < 0.1] = np.nan
    baseline = random.integers(0, 3, 12).astype(float)

    best, first, last = best_runs(values, baseline, np.full(3, 2.0), np.full(3, 5.0))

    gain = np.nan_to_num(np.clip(values - baseline[:, None], -2, 5) - 2)
    for column in range(3):
        sums = [gain[a:b, column].sum() for a in range(12) for b in range(a, 13)]
        assert best[column] == max(sums)
        assert not best[column] or gain[first[column] : last[column] + 1, column].sum() == max(sums)
    assert np.array_equal(cells_above(values, baseline), np.nonzero(values > baseline[:, None]))


@quick
@given(seeds)
def test_grouping_agrees_with_plain_python(seed):
    random = np.random.default_rng(seed)
    keys = random.integers(-2, 3, (3, 40)) * np.array([[1], [10**17], [10**9]])
    values = random.integers(0, 4, 40)

    group, groups = number_groups(*keys)

    rows = [tuple(row) for row in keys.T]
    assert group.tolist() == [sorted(set(rows)).index(row) for row in rows]
    assert ordinals(group).tolist() == [rows[:index].count(row) for index, row in enumerate(rows)]
    members = [values[group == number].tolist() for number in range(groups)]
    assert group_median(group, values, groups).tolist() == [np.median(own) for own in members]
    modes = [max(own, key=lambda value, own=own: (own.count(value), value)) for own in members]
    assert group_mode(group, values, groups).tolist() == modes
