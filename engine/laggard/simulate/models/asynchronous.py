"""SGD that does not wait for everyone: faster updates, for discarded or stale gradients."""

import threading
from dataclasses import dataclass

import numpy as np

from laggard.kernels.simulation import stale_sgd
from laggard.kernels.threads import run_parallel
from laggard.result import Result
from laggard.simulate.checks import require, whole, within
from laggard.simulate.models.sampling import MAX_MS, Floats, Interval, mean_of, seeded

_CURVATURE = np.geomspace(0.1, 1, 8)
_CURVE_POINTS = 60
_MAX_GRADIENTS = 2 * 10**9
# Staleness is counted up to this many times the number of workers.
_STALENESS_SPAN = 20


@dataclass(frozen=True, kw_only=True)
class SgdMethod(Result):
    """One method's means over the draws, with 95% intervals."""

    # sync, k_sync, k_async or async.
    method: str
    # Gradients in each update.
    k: int
    update_s: float
    update_interval_s: Interval
    gradients_per_s: float
    # The share of compute time spent on gradients that were cancelled.
    discarded_fraction: float
    # Updates between a worker's reading the weights and its gradient being applied.
    mean_staleness: float
    p99_staleness: int
    # The share of gradients of each staleness from 0; the last entry holds all older ones.
    staleness: list[float]
    # The loss over its first value, at each of the result's `times_s`. Infinite if it diverged.
    errors: list[float]
    final_error: float
    final_error_interval: Interval
    # When the mean error first falls to `target_error`.
    time_to_target_s: float | None


@dataclass(frozen=True, kw_only=True)
class AsyncResult(Result):
    """Four methods on one convex problem, each given the same time."""

    workers: int
    draws: int
    learning_rate: float
    target_error: float
    times_s: list[float]
    methods: list[SgdMethod]


def asynchronous(
    *,
    workers: int = 8,
    k: int | None = None,
    fixed_ms: float = 0.0,
    random_ms: float = 100.0,
    slow_workers: int = 0,
    slow_speed: float = 0.7,
    learning_rate: float | None = None,
    gradient_noise: float = 0.5,
    target_error: float = 0.05,
    steps: int = 300,
    draws: int = 20,
    seed: int = 0,
) -> AsyncResult:
    """Synchronous, K-sync, K-async and fully asynchronous SGD, for as long as `steps` sync steps.

    A gradient takes `fixed_ms` plus an exponential time with mean `random_ms`. `k` is half the
    workers by default, and the learning rate one at which no method diverges.
    """
    whole(1, 10**6, workers=workers, steps=steps)
    k = (workers + 1) // 2 if k is None else k
    learning_rate = 0.4 / workers if learning_rate is None else learning_rate
    whole(1, workers, k=k)
    whole(0, workers, slow_workers=slow_workers)
    within(0.001, 1, slow_speed=slow_speed)
    within(0, MAX_MS, fixed_ms=fixed_ms, random_ms=random_ms)
    require(fixed_ms + random_ms >= 0.001, "a gradient takes time: give fixed_ms or random_ms")
    within(0, 100, learning_rate=learning_rate, gradient_noise=gradient_noise)
    within(0, 1, target_error=target_error)
    whole(2, 100_000, draws=draws)
    slowness = np.where(np.arange(workers) < slow_workers, 1 / slow_speed, 1.0)
    fixed, random = fixed_ms / 1e3 * slowness, random_ms / 1e3 * slowness
    horizon = steps * _typical_longest(fixed, random, seed)
    require(
        draws * horizon * float(np.sum(1 / (fixed + random))) <= _MAX_GRADIENTS,
        "too many gradients to simulate: ask for fewer workers, steps or draws",
    )
    times = np.linspace(0, horizon, _CURVE_POINTS + 1)
    training = stale_sgd.Training(
        fixed, random, _CURVATURE, float(gradient_noise), float(learning_rate), times
    )
    methods = {"sync": workers, "k_sync": k, "k_async": k, "async": 1}
    return AsyncResult(
        workers=workers,
        draws=draws,
        learning_rate=learning_rate,
        target_error=target_error,
        times_s=times.tolist(),
        methods=[
            _run(method, quorum, training, target_error, draws, seed)
            for method, quorum in methods.items()
        ],
    )


def _typical_longest(fixed: Floats, random: Floats, seed: int) -> float:
    draws = seeded(seed).exponential(size=(max(4, 100_000 // len(fixed)), len(fixed)))
    return float((fixed + random * draws).max(axis=1).mean())


def _run(
    method: str, k: int, training: stale_sgd.Training, target: float, draws: int, seed: int
) -> SgdMethod:
    stale = method.endswith("async")
    losses = np.empty((draws, len(training.times)))
    ages = np.zeros(_STALENESS_SPAN * len(training.fixed) // k, np.int64)
    counting = threading.Lock()

    def run(number: int) -> tuple[int, float, float]:
        random = seeded(seed, 1, number)
        if not stale:
            return stale_sgd.run_cancelling(training, k, random, losses[number])
        own = np.zeros_like(ages)
        outcome = stale_sgd.run_continuing(training, k, random, losses[number], own)
        with counting:
            ages[:] += own
        return outcome

    updates, elapsed, waste = np.array(run_parallel(run, range(draws))).T
    update = mean_of(elapsed / updates)
    shares = np.trim_zeros(ages, "b") / ages.sum() if stale else np.ones(1)
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.where(np.isnan(losses), np.inf, losses) / (0.5 * _CURVATURE.sum())
        curve, final = errors.mean(axis=0), mean_of(errors[:, -1])
    reached = training.times[curve <= target]
    return SgdMethod(
        method=method,
        k=k,
        update_s=update.value,
        update_interval_s=update.interval,
        gradients_per_s=k / update.value,
        discarded_fraction=0.0 if stale else float(waste.mean()),
        mean_staleness=float(waste.mean()) if stale else 0.0,
        p99_staleness=int(np.searchsorted(np.cumsum(shares), 0.99)),
        staleness=shares.tolist(),
        errors=curve.tolist(),
        final_error=final.value,
        final_error_interval=final.interval,
        time_to_target_s=float(reached[0]) if len(reached) else None,
    )
