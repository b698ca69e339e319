"""Stretches in which a whole stage, or the whole job, is slower than it was."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Peers, Suspicion
from laggard.analysis.causes.evidence import CAUSE_OF, DOING, by_step_sql, steps_named
from laggard.analysis.causes.kernel_speed import compare_kernels
from laggard.analysis.replay.profile import Part, median, row_medians
from laggard.timeline.columns import Floats, Mask
from laggard.units import duration

# Work drifts with temperature and data by a few percent, with nothing wrong.
_DRIFT = 0.08
_MOST_PERIODS = 8


def detect(case: Case) -> Iterator[Suspicion]:
    for part in list(case.parts):
        rises = [(peers, rise) for peers in case.peers(part) if (rise := _rise(case, part, peers))]
        if rises:
            yield _suspect(case, part, rises)


def lasting_rise(
    case: Case, key: object, series: Floats, least: float, calm: Mask | None = None
) -> tuple[Mask, float] | None:
    """The steps in which a series stays above its level in `calm` steps, and that level."""
    fewest = case.fewest_steps
    if np.count_nonzero(series == series) < fewest + 2:
        return None
    if calm is None or calm.sum() < 2 * fewest:
        calm = np.ones(len(series), np.bool_)
    usual = min(statistics.usual_level(series[calm], fewest), case.baselines.get(key, np.inf))
    case.baselines[key] = usual
    left, affected = np.where(case.warm, series, np.nan), np.zeros(len(series), np.bool_)
    for _ in range(_MOST_PERIODS):
        run = statistics.rise_over_usual(left, usual, max(least, _DRIFT * usual), fewest)
        if run is None:
            break
        inside = slice(run[0], run[1] + 1)
        if median(left[inside]) - usual < statistics.wander(case.unrest, run[1] + 1 - run[0]):
            break
        left[inside] = np.nan
        # A slow start that passes is warming up.
        if case.warm[0] or run[0] > 1 or run[1] >= max(fewest, case.job.info.steps // 10):
            affected |= case.rows(*run)
    if not affected.any():
        return None
    outside = series[~affected & calm]
    level = median(outside) if np.count_nonzero(outside == outside) >= fewest else usual
    return affected, level if level < (usual + median(series[affected])) / 2 else usual


def _rise(case: Case, part: Part, peers: Peers) -> tuple[Mask, float] | None:
    rise = lasting_rise(case, (part, peers.stage), peers.typical, case.least_ns)
    if rise and part is Part.COMPUTE and case.job.info.source == "trace":
        return None if _only_overlap_grew(case, peers, *rise) else rise
    tokens = case.profile.tokens
    if rise and tokens is not None and part in (Part.COMPUTE, Part.UNEXPLAINED):
        # A larger batch is more work, not lost time.
        per_token = peers.typical / np.maximum(row_medians(tokens[:, peers.columns]), 1)
        if (
            median(per_token[rise[0]]) < (1 + _DRIFT / 2) * median(per_token[~rise[0]])
            or rise[0].all()
        ):
            return None
    return rise


def _only_overlap_grew(case: Case, peers: Peers, affected: Mask, usual: float) -> bool:
    """Kernels beside a long collective run slower, which is its symptom and not a cause."""
    found = compare_kernels(case, peers.columns, peers.columns, affected, ~affected & case.warm)
    rise = median(peers.typical[affected]) / max(usual, 1) - 1
    return found is not None and max(found.ratio, found.workload_ratio) - 1 < rise / 2


def _suspect(case: Case, part: Part, rises: list[tuple[Peers, tuple[Mask, float]]]) -> Suspicion:
    amounts = case.nothing()
    for peers, (rows, usual) in rises:
        amounts[np.ix_(rows, peers.columns)] = np.maximum(peers.typical[rows] - usual, 0)[:, None]
    amounts = np.fmin(amounts, np.maximum(case.parts[part], 0))
    peers, (affected, usual) = max(rises, key=lambda rise: amounts[:, rise[0].columns[0]].sum())
    stage = case.stage_of(peers) if len(rises) == 1 else None
    cause = CAUSE_OF[part]
    ranks: tuple[int, ...] = ()
    who = "most ranks" if stage is None else f"stage {stage}"
    evidence = [
        f"In {steps_named(case, affected)}, {who} spent "
        f"{duration(median(peers.typical[affected]))} "
        f"a step {DOING[part]}, against {duration(usual)} at other times."
    ]
    if stage is not None and len(peers.columns) == 1:
        # With no replica to compare it with, a rank's own past is its peer.
        ranks = case.ranks(peers.columns)
        if part is Part.COMPUTE and _slower_than_other_stages(case, peers, affected, usual):
            cause = "slow_worker"
            evidence.append("The other stages did not slow down.")
    return Suspicion(
        cause=cause,
        saving=case.claim(part, amounts),
        affected=np.asarray(amounts.any(axis=1)),
        ranks=ranks,
        stage=stage,
        subject=f"period of {part}",
        evidence=evidence,
        sql=by_step_sql(case, part, np.ones_like(affected), case.stage_of(peers)),
        action=action_for(case, cause, ranks),
    )


def _slower_than_other_stages(case: Case, peers: Peers, affected: Mask, usual: float) -> bool:
    if case.job.info.source != "trace":
        return True
    others = np.setdiff1d(np.arange(len(case.profile.workers.rank)), peers.columns)
    found = compare_kernels(case, peers.columns, others, affected)
    return found is not None and found.ratio - 1 > (median(peers.typical[affected]) / usual - 1) / 2
