"""Robust estimates and tests shared by the detectors."""

import math
from statistics import NormalDist

import numpy as np

from laggard.analysis.replay.profile import column_medians, median, row_medians
from laggard.kernels import skew
from laggard.kernels.spread.runs import best_runs
from laggard.timeline.columns import Floats

# The chance, for one test over a whole job, of taking noise for a fault.
FALSE_ALARM = 0.002
_MAD_TO_SIGMA = 1.4826
_SAMPLE = 2**15
# Up to here, half of the ranks may well be slow together: two of four, or one host of two.
_FEW_RANKS = 32
# Healthy ranks vary from step to step by up to this share of their work.
_ORDINARY_NOISE = 0.04
_WANDER = 10


def typical_of_rows(values: Floats) -> tuple[Floats, Floats]:
    """Each row's median, the lower one if it has few values, and its maximum."""
    if values.shape[1] > _FEW_RANKS:
        found = skew(values, device="cpu")
        return np.asarray(found.median, np.float64), np.asarray(found.max, np.float64)
    ordered, rows = np.sort(values, axis=1), np.arange(len(values))
    last = np.maximum(np.count_nonzero(values == values, axis=1) - 1, 0)
    return ordered[rows, last // 2], ordered[rows, last]


def sampled_rows(values: Floats) -> slice:
    """Evenly spread rows that are enough for an estimate of noise."""
    return slice(None, None, max(1, min(values.size // _SAMPLE, len(values) // 16)) | 1)


def robust_sigma(values: Floats) -> float:
    return _MAD_TO_SIGMA * median(np.abs(values - median(values)))


def step_noise(values: Floats) -> float:
    """How much one rank's time varies against its peers', from one step to the next."""
    if values.shape[1] < 2 or len(values) < 2:
        return 0.0
    rows = sampled_rows(values)
    changes = values[1:][rows] - values[:-1][rows]
    # Neighbours often share their input and so their noise, which ranks far apart do not.
    apart = {1, values.shape[1] // 2}
    return max(robust_sigma(changes[:, gap:] - changes[:, :-gap]) for gap in apart) / 2


def noise_of_most(values: Floats, typical: Floats) -> float:
    """`step_noise` that a few ranks cannot inflate, however often they jump."""
    rows = sampled_rows(values)
    changes = (values[1:] - typical[1:, None])[rows] - (values[:-1] - typical[:-1, None])[rows]
    by_rank = np.sort(np.nan_to_num(column_medians(np.abs(changes)), nan=np.inf))
    return (
        min(2 * float(by_rank[(len(by_rank) - 1) // 2]), step_noise(values))
        if len(changes)
        else 0.0
    )


def noise_below(values: Floats) -> float:
    """The standard deviation that the lower half suggests, which pauses cannot inflate."""
    sample = values[sampled_rows(values)]
    middle = median(sample)
    return _MAD_TO_SIGMA * (middle - median(sample[sample <= middle]))


def highest_of(count: float, chance: float = 0.5) -> float:
    """The standard deviations that the largest of `count` normal values passes with that chance."""
    return -NormalDist().inv_cdf(max(-math.expm1(math.log1p(-chance) / max(count, 1)), 1e-300))


def ordinary_excess(ranks: int) -> float:
    """By what share of its work the slowest of that many healthy ranks may trail the median."""
    return _ORDINARY_NOISE * max(highest_of(ranks), 1.0)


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
    """How far a noisy series strays for that many steps, given that bad luck comes in runs."""
    return _WANDER * noise / math.sqrt(steps)


def fewest_steps(recorded: int) -> int:
    """The shortest slow stretch that counts as lasting: 3 steps in a profile, 12 in a million."""
    return min(recorded, max(3, round(2 * math.log10(max(recorded, 1)))))


def raised_run(excess: Floats, least: float, noise: float, fewest: int) -> tuple[int, int] | None:
    """The rows over which a series most clearly stays at least `least` above zero."""
    top = float(np.nanmax(excess, initial=0.0))
    if top < least:
        return None
    allowances = least / 2 * 2.0 ** np.arange(min(int(math.log2(top / least)) + 1, 24))
    runs = [_run(excess, allowance, noise) for allowance in allowances]
    scored = [
        (median(excess[first : last + 1]) * math.sqrt(last + 1 - first), first, last)
        for first, last in runs
        if last + 1 - first >= fewest
    ]
    if not scored:
        return None
    _, first, last = max(scored)
    # Half the rise is the allowance that places the two ends best.
    first, last = _run(excess, max(median(excess[first : last + 1]), least) / 2, noise)
    inside = excess[first : last + 1]
    lasting = np.count_nonzero(inside == inside) >= fewest and median(inside) >= least
    return (first, last) if lasting else None


def _run(excess: Floats, allowance: float, noise: float) -> tuple[int, int]:
    cap = np.array([2 * allowance + 2 * noise])
    series = np.ascontiguousarray(excess).reshape(-1, 1)
    # Below zero the scan holds values at minus the allowance, so noise is lifted clear of that.
    lift = 2 * noise
    _, first, last = best_runs(
        series, np.full(len(excess), -lift), np.array([allowance + lift]), cap + lift
    )
    return int(first[0]), int(last[0])


def rise_over_usual(
    series: Floats, usual: float, least: float, fewest: int
) -> tuple[int, int] | None:
    """A stretch in which a series that has no peers stays well above its own usual level."""
    noise = robust_sigma(np.diff(series)) / math.sqrt(2)
    run = raised_run(series - usual, max(least, 4 * noise), noise, fewest)
    if run is None:
        return None
    inside = series[run[0] : run[1] + 1] - usual
    hits = int(np.count_nonzero(inside >= median(inside) / 2))
    chance = heavy_tail(median(inside) / 2 / max(noise, 1e-9))
    tests = len(series) ** 2 / len(inside)
    return run if chance_of_at_least(hits, len(inside), chance) * tests < FALSE_ALARM else None


def usual_level(series: Floats, fewest: int) -> float:
    """The level of a series when it is well, even if that is only for a short while."""
    known = series[series == series]
    if len(known) < 2 * fewest:
        return median(known)
    # Odd, so that a block's median is a level that it held and not one between two.
    size = (max(fewest, len(known) // 50) - 1) | 1
    return float(row_medians(known[: len(known) // size * size].reshape(-1, size)).min())
