"""Ranks whose own work keeps their peers waiting, step after step.

Own time leaves out all waiting, so a rank that is only late because it waited for another, in a
tensor-parallel group or behind a pipeline neighbour, never stands out here.
"""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Peers, Suspicion
from laggard.analysis.causes.evidence import CAUSE_OF, DOING, by_rank_sql, steps_named
from laggard.analysis.causes.kernel_speed import (
    Explanation,
    explain_by_tokens,
    explain_compute,
)
from laggard.analysis.causes.outliers import Outliers, find_outliers, typical_work
from laggard.analysis.replay.profile import Part, column_medians, median, row_medians
from laggard.timeline.columns import Floats
from laggard.units import duration, ranks_named

# A rank can be slow over several separate stretches.
_ROUNDS = 3
# The most by which a collective is taken to slow the kernels beside it.
_OVERLAP_SLOWDOWN = 0.3


def detect(case: Case) -> Iterator[Suspicion]:
    for _ in range(_ROUNDS):
        found = list(_one_round(case))
        yield from found
        if all(suspicion.affected.all() for suspicion in found):
            return


def _one_round(case: Case) -> Iterator[Suspicion]:
    for part, peers in case.each_part():
        certain, doubtful = find_outliers(case, peers, typical_work(case, peers))
        for group in certain:
            if _arrives_late(case, peers, group) and (found := _suspect(case, part, peers, group)):
                yield found
        for group in doubtful:
            brief = case.job.info.steps < 10 and group.excess > 2 * case.least_ns
            if brief and _arrives_late(case, peers, group):
                ranks = ranks_named(case.ranks(peers.columns[group.slow]))
                case.doubts.append(
                    f"Too few steps to tell whether {ranks} is slow or unlucky; record 10 or more."
                )


def _sampled_steps(matrix: Floats, group: Outliers) -> Floats:
    rows = matrix[group.first : group.last + 1]
    return rows[statistics.sampled_rows(rows)]


def _levels(matrix: Floats, peers: Peers, group: Outliers) -> tuple[float, float]:
    """The median of the slow ranks, and of the healthy ones."""
    rows = _sampled_steps(matrix, group)
    slow, healthy = (
        median(column_medians(rows[:, peers.columns[side]])) for side in (group.slow, group.healthy)
    )
    return slow, healthy


def _arrives_late(case: Case, peers: Peers, group: Outliers) -> bool:
    """Time can move between parts, as when a slower device idles less, and delay nobody."""
    slow, healthy = _levels(case.profile.own, peers, group)
    return slow - healthy >= group.excess / 3


def _suspect(case: Case, part: Part, peers: Peers, group: Outliers) -> Suspicion | None:
    slow, healthy = peers.columns[group.slow], peers.columns[group.healthy]
    ranks, affected = case.ranks(slow), case.rows(group.first, group.last)
    own, usual = _levels(case.parts[part], peers, group)
    why, excess = Explanation(CAUSE_OF[part], ""), group.excess / max(usual, 1)
    if part is Part.COMPUTE and _may_be_slowed_by_waiting(case, peers, group):
        why = Explanation(None, "")
    elif part is Part.COMPUTE:
        why = explain_compute(case, slow, healthy, affected, excess)
    elif part is Part.UNEXPLAINED:
        why = explain_by_tokens(case, slow, healthy, affected, excess) or why
    blocked = case.profile.step_ns - case.profile.own
    waits = _levels(blocked, peers, group)
    amounts = case.nothing()
    spent = case.parts[part][affected]
    amounts[np.ix_(affected, slow)] = spent[:, slow] - row_medians(spent[:, healthy])[:, None]
    saving = case.claim(part, amounts)
    if why.cause is None or _may_wait_for_a_missing_rank(case, group, waits[0]):
        return None
    case.late.setdefault(part, []).extend(slow.tolist())
    evidence = [
        f"In {steps_named(case, affected)}, {ranks_named(ranks)} spent {duration(own)} a step "
        f"{DOING[part]}, against {duration(usual)} on {len(healthy):,} of its peers; chance "
        f"explains up to {duration(group.explicable)} of the gap.",
        why.evidence,
    ]
    if waits[1] > waits[0]:
        evidence.append(
            f"Communication held its peers for {duration(waits[1])} a step, and it for "
            f"{duration(max(waits[0], 0))}."
        )
    return Suspicion(
        cause=why.cause,
        saving=saving,
        affected=affected,
        ranks=ranks,
        stage=case.stage_of(peers),
        evidence=[line for line in evidence if line],
        sql=by_rank_sql(case, part, affected, case.stage_of(peers)),
        action=action_for(case, why.cause, ranks),
    )


def _may_be_slowed_by_waiting(case: Case, peers: Peers, group: Outliers) -> bool:
    """Kernels run slower beside a waiting collective, and a step table cannot set those apart.

    It would slow many ranks, by a small share of the time that they wait for a far later one.
    """
    many = 3 * len(peers.columns[group.slow]) > len(peers.columns)
    if case.job.info.source != "step_table" or not many:
        return False
    own = column_medians(_sampled_steps(case.profile.own, group)[:, peers.columns])
    waited = np.fmax.reduce(own) - median(own[group.slow])
    return bool(group.excess < _OVERLAP_SLOWDOWN * waited)


def _may_wait_for_a_missing_rank(case: Case, group: Outliers, own_wait: float) -> bool:
    """The least patient of the ranks we saw is no culprit if it, too, waits long."""
    bubble = 1 - 1 / len(case.profile.workers.stages)
    return bool(case.job.info.missing_ranks) and own_wait * (1 - bubble) > 2 * group.excess
