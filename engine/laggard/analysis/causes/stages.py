"""One pipeline stage that is slower than the others on every replica."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Peers, Suspicion
from laggard.analysis.causes.evidence import CAUSE_OF, DOING, by_stage_sql
from laggard.analysis.causes.kernel_speed import compare_kernels
from laggard.analysis.replay.profile import Part, column_medians, mean, median
from laggard.timeline.columns import Floats
from laggard.units import duration

# A lone stage may idle or load this share of a step more than the others by design.
_BY_DESIGN = 0.15


def detect(case: Case) -> Iterator[Suspicion]:
    if len(case.profile.workers.stages) < 2:
        return
    for part in (Part.DATALOAD, Part.HOST, Part.GC):
        if part in case.parts and (found := _stalled_stage(case, part)):
            yield found
    part = Part.COMPUTE if Part.COMPUTE in case.parts else Part.UNEXPLAINED
    if found := _heavy_stage(case, part):
        yield found


def _has_no_replica(case: Case, peers: Peers) -> bool:
    """Then its ranks have no peers but the other stages."""
    layout = case.job.info.layout
    return (
        len(peers.columns) <= layout.get("tensor", 1) // case.job.info.gpus_per_rank
        or len(peers.columns) == 1
    )


def _levels(case: Case, part: Part) -> Floats:
    return np.array([median(peers.typical) for peers in case.peers(part)])


def _stalled_stage(case: Case, part: Part) -> Suspicion | None:
    levels = _levels(case, part)
    peers = case.peers(part)[int(np.argmax(levels))]
    others = median(np.delete(levels, np.argmax(levels)))
    excess = levels.max() - others
    if not _has_no_replica(case, peers) or excess < max(_BY_DESIGN * case.step_ns, case.least_ns):
        return None
    amounts, everywhere = case.nothing(), np.ones(len(peers.values), np.bool_)
    amounts[:, peers.columns] = np.maximum(peers.values - others, 0)
    ranks = case.ranks(peers.columns)
    return Suspicion(
        cause=CAUSE_OF[part],
        saving=case.claim(part, amounts),
        affected=everywhere,
        ranks=ranks,
        stage=peers.stage,
        evidence=[
            f"Stage {peers.stage} spends {duration(levels.max())} a step {DOING[part]}, "
            "against "
            f"{duration(others)} on the other stages. It has no replica to compare it with."
        ],
        sql=by_stage_sql(case, part, everywhere),
        action=action_for(case, CAUSE_OF[part], ranks),
    )


def _without_replicas(case: Case, heavy: Peers) -> str:
    """A stage that has no replica cannot be told from its machine, but its kernels give a hint."""
    caveat = "It has no replica, so a slow machine there would look the same."
    if case.job.info.source != "trace":
        return caveat
    others = np.setdiff1d(np.arange(len(case.profile.workers.rank)), heavy.columns)
    found = compare_kernels(case, heavy.columns, others, np.ones(len(heavy.values), np.bool_))
    if found is None or not found.sized or found.compared_share < 0.5:
        return caveat
    return (
        f"{caveat} Kernels that other stages also run take {found.ratio:.2f} times as long there."
    )


def _heavy_stage(case: Case, part: Part) -> Suspicion | None:
    stages = case.peers(part)
    # Work is only moved, so the mean is what every stage would get.
    levels = np.array([mean(peers.values) for peers in stages])
    heavy, even = stages[int(np.argmax(levels))], float(levels.mean())
    replicas = column_medians(heavy.values[statistics.sampled_rows(heavy.values)])
    if levels.max() - even < case.least_ns or np.mean(replicas > even) < 0.75:
        return None
    amounts, everywhere = case.nothing(), np.ones(len(heavy.values), np.bool_)
    for peers, level in zip(stages, levels, strict=True):
        amounts[:, peers.columns] = peers.values * (1 - even / level) if level > 0 else 0
    others = float(np.delete(levels, np.argmax(levels)).mean())
    evidence = [
        f"Stage {heavy.stage} spends {duration(levels.max())} a step {DOING[part]}, against "
        f"{duration(others)} on the other stages.",
        _without_replicas(case, heavy)
        if _has_no_replica(case, heavy)
        else f"{np.count_nonzero(replicas > even):,} of its {len(replicas):,} ranks are above the "
        "mean.",
    ]
    return Suspicion(
        cause="stage_imbalance",
        saving=case.claim(part, amounts, evenly=True),
        affected=everywhere,
        stage=heavy.stage,
        evidence=evidence,
        sql=by_stage_sql(case, part, everywhere),
        action=f"Move about {1 - even / levels.max():.0%} of stage {heavy.stage}'s work to other "
        "stages; `laggard advise` gives a split.",
    )
