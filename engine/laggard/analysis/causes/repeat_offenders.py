"""Ranks that have more of the spikes than chance would deal them."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.case import Case
from laggard.analysis.causes.evidence import CAUSE_OF
from laggard.analysis.causes.kernel_speed import Explanation, explain_compute
from laggard.analysis.causes.spikes import Spikes
from laggard.analysis.replay.profile import Part, median
from laggard.timeline.columns import Integers

# A healthy machine that is a little slow has a few times more spikes than its peers.
_FAR_MORE = 5
_MOST_EXPLAINED = 4
_ALIKE = 2
# A rank that was already found late needs less evidence that its spikes are the same fault.
_RELAPSE = 0.07


def offender_groups(case: Case, part: Part, spikes: Spikes) -> Iterator[Integers]:
    """By the size of their spikes, so that small ones are not named along with large ones."""
    left = _beyond_chance(case, part, spikes)
    sizes = np.array([median(spikes.excess[spikes.column == column]) for column in left])
    while len(left):
        alike = sizes * _ALIKE >= sizes.max()
        own = spikes.take(np.isin(spikes.column, left[alike]))
        if own.excess.sum() >= case.least_ns * (own.row[-1] + 1 - own.row[0]):
            yield left[alike]
        left, sizes = left[~alike], sizes[~alike]


def explain_offenders(case: Case, part: Part, spikes: Spikes, offenders: Integers) -> Explanation:
    """Each is judged in the steps of its own spikes, and a cause must fit them all."""
    found = [_explain(case, part, spikes, one, offenders) for one in offenders[:_MOST_EXPLAINED]]
    agree = len({why.cause for why in found}) == 1
    return found[0] if agree else Explanation(CAUSE_OF[part], "")


def _explain(
    case: Case, part: Part, spikes: Spikes, column: int, offenders: Integers
) -> Explanation:
    stage = case.profile.workers.stage
    healthy = np.setdiff1d(np.flatnonzero(stage == stage[column]), offenders)
    if part is not Part.COMPUTE or not len(healthy):
        return Explanation(CAUSE_OF[part], "")
    own = spikes.take(spikes.column == column)
    rows = np.bincount(own.row, minlength=len(case.profile.steps)) > 0
    usual = median(case.parts[part][rows][:, healthy])
    excess = median(own.excess) / max(usual, 1)
    return explain_compute(case, np.array([column]), healthy, rows, excess)


def _beyond_chance(case: Case, part: Part, spikes: Spikes) -> Integers:
    stage = case.profile.workers.stage
    counts = np.bincount(spikes.column, minlength=len(stage))
    # Naming a rank for what its own spans show costs less than blaming its machine.
    bar = 0.02 if part in (Part.GC, Part.DATALOAD) else statistics.FALSE_ALARM
    offenders = []
    for column in np.argsort(-counts)[:64].tolist():
        peers = stage == stage[column]
        peers = peers if peers.sum() > 1 else np.ones_like(peers)
        # Others may be offenders too, but leaving out all with a spike or two would flatter it.
        count, rest = int(counts[column]), counts[peers & (2 * counts <= counts[column])]
        relapses = column in case.late.get(part, ())
        fewest, allowed = (2, _RELAPSE) if relapses else (3, bar / len(stage))
        if count >= fewest and 2 * len(rest) >= peers.sum() and count > _FAR_MORE * rest.mean():
            trials = count + int(rest.sum())
            if statistics.chance_of_at_least(count, trials, 1 / (len(rest) + 1)) < allowed:
                offenders.append(column)
    return np.sort(np.array(offenders, np.int64))
