"""What is left: noise well above the ordinary that falls on no rank in particular."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.evidence import by_step_sql
from laggard.analysis.replay.profile import Part, mean, median, of_ranks
from laggard.units import duration

_FEWEST_STEPS = 6


def detect(case: Case) -> Iterator[Suspicion]:
    workers = case.profile.workers
    claimed = any(case.parts[part] is not spent for part, spent in case.profile.parts.items())
    own = np.asarray(sum(case.parts.values())) if claimed else case.profile.own
    typical, lead = np.empty_like(own), np.zeros(len(own))
    beyond = np.zeros(len(own))
    for columns in workers.stages.values():
        usual, highest = statistics.typical_of_rows(np.ascontiguousarray(of_ranks(own, columns)))
        typical[:, columns], lead = usual[:, None], np.fmax(lead, highest - usual)
        allowed = statistics.ordinary_excess(len(workers.rank)) * usual
        beyond = np.fmax(beyond, highest - usual - allowed)
    # The median step must have it: a few spikes of no known kind are the tail of ordinary noise.
    if median(beyond[case.warm]) < case.min_loss * case.step_ns:
        return
    if len(own) < _FEWEST_STEPS:
        case.doubts.append(
            "Ranks differ widely, but too few steps show whether any one is slow; record 10 or "
            "more."
        )
        return
    part = Part.COMPUTE if Part.COMPUTE in case.parts else Part.UNEXPLAINED
    slowest = np.argmax(np.nan_to_num(own - typical, nan=-np.inf), axis=1)
    everywhere = np.ones(len(own), np.bool_)
    yield Suspicion(
        cause="jitter",
        saving=case.model.saving(part, np.maximum(own - typical, 0)),
        affected=everywhere,
        rotating=True,
        evidence=[
            f"A step's slowest rank trails the median by {duration(mean(lead))} on average. "
            f"{len(np.unique(slowest)):,} different ranks were the slowest, and none stands out."
        ],
        sql=by_step_sql(case, None, everywhere),
        action=action_for(case, "jitter"),
    )
