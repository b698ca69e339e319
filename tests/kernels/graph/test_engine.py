import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.kernels.graph.replay import (
    CycleError,
    Taps,
    build_dag,
    critical_nodes,
    finish_times,
    replay_mixtures,
)

seeds = st.integers(0, 2**32)
quick = settings(max_examples=40, deadline=None, derandomize=True)


def random_graph(seed):
    random = np.random.default_rng(seed)
    nodes = int(random.integers(1, 40))
    ends = np.sort(random.integers(0, nodes, (3 * nodes, 2)), axis=1)
    source, target = random.permutation(nodes)[ends[ends[:, 0] < ends[:, 1]]].T
    return random, nodes, source, target, random.integers(-2, 5, len(source)).astype(float)


def slow_finish(source, target, lag, duration):
    finish = np.zeros(len(duration))
    for _ in duration:
        for node in range(len(duration)):
            ready = [
                finish[s] + g for s, t, g in zip(source, target, lag, strict=True) if t == node
            ]
            finish[node] = max([0, *ready]) + duration[node]
    return finish


@quick
@given(seeds)
def test_nodes_end_when_a_plain_loop_says(seed):
    random, nodes, source, target, lag = random_graph(seed)
    duration = random.integers(0, 9, nodes).astype(float)
    found = finish_times(build_dag(nodes, source, target, lag), duration)
    assert found.tolist() == slow_finish(source, target, lag, duration).tolist()


@quick
@given(seeds)
def test_scenarios_replayed_together_equal_those_replayed_alone(seed):
    random, nodes, source, target, lag = random_graph(seed)
    dag = build_dag(nodes, source, target, lag)
    base, other, weight = random.integers(0, 9, (3, nodes)).astype(float)
    label, slot = random.integers(0, 5, nodes, np.int32), random.integers(-1, 2, nodes, np.int32)
    chosen = random.random((70, 5)) < 0.5

    found = replay_mixtures(dag, Taps(slot, weight, 2), base, other, label, chosen)

    finish = finish_times(dag, np.where(chosen[:, label], other, base).T.copy()).T
    expected = np.stack([(finish * weight)[:, slot == tap].sum(axis=1) for tap in (0, 1)], axis=1)
    assert found.tolist() == expected.tolist()


def test_the_critical_path_takes_the_longer_branch():
    dag = build_dag(4, [0, 0, 1, 2], [1, 2, 3, 3])
    finish = finish_times(dag, np.array([1.0, 2, 5, 1]))
    assert critical_nodes(dag, finish, 3).tolist() == [0, 2, 3]


def test_a_cycle_is_refused():
    with pytest.raises(CycleError):
        build_dag(3, [0, 1, 2], [1, 2, 1])
