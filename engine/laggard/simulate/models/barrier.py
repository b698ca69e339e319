"""Synchronous data parallelism: step = load + max(compute / speed) + all-reduce."""

from dataclasses import dataclass

import numpy as np

from laggard.result import Result
from laggard.simulate.checks import at_least, whole, within
from laggard.simulate.models.sampling import (
    MAX_DRAWS,
    MAX_MS,
    Interval,
    Mean,
    check_cluster,
    longest,
    mean_of,
    seeded,
)

_DAYS_A_MONTH = 30
_TIMELINE_GPUS = 12
_CURVE_POWERS = 15
_CURVE_STEPS = 2_000


@dataclass(frozen=True, kw_only=True)
class GpuStep(Result):
    """One GPU's part in one step, in the order it happens."""

    gpu: int
    slow: bool
    load_s: float
    compute_s: float
    wait_s: float
    allreduce_s: float


@dataclass(frozen=True, kw_only=True)
class SizePoint(Result):
    """The same job, with as many slow GPUs, on a cluster of another size."""

    gpus: int
    efficiency: float
    efficiency_interval: Interval
    lost_gpu_hours_per_day: float


@dataclass(frozen=True, kw_only=True)
class BarrierResult(Result):
    """Means over `steps` draws, with 95% intervals."""

    gpus: int
    slow_gpus: int
    steps: int
    step_s: float
    step_interval_s: Interval
    ideal_step_s: float
    efficiency: float
    efficiency_interval: Interval
    # Nominal compute over the step.
    useful_compute: float
    # What a GPU monitor shows, to which waiting and the all-reduce are busy time.
    reported_utilization: float
    lost_gpu_hours_per_day: float
    lost_gpu_hours_per_month: float
    lost_cost_per_day: float | None
    lost_cost_per_month: float | None
    # One step on up to twelve GPUs, the slowest among them.
    timeline: list[GpuStep]
    curve: list[SizePoint]


def barrier(
    *,
    gpus: int = 64,
    slow_gpus: int = 1,
    slow_speed: float = 0.7,
    load_ms: float = 50.0,
    compute_ms: float = 300.0,
    allreduce_ms: float = 60.0,
    variability: float = 0.0,
    price: float | None = None,
    steps: int = 10_000,
    seed: int = 0,
) -> BarrierResult:
    """What slow GPUs and noise cost when every step waits for the last GPU.

    `variability` is the standard deviation of compute time over its mean, and `price` the cost of
    a GPU-hour.
    """
    check_cluster(gpus, slow_gpus, slow_speed)
    within(0, MAX_MS, load_ms=load_ms, allreduce_ms=allreduce_ms)
    within(0.001, MAX_MS, compute_ms=compute_ms)
    within(0, 1, variability=variability)
    whole(2, MAX_DRAWS, steps=steps)
    at_least(0, price=price or 0)
    model = _Model(
        slow_gpus,
        slow_speed,
        load_ms / 1e3,
        compute_ms / 1e3,
        allreduce_ms / 1e3,
        variability,
        seed,
    )
    step = model.step(gpus, steps)
    point = model.point(gpus, step)
    lost = point.lost_gpu_hours_per_day
    sizes = {2**power for power in range(_CURVE_POWERS)} - {gpus}
    curve = [
        model.point(size, model.step(size, _CURVE_STEPS)) for size in sizes if size >= slow_gpus
    ]
    return BarrierResult(
        gpus=gpus,
        slow_gpus=slow_gpus,
        steps=steps,
        step_s=step.value,
        step_interval_s=step.interval,
        ideal_step_s=model.ideal_s,
        efficiency=point.efficiency,
        efficiency_interval=point.efficiency_interval,
        useful_compute=model.compute_s / step.value,
        reported_utilization=1 - model.load_s / step.value,
        lost_gpu_hours_per_day=lost,
        lost_gpu_hours_per_month=lost * _DAYS_A_MONTH,
        lost_cost_per_day=None if price is None else lost * price,
        lost_cost_per_month=None if price is None else lost * price * _DAYS_A_MONTH,
        timeline=model.timeline(gpus),
        curve=sorted([point, *curve], key=lambda each: each.gpus),
    )


@dataclass(frozen=True)
class _Model:
    slow_gpus: int
    slow_speed: float
    load_s: float
    compute_s: float
    allreduce_s: float
    variability: float
    seed: int

    @property
    def ideal_s(self) -> float:
        return self.load_s + self.compute_s + self.allreduce_s

    def step(self, gpus: int, steps: int) -> Mean:
        random = seeded(self.seed)
        healthy, slow = (
            longest(np.full(steps, count), self.compute_s / speed, self.variability, random)
            for count, speed in ((gpus - self.slow_gpus, 1), (self.slow_gpus, self.slow_speed))
        )
        return mean_of(self.load_s + np.maximum(healthy, slow) + self.allreduce_s)

    def point(self, gpus: int, step: Mean) -> SizePoint:
        efficiency = step.dividing(self.ideal_s)
        return SizePoint(
            gpus=gpus,
            efficiency=efficiency.value,
            efficiency_interval=efficiency.interval,
            lost_gpu_hours_per_day=max(0.0, round(1 - efficiency.value, 12)) * gpus * 24,
        )

    def timeline(self, gpus: int) -> list[GpuStep]:
        """The slow GPUs are the last ones."""
        noise = seeded(self.seed, 1).standard_normal(gpus)
        compute = self.compute_s * np.maximum(0, 1 + self.variability * noise)
        first_slow = gpus - self.slow_gpus
        compute[first_slow:] /= self.slow_speed
        slowest = int(compute.argmax())
        shown = np.linspace(0, gpus - 1, _TIMELINE_GPUS - 1).round().astype(int).tolist()
        return [
            GpuStep(
                gpu=gpu,
                slow=gpu >= first_slow,
                load_s=self.load_s,
                compute_s=float(compute[gpu]),
                wait_s=float(compute[slowest] - compute[gpu]),
                allreduce_s=self.allreduce_s,
            )
            for gpu in sorted({*shown, slowest})
        ]
