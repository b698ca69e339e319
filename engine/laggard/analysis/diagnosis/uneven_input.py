"""Signs that the input, and not the machines, makes compute vary."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from laggard.analysis.diagnosis import operators, thresholds
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess import statistics
from laggard.analysis.diagnosis.excess.shapes import Excess, Sample
from laggard.analysis.replay.model import Variation
from laggard.analysis.replay.profile import (
    Part,
    column_medians,
    median,
    of_ranks,
    robust_sigma,
    row_medians,
)
from laggard.timeline.columns import Floats, Integers, Mask

Sign = Literal["tokens", "shapes", "operators", "passes", "neighbours"]


@dataclass(frozen=True)
class InputSign:
    """`value` is a correlation for "tokens", "passes" and "neighbours", and otherwise a share."""

    kind: Sign
    value: float


@dataclass(frozen=True)
class OddInput:
    kind: Sign
    # The ranks that got it.
    columns: Integers


def uneven_input(evidence: Evidence, compute: Floats) -> InputSign | None:
    """Why compute that varies from step to step is taken to follow its input."""
    if (correlation := _correlation_with_tokens(evidence, compute)) >= thresholds.CORRELATED:
        return InputSign("tokens", correlation)
    variation = evidence.model.variation(compute)
    if variation is None:
        return _if_from_input("neighbours", _variation_of_neighbours(evidence, compute))
    if variation.spread < thresholds.EXPLAINS * evidence.min_loss:
        return None
    if evidence.kernels:
        warm = Sample(evidence.every_rank, evidence.warm)
        share = operators.share_in_changing_shapes(evidence.job, evidence.profile, warm)
        if share > thresholds.OTHER_SHAPES:
            return InputSign("shapes", share)
        if spread := evidence.kernels.variation_with_data:
            return InputSign("operators", spread)
    return _if_from_input("passes", variation)


def _if_from_input(kind: Sign, variation: Variation) -> InputSign | None:
    """Two timings of one input vary together. The less they vary, the closer they must agree."""
    agree = variation.correlation >= thresholds.CORRELATED
    if agree and variation.spread * variation.correlation >= thresholds.UNEVEN:
        return InputSign(kind, variation.correlation)
    return None


def _variation_of_neighbours(evidence: Evidence, compute: Floats) -> Variation:
    """The ranks of a tensor-parallel group share their input, but not a GPU's own noise."""
    stage = of_ranks(compute, evidence.peer_groups[0])
    spread, pairs = statistics.step_noise(stage), stage.shape[1] // 2
    measured = Part.COMPUTE in evidence.profile.parts
    if not measured or not spread or pairs < 2 or len(stage) < thresholds.FEWEST_TO_RULE_OUT:
        return Variation(0.0, 0.0)
    rows = statistics.sampled_rows(stage)
    changes = (stage[1:][rows] - stage[:-1][rows])[:, : 2 * pairs]
    apart = robust_sigma(changes[:, ::2] - changes[:, 1::2]) / 2
    return Variation(spread / max(median(stage[rows]), 1), 1 - (apart / spread) ** 2)


def odd_input(evidence: Evidence, excess: Excess) -> OddInput | None:
    """Why most of the time in these spikes is taken to come from their input."""
    cells, signs = excess.cells, list[tuple[Sign, Mask]]()
    if (tokens := evidence.profile.tokens) is not None:
        sample = tokens[statistics.sampled_rows(tokens)]
        most = (1 + thresholds.DRIFT) * median(sample) + 2 * robust_sigma(sample)
        signs.append(("tokens", tokens[cells.row, cells.column] > most))
    if evidence.kernels and excess.part is evidence.work_part:
        other_shapes, with_data = evidence.kernels.unusual_work(cells.row, cells.column)
        signs.append(("shapes", other_shapes > thresholds.EXPLAINS * cells.ns))
        signs.append(("operators", with_data > thresholds.MOST_OPERATORS * cells.ns))
    for kind, odd in signs:
        if 2 * cells.ns[odd].sum() > cells.ns.sum():
            return OddInput(kind, np.unique(cells.column[odd]))
    return None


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
