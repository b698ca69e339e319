"""Signs that the input, and not the machines, makes compute vary."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from laggard.analysis.diagnosis import operators, thresholds
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess import statistics
from laggard.analysis.diagnosis.excess.shapes import Excess, Sample
from laggard.analysis.replay.profile import column_medians, median, robust_sigma, row_medians
from laggard.timeline.columns import Floats

_SPIKES_INSPECTED = 5


@dataclass(frozen=True)
class InputSign:
    """`value` is a correlation for "tokens" and "passes", and otherwise a share or a ratio."""

    kind: Literal["tokens", "shapes", "operators", "passes"]
    value: float


def uneven_input(evidence: Evidence, compute: Floats) -> InputSign | None:
    """Why compute that varies from step to step is taken to follow its input."""
    if (correlation := _correlation_with_tokens(evidence, compute)) >= thresholds.CORRELATED:
        return InputSign("tokens", correlation)
    variation = evidence.model.variation(compute)
    if variation is None or variation.spread < thresholds.EXPLAINS * evidence.min_loss:
        return None
    if evidence.kernels:
        warm = Sample(evidence.every_rank, evidence.warm)
        share = operators.share_in_changing_shapes(evidence.job, evidence.profile, warm)
        if share > thresholds.OTHER_SHAPES:
            return InputSign("shapes", share)
        if spread := evidence.kernels.variation_with_data:
            return InputSign("operators", spread)
    # The less it varies, the more closely the forward and the backward pass must agree.
    agree = variation.correlation >= thresholds.CORRELATED
    if agree and variation.spread * variation.correlation >= thresholds.UNEVEN:
        return InputSign("passes", variation.correlation)
    return None


def odd_input(evidence: Evidence, excess: Excess) -> InputSign | None:
    """Why the largest of these spikes are taken to come from their input."""
    largest = excess.cells.take(np.argsort(-excess.cells.ns)[:_SPIKES_INSPECTED])
    if (tokens := evidence.profile.tokens) is not None:
        sample = tokens[statistics.sampled_rows(tokens)]
        usual, own = max(median(sample), 1), median(tokens[largest.row, largest.column])
        if own > (1 + thresholds.DRIFT) * usual + 2 * robust_sigma(sample):
            return InputSign("tokens", own / usual)
    if not evidence.kernels or excess.part is not evidence.work_part:
        return None
    shares, rows = [], np.arange(len(evidence.every_step))
    for row, column in zip(largest.row, largest.column, strict=True):
        spike = Sample(np.array([column]), rows == row)
        around = Sample(spike.columns, (np.abs(rows - row) <= 2) & ~excess.slow.rows)
        if not around.rows.any():
            around = excess.sound
        shares.append(
            operators.share_in_other_shapes(evidence.job, evidence.profile, spike, around)
        )
    share = float(np.median(shares))
    if share > thresholds.OTHER_SHAPES:
        return InputSign("shapes", share)
    share = median(evidence.kernels.extra_with_data(largest.row, largest.column) / largest.ns)
    return InputSign("operators", share) if share > thresholds.MOST_OPERATORS else None


def _correlation_with_tokens(evidence: Evidence, compute: Floats) -> float:
    if evidence.profile.tokens is None:
        return 0.0
    rows = statistics.sampled_rows(compute)
    tokens, time = evidence.profile.tokens[rows], compute[rows] - column_medians(compute[rows])
    more, longer = (each - row_medians(each)[:, None] for each in (tokens, time))
    known = ~np.isnan(more + longer)
    if known.sum() < thresholds.FEWEST_TO_RULE_OUT or not more[known].std() * longer[known].std():
        return 0.0
    return float(np.corrcoef(more[known], longer[known])[0, 1])
