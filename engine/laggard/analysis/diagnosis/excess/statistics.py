"""Robust estimates of level and noise, and the chance that noise explains what was seen."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.replay.profile import column_medians, median, robust_sigma
from laggard.kernels.chunk import Chunk
from laggard.timeline.columns import Floats

_SAMPLED_CELLS = 2**15
_SAMPLED_RANKS = 32


@dataclass(frozen=True)
class Peers:
    """The times of ranks that should take equally long: [step, rank], NaN where unknown."""

    values: Floats

    @cached_property
    def scans(self) -> Chunk:
        """The kernels that read all the values, which share one copy of them on a GPU."""
        return Chunk(self.values, ["skew", "best_runs", "cells_above"])

    @property
    def typical(self) -> Floats:
        """Each step's median. Among few ranks it is the lower one, as half may well be slow."""
        return self._middle_and_top[0]

    @property
    def highest(self) -> Floats:
        return self._middle_and_top[1]

    @cached_property
    def among_the_fastest(self) -> Floats:
        """Each step's time that the fastest `SOUND_SHARE` of the ranks do not exceed."""
        return self._ranked(np.ceil(self._sorted[1] * thresholds.SOUND_SHARE).astype(np.int64) - 1)

    @cached_property
    def noise(self) -> float:
        return step_noise(self.values)

    @cached_property
    def noise_of_most(self) -> float:
        """The same, where a few ranks may jump so often that they would pass for the noise."""
        rows, typical = sampled_rows(self.values), self.typical[:, None]
        changes = self.values[1:][rows] - typical[1:][rows] - self.values[:-1][rows]
        changes += typical[:-1][rows]
        if not len(changes):
            return 0.0
        by_rank = np.sort(np.nan_to_num(column_medians(np.abs(changes)), nan=np.inf))
        return min(2 * float(by_rank[(len(by_rank) - 1) // 2]), self.noise)

    @cached_property
    def _middle_and_top(self) -> tuple[Floats, Floats]:
        if self.values.shape[1] > _SAMPLED_RANKS:
            _, middle, top, _ = self.scans.skew()
            return np.asarray(middle, np.float64), np.asarray(top, np.float64)
        last = self._sorted[1] - 1
        return self._ranked(last // 2), self._ranked(last)

    @cached_property
    def _sorted(self) -> tuple[Floats, np.ndarray]:
        """A sample of the ranks, sorted within each step, and how many of them are known."""
        ranks = self.values.shape[1]
        sample = self.values[:, :: 1 if ranks <= _SAMPLED_RANKS else ranks // _SAMPLED_RANKS | 1]
        return np.sort(sample, axis=1), np.count_nonzero(sample == sample, axis=1)

    def _ranked(self, place: np.ndarray) -> Floats:
        return np.asarray(self._sorted[0][np.arange(len(place)), np.maximum(place, 0)])


def sampled_rows(values: np.ndarray) -> slice:
    """Evenly spread rows that are enough for an estimate."""
    return slice(None, None, max(1, min(values.size // _SAMPLED_CELLS, len(values) // 16)) | 1)


def series_noise(series: Floats) -> float:
    """How much a series varies from step to step, whatever its level does."""
    return robust_sigma(np.diff(series)) / math.sqrt(2)


def step_noise(values: Floats) -> float:
    """How much one rank's time varies against its peers', from one step to the next."""
    if values.shape[1] < 2 or len(values) < 2:
        return 0.0
    rows = sampled_rows(values)
    changes = values[1:][rows] - values[:-1][rows]
    # Neighbours often share their input and so their noise, which ranks far apart do not.
    apart = {1, values.shape[1] // 2}
    return max(robust_sigma(changes[:, gap:] - changes[:, :-gap]) for gap in apart) / 2


def noise_below(values: Floats) -> float:
    """The standard deviation that the lower half suggests, which pauses cannot inflate."""
    sample = values[sampled_rows(values)]
    below = median(sample) - sample
    return robust_sigma(np.concatenate((below[below >= 0], -below[below >= 0])))


def slope(values: Floats, cause: Floats, held: Floats) -> tuple[float, float]:
    """How much `values` grow with `cause` while `held` stays the same, and the standard error."""
    others, both = np.column_stack((np.ones(len(held)), held)), np.column_stack((values, cause))
    values, cause = (both - others @ np.linalg.lstsq(others, both, rcond=None)[0]).T
    if not (variation := float(cause @ cause)):
        return 0.0, math.inf
    fitted = float(cause @ values) / variation
    return fitted, float(np.std(values - fitted * cause, ddof=3)) / math.sqrt(variation)


def highest_of(count: float, chance: float = 0.5) -> float:
    """The standard deviations that the largest of `count` normal values passes with that chance."""
    return -NormalDist().inv_cdf(max(-math.expm1(math.log1p(-chance) / max(count, 1)), 1e-300))


def ordinary_excess(ranks: int) -> float:
    """By what share of its work the slowest of that many sound ranks may trail the median."""
    return thresholds.ORDINARY_NOISE * max(highest_of(ranks), 1.0)


def heavy_tail(deviations: float) -> float:
    """The chance that noise passes a value, if it is Student's t with four degrees of freedom."""
    return max(0.5 - deviations * (deviations**2 + 6) / (2 * (deviations**2 + 4) ** 1.5), 1e-12)


def chance_of_at_least(hits: int, trials: int, chance: float) -> float:
    """An upper bound on the binomial tail; exact when every trial is a hit."""
    if hits <= trials * chance:
        return 1.0
    ways = math.lgamma(trials + 1) - math.lgamma(hits + 1) - math.lgamma(trials - hits + 1)
    first = ways + hits * math.log(chance) + (trials - hits) * math.log1p(-chance)
    ratio = (trials - hits) * chance / ((hits + 1) * (1 - chance))
    return min(math.exp(first) / (1 - ratio), 1.0)


def wander(noise: float, steps: int) -> float:
    """How far a noisy series may stray from its level for that many steps."""
    return thresholds.WANDER * noise / math.sqrt(max(steps, 1))


def fewest_steps(recorded: int) -> int:
    """The shortest slow stretch that counts as lasting: 3 steps in a profile, 12 in a million."""
    return min(recorded, max(thresholds.FEWEST_STEPS, round(2 * math.log10(max(recorded, 1)))))


def known(values: Floats) -> int:
    """How many values are not NaN."""
    return int(np.count_nonzero(values == values))
