"""What the models share: seeded draws, and a mean with its interval."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.simulation.draws import normal_maxima
from laggard.limits import MAX_RANK
from laggard.simulate.checks import whole, within

Floats = NDArray[np.float64]
Interval = tuple[float, float]

MAX_DRAWS = 10**7
# The longest time that any parameter may give: a day.
MAX_MS = 86_400_000


class Mean(NamedTuple):
    """A mean over independent draws, and its 95% confidence interval."""

    value: float
    interval: Interval

    def dividing(self, numerator: float) -> "Mean":
        low, high = self.interval
        highest = numerator / low if low > 0 else np.inf
        return Mean(numerator / self.value, (numerator / high, highest))


def mean_of(draws: Floats) -> Mean:
    mean, freedom = float(np.mean(draws)), len(draws) - 1
    # Student's t to within 2% from four draws on.
    margin = (1.96 + 2.37 / freedom + 3.9 / freedom**2) * float(np.std(draws, ddof=1))
    margin /= len(draws) ** 0.5
    return Mean(mean, (mean - margin, mean + margin))


def seeded(seed: int, *purpose: int) -> np.random.Generator:
    whole(0, 2**62, seed=seed)
    return np.random.default_rng([seed, *purpose])


def check_cluster(gpus: int, slow_gpus: int, slow_speed: float) -> None:
    whole(1, MAX_RANK + 1, gpus=gpus)
    whole(0, gpus, slow_gpus=slow_gpus)
    within(0.001, 1, slow_speed=slow_speed)


def longest(
    counts: NDArray[np.int64], nominal: float, variability: float, random: np.random.Generator
) -> Floats:
    """For each count, the longest of that many normally varying times; -inf of none."""
    maxima = normal_maxima(counts, 1 - random.random(len(counts)))
    some = counts > 0
    factor = np.maximum(0, 1 + variability * np.where(some, maxima, 0))
    return np.where(some, nominal * factor, -np.inf)


def binomial_chances(trials: int, chance: float) -> Floats:
    """The chance of 0, 1, ..., `trials` successes."""
    counts = np.arange(trials + 1)
    if chance in (0, 1):
        return np.asarray(counts == trials * chance, np.float64)
    ways = np.concatenate([[0], np.cumsum(np.log(counts[:0:-1] / counts[1:]))])
    chances = np.exp(ways + counts * np.log(chance) + counts[::-1] * np.log1p(-chance))
    return np.asarray(chances / chances.sum())
