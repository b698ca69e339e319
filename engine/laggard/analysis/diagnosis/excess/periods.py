"""Stretches in which one series stays above a level."""

import math

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess import statistics
from laggard.analysis.replay.profile import median, row_medians
from laggard.kernels.spread.runs import best_runs
from laggard.timeline.columns import Floats, Mask

# The first and last row.
Stretch = tuple[int, int]

_MOST_STRETCHES = 64
_MOST_DOUBLINGS = 24
_BLOCKS = 50


def raised_stretch(excess: Floats, least: float, noise: float, fewest: int) -> Stretch | None:
    """The rows over which a series most clearly stays at least `least` above zero."""
    top = float(np.nanmax(excess, initial=0.0))
    if top < least:
        return None
    doublings = min(int(math.log2(top / least)) + 1, _MOST_DOUBLINGS)
    stretches = [_above(excess, least / 2 * 2.0**power, noise) for power in range(doublings)]
    scored = [
        (median(excess[first : last + 1]) * math.sqrt(last + 1 - first), first, last)
        for first, last in stretches
        if last + 1 - first >= fewest
    ]
    if not scored:
        return None
    _, first, last = max(scored)
    # Half the rise is the level that places the two ends best.
    first, last = _above(excess, max(median(excess[first : last + 1]), least) / 2, noise)
    inside = excess[first : last + 1]
    lasts = statistics.known(inside) >= fewest and median(inside) >= least
    return (first, last) if lasts else None


def raised_rows(excess: Floats, least: float, fewest: int, unrest: float = 0.0) -> Mask:
    """The stretches in which a series stays above zero for longer than its noise explains.

    `unrest` is the noise of something else that may move it.
    """
    left, raised = excess.copy(), np.zeros(len(excess), np.bool_)
    for _ in range(_MOST_STRETCHES):
        noise = statistics.series_noise(left)
        stretch = raised_stretch(left, max(least, thresholds.RAISED * noise), noise, fewest)
        if stretch is None:
            break
        rows = slice(stretch[0], stretch[1] + 1)
        inside = left[rows]
        rise, tries = median(inside), len(left) ** 2 / len(inside)
        hits = int(np.count_nonzero(inside >= rise / 2))
        each = statistics.heavy_tail(rise / 2 / max(noise, 1e-9))
        chance = statistics.chance_of_at_least(hits, len(inside), each)
        if chance * tries >= thresholds.FALSE_ALARM or rise < statistics.wander(
            unrest, len(inside)
        ):
            break
        raised[rows], left[rows] = True, np.nan
    return raised


def lowest_level(series: Floats, fewest: int) -> float:
    """The level of a series when it is well, even if that is only for a short while."""
    known = series[series == series]
    if len(known) < 2 * fewest:
        return median(known)
    # Odd, so that a block's median is a level that it held and not one between two.
    size = (max(fewest, len(known) // _BLOCKS) - 1) | 1
    return float(row_medians(known[: len(known) // size * size].reshape(-1, size)).min())


def _above(excess: Floats, level: float, noise: float) -> Stretch:
    series = np.ascontiguousarray(excess).reshape(-1, 1)
    # The scan holds values at minus the level, so noise is lifted clear of that.
    lift = 2 * noise
    allowance = np.array([level + lift])
    _, first, last = best_runs(series, np.full(len(excess), -lift), allowance, 2 * allowance)
    return int(first[0]), int(last[0])
