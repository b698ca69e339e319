"""Runs SGD that goes on after K of P workers, on a quadratic, against the clock."""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

Floats = NDArray[np.float64]


class Training(NamedTuple):
    """The loss is the sum of curvature * w**2 / 2, from w = 1."""

    # By worker: a gradient takes `fixed` plus an exponential time with mean `random`.
    fixed: Floats
    random: Floats
    curvature: Floats
    gradient_noise: float
    learning_rate: float
    # When to record the loss. The run ends with the first update after the last.
    times: Floats


@kernel
def _update(
    training: Training, weights: Floats, seen: Floats, k: int, random: np.random.Generator
) -> None:
    """Apply the mean of k noisy gradients, taken at weights whose mean is `seen`."""
    for i in range(len(weights)):
        noise = training.gradient_noise / np.sqrt(k) * random.standard_normal()
        weights[i] -= training.learning_rate * (training.curvature[i] * seen[i] + noise)


@kernel
def _record(training: Training, weights: Floats, now: float, losses: Floats, done: int) -> int:
    while done < len(losses) and training.times[done] < now:
        losses[done] = 0.5 * np.sum(training.curvature * weights * weights)
        done += 1
    return done


@kernel
def run_cancelling(
    training: Training, k: int, random: np.random.Generator, losses: Floats
) -> tuple[int, float, float]:
    """K-sync: all start over at each update. Gives updates, time and the share of work lost."""
    workers = len(training.fixed)
    weights, took = np.ones(len(training.curvature)), np.empty(workers)
    now = busy = discarded = 0.0
    updates = done = 0
    while done < len(losses):
        for worker in range(workers):
            took[worker] = training.fixed[worker] + training.random[worker] * random.exponential()
        step = took.max() if k == workers else np.partition(took, k - 1)[k - 1]
        for worker in range(workers):
            busy += min(took[worker], step)
        discarded += (workers - k) * step
        now += step
        done = _record(training, weights, now, losses, done)
        _update(training, weights, weights, k, random)
        updates += 1
    return updates, now, discarded / busy


@kernel
def run_continuing(
    training: Training,
    k: int,
    random: np.random.Generator,
    losses: Floats,
    staleness: NDArray[np.int64],
) -> tuple[int, float, float]:
    """K-async: late workers carry on. Counts gradients by age; gives updates, time and mean age."""
    workers, size = len(training.fixed), len(training.curvature)
    weights, seen, read = np.ones(size), np.empty(size), np.ones((workers, size))
    version, arrived = np.zeros(workers, np.int64), np.empty(k, np.int64)
    due = [
        (training.fixed[w] + training.random[w] * random.exponential(), w) for w in range(workers)
    ]
    heapq.heapify(due)
    now, updates, done, ages = 0.0, 0, 0, 0
    while done < len(losses):
        seen[:] = 0.0
        for place in range(k):
            now, worker = heapq.heappop(due)
            arrived[place] = worker
            ages += updates - version[worker]
            staleness[min(updates - version[worker], len(staleness) - 1)] += 1
            for i in range(size):
                seen[i] += read[worker, i] / k
        done = _record(training, weights, now, losses, done)
        _update(training, weights, seen, k, random)
        updates += 1
        for sender in arrived:
            for i in range(size):
                read[sender, i] = weights[i]
            version[sender] = updates
            took = training.fixed[sender] + training.random[sender] * random.exponential()
            heapq.heappush(due, (now + took, int(sender)))
    return updates, now, ages / (updates * k)
