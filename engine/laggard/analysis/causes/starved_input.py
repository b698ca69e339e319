"""A loader that is slow on every rank. Nobody is late, yet the devices starve."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.evidence import by_rank_sql
from laggard.analysis.replay.profile import Part, median
from laggard.units import duration

# Every job waits a little for input. These shares of a step are worth a remark, and a finding.
_NOTABLE = 0.1
_STARVED = 0.3


def detect(case: Case) -> Iterator[Suspicion]:
    if Part.DATALOAD not in case.parts or not case.loader_is_marked:
        return
    peers = max(case.peers(Part.DATALOAD), key=lambda peers: median(peers.typical))
    waiting = median(peers.typical)
    share = waiting / max(case.step_ns, 1)
    if share < _STARVED:
        if share >= _NOTABLE:
            case.remarks["loader"] = (
                f"Ranks wait for input for {share:.0%} of a step. They do so alike, so it is no "
                "straggler, but a faster loader would save that time."
            )
        return
    everywhere = np.ones(len(peers.values), np.bool_)
    yield Suspicion(
        cause="data_loading",
        saving=case.claim(Part.DATALOAD, case.parts[Part.DATALOAD]),
        affected=everywhere,
        subject=f"period of {Part.DATALOAD}",
        evidence=[
            f"A typical rank waits {duration(waiting)} a step for input, {share:.0%} of the step."
        ],
        sql=by_rank_sql(case, Part.DATALOAD, everywhere),
        action=action_for(case, "data_loading"),
    )
