"""Hierarchical SGD: small groups average their models often, and the world rarely."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.simulation import averaging
from laggard.kernels.threads import run_parallel
from laggard.result import Result
from laggard.simulate.checks import require, whole, within
from laggard.simulate.models.sampling import (
    MAX_DRAWS,
    MAX_MS,
    Floats,
    Interval,
    binomial_chances,
    check_cluster,
    longest,
    mean_of,
    seeded,
)

_MAX_CYCLE = 100_000
_MIN_CYCLES = 16
_MAX_TICKS = 10**11
_TICKS_A_TASK = 2**22


@dataclass(frozen=True, kw_only=True)
class HierarchicalResult(Result):
    """Means with 95% intervals. The speed-up is in steps a second; convergence changes too."""

    gpus: int
    steps: int
    # The period in steps, to the size of the groups that average then.
    levels: dict[int, int]
    step_s: float
    step_interval_s: Interval
    synchronous_step_s: float
    synchronous_step_interval_s: Interval
    speedup: float
    speedup_interval: Interval


def hierarchical(
    *,
    gpus: int = 64,
    levels: Mapping[int, int] | None = None,
    warmup_steps: int = 0,
    compute_ms: float = 55.0,
    allreduce_ms: float = 0.0,
    stall_ms: float = 1000.0,
    stall_rate: float = 0.01,
    variability: float = 0.0,
    slow_gpus: int = 0,
    slow_speed: float = 0.7,
    steps: int = 10_000,
    seed: int = 0,
) -> HierarchicalResult:
    """Step time against synchronous SGD, when each GPU stalls in `stall_rate` of its steps.

    `levels` maps periods to group sizes, as PyTorch's HierarchicalModelAverager takes them.
    `allreduce_ms` is for all GPUs; the first `warmup_steps` are synchronous.
    """
    check_cluster(gpus, slow_gpus, slow_speed)
    within(0.001, MAX_MS, compute_ms=compute_ms)
    within(0, MAX_MS, allreduce_ms=allreduce_ms, stall_ms=stall_ms)
    within(0, 1, stall_rate=stall_rate, variability=variability)
    whole(2, MAX_DRAWS, steps=steps)
    whole(0, steps, warmup_steps=warmup_steps)
    levels = dict(sorted((levels or _default_levels(gpus)).items()))
    _check_levels(levels, gpus)
    model = _Model(
        populations=(
            (gpus - slow_gpus, compute_ms / 1e3),
            (slow_gpus, compute_ms / 1e3 / slow_speed),
        ),
        allreduce_s=allreduce_ms / 1e3,
        stall_s=stall_ms / 1e3,
        stall_rate=stall_rate,
        variability=variability,
        seed=seed,
    )
    synchronous = mean_of(model.synchronous_steps(steps))
    free = mean_of(model.averaged_steps(levels, steps - warmup_steps))
    warm = warmup_steps / steps
    step, low, high = (
        warm * together + (1 - warm) * apart
        for together, apart in zip(
            (synchronous.value, *synchronous.interval), (free.value, *free.interval), strict=True
        )
    )
    speedup = synchronous.value / step
    # The two means are independent, except for the warm-up that they share.
    errors = (mean.interval[1] / mean.value - 1 for mean in (synchronous, free))
    margin = speedup * math.hypot(*errors) * (1 - warm) * free.value / step
    return HierarchicalResult(
        gpus=gpus,
        steps=steps,
        levels=levels,
        step_s=step,
        step_interval_s=(low, high),
        synchronous_step_s=synchronous.value,
        synchronous_step_interval_s=synchronous.interval,
        speedup=speedup,
        speedup_interval=(speedup - margin, speedup + margin),
    )


def _default_levels(gpus: int) -> dict[int, int]:
    below = {2: math.gcd(gpus, 8), 4: math.gcd(gpus, 32)}
    periods = {size: period for period, size in reversed(below.items()) if 1 < size < gpus}
    return {period: size for size, period in periods.items()} | {8: gpus}


def _check_levels(levels: dict[int, int], gpus: int) -> None:
    for period, size in levels.items():
        whole(1, _MAX_CYCLE, period=period)
        whole(1, gpus, group_size=size)
        require(gpus % size == 0, f"groups of {size} do not divide {gpus} GPUs")
    sizes = list(levels.values())
    require(all(a <= b for a, b in pairwise(sizes)), "larger groups must have longer periods")
    require(sizes[-1] == gpus, f"the longest period must average all {gpus} GPUs, not {sizes[-1]}")
    require(math.lcm(*levels) <= _MAX_CYCLE, f"the periods must repeat within {_MAX_CYCLE:,} steps")


@dataclass(frozen=True)
class _Model:
    # How many GPUs take how long: the healthy ones, then the slow ones.
    populations: tuple[tuple[int, float], ...]
    allreduce_s: float
    stall_s: float
    stall_rate: float
    variability: float
    seed: int

    def synchronous_steps(self, steps: int) -> Floats:
        random, last = seeded(self.seed), np.zeros(steps)
        for count, nominal in self.populations:
            stalled = random.binomial(count, self.stall_rate, steps)
            for counts, extra in ((stalled, self.stall_s), (count - stalled, 0)):
                last = np.maximum(last, longest(counts, nominal, self.variability, random) + extra)
        return last + self.allreduce_s

    def averaged_steps(self, levels: dict[int, int], steps: int) -> Floats:
        """The mean step of each of several cycles."""
        length, tick = math.lcm(*levels), math.gcd(*levels)
        cycles, ticks = max(_MIN_CYCLES, -(-steps // length)), max(levels.values()) * length // tick
        require(ticks * cycles <= _MAX_TICKS, "too much to simulate: ask for fewer steps or GPUs")
        cycle = self._cycle(levels, length, tick)
        batch, table = max(1, _TICKS_A_TASK // ticks), averaging.normal_table()

        def run(first: int) -> Floats:
            return averaging.cycle_times(cycle, table, self.seed, first, min(batch, cycles - first))

        return np.concatenate(run_parallel(run, range(0, cycles, batch))) / length

    def _cycle(self, levels: dict[int, int], length: int, tick: int) -> averaging.Cycle:
        ends = np.arange(tick, length + 1, tick)
        sizes = np.ones(len(ends), np.int64)
        for period, size in levels.items():
            sizes[ends % period == 0] = size
        (healthy, nominal), (slow, slow_nominal) = self.populations
        unit = int(np.gcd.reduce(sizes))
        # A ring of n moves (n - 1) / n of the data twice.
        ring = (1 - 1 / sizes) / max(1 - 1 / (healthy + slow), 0.5)
        return averaging.Cycle(
            gpus=healthy + slow,
            unit=unit,
            group_units=sizes // unit,
            transfer=self.allreduce_s * ring,
            healthy=healthy,
            nominal=nominal * tick,
            slow_nominal=slow_nominal * tick,
            variability=self.variability / math.sqrt(tick),
            stall=self.stall_s,
            stall_limits=_stall_limits(tick, self.stall_rate),
        )


def _stall_limits(steps: int, rate: float) -> NDArray[np.int64]:
    at_most = np.cumsum(binomial_chances(steps, rate))
    at_most[-1] = 1
    return np.asarray(np.rint(at_most * 2**averaging.STALL_BITS), np.int64)
