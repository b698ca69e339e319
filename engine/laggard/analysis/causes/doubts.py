"""Signs that are no finding, yet forbid calling a job healthy. They look at unclaimed time."""

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.case import Case
from laggard.analysis.replay.profile import column_medians, mean, median, of_ranks
from laggard.units import duration, ranks_named

# A gap of this share of a step, on this share of a stage, is no ordinary spread.
_FAR_AHEAD = 0.15
_MANY = 0.2
# Beyond what ordinary noise costs a job of that size.
_UNEXPLAINED_SLOWDOWN = 0.1


def doubts_about(case: Case) -> list[str]:
    found = (_waits_for_the_unrecorded(case), _many_far_ahead(case), _unexplained_slowdown(case))
    return [doubt for doubt in found if doubt]


def _waits_for_the_unrecorded(case: Case) -> str:
    """A rank that a step lacks is missing for that step, and may have been the late one."""
    absent = np.isnan(case.profile.own)
    if not absent.any():
        return ""
    partial = absent.any(axis=1)
    least_wait = case.least_blocked
    usual = median(least_wait[~partial])
    waiting = partial & case.warm & (least_wait - usual >= case.least_ns)
    often = absent[waiting].sum(axis=0) >= max(2, absent[waiting].sum(axis=0).max(initial=0) / 2)
    scattered = absent.mean(axis=0).max() < 0.1
    short = (~absent).sum(axis=0) < min(3, len(absent))
    if not short.any() and (scattered or not often.any()):
        return ""
    ranks = ranks_named(case.ranks(np.flatnonzero(short | often)))
    return (
        f"The record of {ranks} lacks steps in which the others wait, so the late one may be there."
    )


def _many_far_ahead(case: Case) -> str:
    """If most ranks are slow they are the norm, and only the fast ones show it."""
    own = case.profile.own
    for columns in case.profile.workers.stages.values():
        level = column_medians(of_ranks(own[statistics.sampled_rows(own)], columns))
        ahead = level < median(level) - max(_FAR_AHEAD * case.step_ns, 2 * case.least_ns)
        steady = (
            median(level) - median(level[ahead]) > 4 * statistics.step_noise(of_ranks(own, columns))
            if ahead.any()
            else False
        )
        if steady and ahead.mean() >= _MANY:
            gap = duration(median(level) - median(level[ahead]))
            return (
                f"Most ranks work {gap} a step longer than "
                f"{ranks_named(case.ranks(columns[ahead]))}: "
                "either they are all slow, or those have less to do."
            )
    return ""


def _unexplained_slowdown(case: Case) -> str:
    recorded, ideal = case.model.replayed[case.warm], case.ideal_times[case.warm]
    if len(recorded) < 2 or not ideal.all():
        return ""
    # One slow step is noise, and a slow first step lifts the ideal.
    slowdown = mean(np.sort(recorded)[:-1]) / mean(ideal)
    ordinary = 1.25 * statistics.ordinary_excess(len(case.profile.workers.rank))
    if slowdown - 1 < ordinary + max(_UNEXPLAINED_SLOWDOWN, 3 * case.min_loss):
        return ""
    return (
        f"Steps take {slowdown:.2f} times their ideal, and no known cause explains it; try "
        "`laggard whatif`."
    )
