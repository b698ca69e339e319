"""A benchmark job, and the random choices that both sets of jobs make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from laggard.simulate.synthetic.run import Simulation
from laggard.simulate.synthetic.spec import Fault, Job, Noise, Recording

T = TypeVar("T")
Random = np.random.Generator


@dataclass(frozen=True)
class Case:
    """`job.faults` have provisional sizes until `sized` fits them to `costs`."""

    name: str
    scenario: str
    layout: str
    job: Job
    recording: Recording
    # None keeps a fault's size.
    costs: tuple[float | None, ...]
    # The faults only tempt a wrong answer: nobody may be blamed, and they need not be found.
    decoy: bool = False

    def sized(self) -> Job:
        pairs = zip(self.job.faults, self.costs, strict=True)
        faults = [fault if cost is None else _fit(self.job, fault, cost) for fault, cost in pairs]
        return replace(self.job, faults=faults)


def pick(random: Random, choices: Sequence[T]) -> T:
    return choices[int(random.integers(len(choices)))]


def weighted(random: Random, weights: dict[T, int]) -> T:
    shares = np.array(list(weights.values())) / sum(weights.values())
    return list(weights)[random.choice(len(weights), p=shares)]


def draw_noise(random: Random) -> Noise:
    return Noise(
        jitter=random.uniform(0.003, 0.015),
        gpu_spread=random.uniform(0.01, 0.02),
        drift=random.uniform(0, 0.005),
        slow_first_step=random.uniform(0.3, 2) if random.random() < 0.3 else 0.0,
        # The high value is a decoy: whoever waits longest has the slowest kernels.
        overlap_slowdown=0.3 if random.random() < 0.2 else random.uniform(0, 0.1),
    )


def _fit(job: Job, fault: Fault, cost: float) -> Fault:
    """The fault at a size that, alone, costs roughly `cost`. Its true cost is measured later."""
    healthy = Simulation(replace(job, faults=[])).time_with([])
    largest = 1.0 if fault.cause in ("sequence_imbalance", "packed_sequences") else 200.0
    for _ in range(3):
        simulation = Simulation(replace(job, faults=[fault]))
        extra = max(simulation.time_with(simulation.faults) / healthy - 1, 1e-6)
        change = float(np.clip((cost / (1 - cost) / extra) ** 0.8, 0.25, 3))
        fault = replace(fault, size=round(min(fault.size * change, largest), 4))
    return fault
