"""Steps held up by saving."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.evidence import by_step_sql, steps_named
from laggard.analysis.replay.profile import Part, median
from laggard.units import duration


def detect(case: Case) -> Iterator[Suspicion]:
    if Part.CHECKPOINT not in case.parts:
        return
    spent = case.parts[Part.CHECKPOINT]
    longest = np.fmax.reduce(spent, axis=1, initial=0.0)
    saves = longest >= case.least_ns
    if not saves.any():
        return
    savers = int(np.count_nonzero((spent[saves] >= case.least_ns).any(axis=0)))
    yield Suspicion(
        cause="checkpoint",
        saving=case.claim(Part.CHECKPOINT, spent * saves[:, None]),
        affected=saves,
        episodic=True,
        evidence=[
            f"{saves.sum():,} of the {steps_named(case, saves)} save a checkpoint, on {savers:,} "
            "of "
            f"{spent.shape[1]:,} ranks; a save holds its step for "
            f"{duration(median(longest[saves]))}."
        ],
        sql=by_step_sql(case, Part.CHECKPOINT, saves),
        action=action_for(case, "checkpoint"),
    )
