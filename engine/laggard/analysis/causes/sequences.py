"""Input of uneven size, which makes a different rank late in every step."""

from collections.abc import Iterator

import numpy as np

from laggard.analysis.causes import statistics
from laggard.analysis.causes.actions import action_for
from laggard.analysis.causes.case import Case, Suspicion
from laggard.analysis.causes.evidence import by_step_sql
from laggard.analysis.causes.kernel_speed import shapes_vary
from laggard.analysis.replay.profile import Part, row_medians
from laggard.timeline.columns import Floats

# With nothing known of the input, a worker's compute must vary by this share to be told from noise.
_UNEVEN = 0.06
_CORRELATED = 0.5
# Less will do if both passes agree closely. Real jobs with even input show 2%, at 0.85.
_SLIGHTLY_UNEVEN, _CLOSELY_CORRELATED = 0.04, 0.88


def detect(case: Case) -> Iterator[Suspicion]:
    part = Part.COMPUTE if Part.COMPUTE in case.parts else Part.UNEXPLAINED
    compute = case.parts[part]
    evidence = _from_tokens(case, compute) or _from_passes(case, compute)
    if not evidence:
        return
    peers = max(case.peers(part), key=lambda peers: len(peers.columns))
    slowest = np.argmax(np.nan_to_num(peers.values, nan=-1), axis=1)
    if len(peers.columns) > 1:
        evidence += (
            f" {len(np.unique(slowest)):,} of {len(peers.columns):,} peers took a turn as "
            "the slowest."
        )
    saving = case.model.evening(compute)
    case.claim(part, _above_stage_mean(case, compute), evenly=True)
    everywhere = np.ones(len(compute), np.bool_)
    yield Suspicion(
        cause="sequence_imbalance",
        saving=saving,
        affected=everywhere,
        rotating=True,
        evidence=[evidence],
        sql=by_step_sql(case, part, everywhere, case.stage_of(peers)),
        action=action_for(case, "sequence_imbalance"),
    )


def _from_tokens(case: Case, compute: Floats) -> str:
    if case.profile.tokens is None:
        return ""
    rows = statistics.sampled_rows(compute)
    tokens, time = case.profile.tokens[rows], _above_stage_mean(case, compute[rows])
    more = tokens - row_medians(np.ascontiguousarray(tokens))[:, None]
    known = ~np.isnan(more + time)
    if known.sum() < 8 or not more[known].std() or not time[known].std():
        return ""
    correlation = float(np.corrcoef(more[known], time[known])[0, 1])
    if correlation < _CORRELATED:
        return ""
    return f"A rank's compute follows its tokens from step to step (correlation {correlation:.2f})."


def _from_passes(case: Case, compute: Floats) -> str:
    variation = case.model.variation(compute)
    if variation is None or variation.spread < case.min_loss / 3:
        return ""
    measured = f"Within a worker, the same piece of compute varies by {variation.spread:.1%}"
    everyone = np.arange(compute.shape[1])
    if case.job.info.source == "trace" and shapes_vary(case, everyone):
        return f"{measured}, and so do the shapes of its kernels."
    uneven = _SLIGHTLY_UNEVEN if variation.correlation >= _CLOSELY_CORRELATED else _UNEVEN
    if variation.spread >= uneven and variation.correlation >= _CORRELATED:
        return (
            f"{measured}, forward and backward together (correlation {variation.correlation:.2f})."
        )
    return ""


def _above_stage_mean(case: Case, compute: Floats) -> Floats:
    above = np.empty_like(compute)
    for columns in case.profile.workers.stages.values():
        own = compute[:, columns]
        counts = np.maximum(np.count_nonzero(own == own, axis=1), 1)
        above[:, columns] = own - (np.nansum(own, axis=1) / counts)[:, None]
    return above
