"""How soon `laggard watch` flags a slowdown, and how often it cries wolf, on simulated runs.

Steps are 10% loading, 80% compute and 10% transfer. Compute has heavy-tailed noise, ranks that
differ by 1%, a slow common drift, rare long stalls and a slow first step; there are checkpoints.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import polars as pl

from benchmarks.harness import Figure, Setting, benchmark
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN, Condition
from laggard.operations.watch.slowdown import Trend, follow
from laggard.operations.watch.steps import Progress, StepJoiner

NOISES = (0.01, 0.03, 0.05)


def _run(
    seed: int, ranks: int, steps: int, noise: float, onset: int, culprit: int | None
) -> list[Condition]:
    """From `onset`, a rank's compute or else the transfer grows by a tenth of the healthy step."""
    random = np.random.default_rng(seed)
    drift = 1 + 0.015 * np.sin(np.arange(steps) / 300 + random.uniform(0, 7))
    compute = 0.8 * drift[:, None] * random.normal(1, 0.01, ranks)
    compute *= 1 + noise * random.standard_t(4, (steps, ranks)).clip(-6) / 2**0.5
    compute += (random.random((steps, ranks)) < 0.02 / ranks) * random.exponential(1, (steps, 1))
    compute[0] *= 20
    saving = (np.arange(steps) % 500 == 499) * 30.0
    transfer = np.full(steps, 0.1)
    extra = 0.1 * (np.median(compute.max(axis=1)) + 0.2)
    (transfer if culprit is None else compute[:, culprit])[onset:] += extra
    work = 0.1 + compute + saving[:, None]
    total = np.repeat(work.max(axis=1) + transfer, ranks)
    times = {
        "step_ns": total,
        "comm_ns": total - work.ravel(),
        "checkpoint_ns": saving.repeat(ranks),
    }
    rows = pl.DataFrame(
        {"step": np.arange(steps).repeat(ranks), "rank": np.tile(np.arange(ranks), steps)}
        | {name: (seconds * 1e9).astype(np.int64) for name, seconds in times.items()}
    )
    trend, blocks = Trend(), StepJoiner(Progress()).add(rows)
    return [change for block in blocks for change in follow(trend, block, DEFAULT_SLOWDOWN)]


def _settings(setting: Setting, repeats: int) -> Iterator[tuple[int, tuple[int, float, int]]]:
    sizes = setting.size((2, 8, 64, 512), quick=(8,))
    return enumerate(itertools.product(sizes, NOISES, range(setting.size(repeats, quick=1))), 1000)


@benchmark
def detection(setting: Setting) -> Iterator[Figure]:
    for name, culprit in (("one rank", 1), ("every transfer", None)):
        delays, runs = [], 0
        for seed, (ranks, noise, _) in _settings(setting, 10):
            onset, runs = 100 + seed % 10, runs + 1
            changes = _run(seed, ranks, onset + 60, noise, onset, culprit)
            expected = ("slow", []) if culprit is None else ("straggling", [culprit])
            if changes and (changes[0].state, changes[0].ranks) == expected:
                delays.append((changes[0].step or 0) + 1 - onset)
        on_time = sum(0 < delay <= 50 for delay in delays) / runs
        title = f"{name} slower by 10% of a step, {runs} runs"
        yield Figure(f"{title}: rightly flagged within 50 steps", 100 * on_time, "%", at_least=95)
        yield Figure(f"{title}: median delay", float(np.median(delays)), "steps")


@benchmark
def false_alarms(setting: Setting) -> Iterator[Figure]:
    steps, alarms, runs = setting.size(3000, quick=200), 0, 0
    for seed, (ranks, noise, _) in _settings(setting, 3):
        changes = _run(seed, ranks, steps, noise, steps, None)
        alarms, runs = alarms + sum(change.state != "healthy" for change in changes), runs + 1
    yield Figure(f"false alarms in {runs} healthy runs of {steps:,} steps", alarms, at_most=1)
