"""What is left: stalls, or noise well above the ordinary, that fall on no rank in particular."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.evidence import by_step_sql, steps_named
from laggard.analysis.replay.profile import Part, mean, median, of_ranks, weighted_median
from laggard.timeline.columns import Floats, Mask
from laggard.units import duration, ranks_named

_FEWEST_STEPS = 6
_FAR_OUT = 8
# Of the delays that pass some size, even heavy-tailed noise takes at most this share past twice it.
_TAIL_SHARE = 0.2


def detect(case: Case) -> Iterator[Suspicion]:
    workers = case.profile.workers
    claimed = any(case.parts[part] is not spent for part, spent in case.profile.parts.items())
    own = np.asarray(sum(case.parts.values())) if claimed else case.profile.own
    typical, lead = np.empty_like(own), np.zeros(len(own))
    beyond, ordinary = np.zeros(len(own)), statistics.ordinary_excess(len(workers.rank))
    for columns in workers.stages.values():
        usual, highest = statistics.typical_of_rows(np.ascontiguousarray(of_ranks(own, columns)))
        typical[:, columns], lead = usual[:, None], np.fmax(lead, highest - usual)
        beyond = np.fmax(beyond, highest - usual - ordinary * usual)
    unusual = lead[case.warm & (beyond > 0)]
    if not unusual.sum() > case.least_ns * case.warm.sum():
        return
    excess = own - typical
    smallest = max(2 * ordinary * median(typical[:, 0]), _FAR_OUT * statistics.step_noise(excess))
    stalls = _stalls(np.where(case.warm[:, None], excess, 0), unusual, smallest)
    # Short of stalls, the median step must have it: a few spikes are the tail of ordinary noise.
    if stalls is None and median(beyond[case.warm]) < case.min_loss * case.step_ns:
        return
    if len(own) < _FEWEST_STEPS:
        case.doubts.append(
            "Ranks differ widely, but too few steps show whether any one is slow; record 10 or "
            "more."
        )
    elif stalls is None:
        slowest = np.argmax(np.nan_to_num(excess, nan=-np.inf), axis=1)
        evidence = (
            f"A step's slowest rank trails the median by {duration(mean(lead))} on average. "
            f"{len(np.unique(slowest)):,} different ranks were the slowest, and none stands out."
        )
        yield _suspect(case, np.maximum(excess, 0), evidence)
    else:
        steps = np.asarray(stalls.any(axis=1))
        hit = case.ranks(np.flatnonzero(stalls.any(axis=0)))
        evidence = (
            f"In {steps.sum():,} of the {steps_named(case, steps)}, a rank stalls for about "
            f"{duration(median(excess[stalls]))}. That fell on {ranks_named(hit)}, and on none "
            "more often than chance explains."
        )
        yield _suspect(case, np.where(stalls, excess, 0), evidence)


def _stalls(excess: Floats, unusual: Floats, smallest: float) -> Mask | None:
    """The unusual delays, unless there are as many of half their size as noise would bring."""
    # Half of the lost time is in delays above this one.
    middle = weighted_median(unusual, unusual)
    if middle < smallest:
        return None
    far, near = excess > 0.75 * middle, excess > 0.375 * middle
    chance = statistics.chance_of_at_least(int(far.sum()), int(near.sum()), _TAIL_SHARE)
    return near | (excess >= unusual.min()) if chance < 5 * statistics.FALSE_ALARM else None


def _suspect(case: Case, amounts: Floats, evidence: str) -> Suspicion:
    part = Part.COMPUTE if Part.COMPUTE in case.parts else Part.UNEXPLAINED
    everywhere = np.ones(len(amounts), np.bool_)
    return Suspicion(
        cause="jitter",
        saving=case.model.saving(part, amounts),
        affected=everywhere,
        rotating=True,
        evidence=[evidence],
        sql=by_step_sql(case, None, everywhere),
        action=action_for(case, "jitter"),
    )
