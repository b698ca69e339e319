"""The steps at which a series of times changed its level or its scatter."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from laggard.analysis.series.change_points import MIN_SHIFT, find_change_points
from laggard.result import Result

_MIN_SCATTER_RATIO = 2
# A new level often brings a new scatter with it, which is no second event.
_SAME_EVENT_STEPS = 20


@dataclass(frozen=True)
class Change(Result):
    """From `step` on, the median ("level") or the median distance from it ("scatter") differs."""

    step: int
    kind: str
    before_ns: float
    after_ns: float


def changes_in(steps: NDArray[np.int64], series: NDArray[np.float64]) -> list[Change]:
    present = ~np.isnan(series)
    steps, series = steps[present], series[present]
    if not len(series):
        return []
    jumps, levels = _stretches(series)
    level_at = np.repeat(levels, np.diff([0, *jumps, len(series)]))
    changes = [
        Change(int(steps[place]), "level", *pair)
        for place, pair in zip(jumps, pairwise(levels), strict=True)
    ]
    places, scatters = _stretches(np.abs(series - level_at))
    changes += [
        Change(int(steps[place]), "scatter", *pair)
        for place, pair in zip(places, pairwise(scatters), strict=True)
        if max(pair) > max(_MIN_SCATTER_RATIO * min(pair), MIN_SHIFT * level_at[place])
        and all(abs(place - jump) > _SAME_EVENT_STEPS for jump in jumps)
    ]
    return sorted(changes, key=lambda change: change.step)


def _stretches(series: NDArray[np.float64]) -> tuple[list[int], list[float]]:
    places = find_change_points(series)
    return places, [float(np.median(part)) for part in np.split(series, places)]
