"""Estimates how much waiting slows compute in a step table. `contention` explains the effect."""

import math
from dataclasses import replace

import numpy as np

from laggard.analysis.replay.profile import (
    Part,
    Profile,
    column_medians,
    lower_quartiles,
    median,
    robust_sigma,
    row_medians,
    sample,
)
from laggard.timeline.columns import Floats

_SAMPLE_STEPS, _SAMPLE_RANKS = 512, 32
# A step is calm if its wait exceeds the usual minimum by less than the first share of the compute,
# and late if by more than the second.
_CALM, _LATE = 0.015, 0.04
# Once the wait is this share of the compute, collectives run beside every kernel that they can.
_SATURATED = 0.15
# Bounds on the slowdown, as shares of a step's compute. A smaller one is lost in the differences
# between ranks, and a larger one is not plausible.
_LEAST_SLOWDOWN, _MOST_SLOWDOWN = 0.0075, 0.3
_FEWEST_STEPS = 3


def without_cost_of_waiting(profile: Profile) -> Profile:
    """A step table's profile, less the compute that waiting for a late rank added."""
    if Part.COMPUTE not in profile.parts or len(profile.workers.stages) > 1:
        return profile
    own, compute = profile.own, profile.parts[Part.COMPUTE]
    if own.shape[1] < 3:
        return profile
    rows = sample(len(own), min(_SAMPLE_STEPS, max(2**17 // own.shape[1], _SAMPLE_RANKS)))
    columns = sample(own.shape[1], _SAMPLE_RANKS)
    peers, blocked = np.ix_(rows, columns), profile.step_ns[rows] - own[rows]
    last = np.argmin(np.nan_to_num(blocked, nan=np.inf), axis=1)
    wait = row_medians(blocked[:, columns]) - np.fmin.reduce(blocked, axis=1)
    usual = row_medians(compute[peers])
    level = median(usual)
    if not level > 0 or np.isnan(wait + usual).all():
        return profile
    least = min(float(np.nanquantile(wait, 0.1)), _CALM * level)
    late, calm = wait > least + _LATE * level, wait < least + _CALM * level
    if late.sum() < _FEWEST_STEPS:
        return profile
    # Compute that no waiting has slowed can be seen in two places: in calm steps, and on a rank
    # that arrives last because it paused.
    faster = (usual - compute[rows, last])[late]
    between_ranks = robust_sigma(column_medians(compute[peers]))
    error = math.hypot(between_ranks / math.sqrt(len(np.unique(last[late]))), _error(faster))
    slowdown = _credible(median(faster), error)
    if calm.sum() >= _FEWEST_STEPS:
        # Use the faster ranks, since the median itself rises if many ranks are slow.
        fast = lower_quartiles(compute[peers])
        error = math.hypot(_error(fast[late]), _error(fast[calm]))
        slowdown = max(slowdown, _credible(median(fast[late]) - median(fast[calm]), error))
    if not _LEAST_SLOWDOWN * level < slowdown < min(_MOST_SLOWDOWN * level, 2 * median(wait[late])):
        return profile
    full = min(median(wait[late]), _SATURATED * level)
    waited = profile.step_ns - own
    waited -= np.fmin.reduce(waited, axis=1, keepdims=True)
    cost = slowdown * np.clip((waited - least) / (full - least), 0, 1)
    return replace(profile, own=own - cost, parts=profile.parts | {Part.COMPUTE: compute - cost})


def _error(values: Floats) -> float:
    """The uncertainty of the values' median: about two standard errors."""
    return 2.5 * robust_sigma(values) / math.sqrt(len(values))


def _credible(estimate: float, error: float) -> float:
    """Shrinks a noisy estimate towards zero. One that is within its error becomes zero."""
    return estimate - error**2 / estimate if estimate > error else 0.0
