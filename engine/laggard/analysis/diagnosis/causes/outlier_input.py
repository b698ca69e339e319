"""Rare steps in which a rank gets far more input than usual."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.causes.cause import (
    Cause,
    Explanation,
)
from laggard.analysis.diagnosis.excess.shapes import (
    SPIKES,
    Excess,
    Shape,
)
from laggard.analysis.diagnosis.results import Confidence
from laggard.analysis.replay.profile import Part

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence

_ACTION = "Inspect the batches of those steps, and cap or split oversized samples."
_SIGNS = {
    "tokens": "They have far more tokens than usual.",
    "shapes": "Their kernels run on shapes that these ranks seldom run.",
    "operators": "The extra time is in operators that follow their data, such as attention.",
}


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    from laggard.analysis.diagnosis.uneven_input import odd_input

    rows, ranks = excess.slow.rows, len(evidence.every_rank)
    if excess.shape not in SPIKES or excess.part in (Part.GC, Part.HOST, Part.EVALUATION):
        return None
    if rows.sum() > max(thresholds.RARE * len(rows), 2):
        return None
    sign = odd_input(evidence, excess)
    hit = sign.columns if sign else excess.slow.columns
    named = hit if 2 * len(hit) <= max(ranks, 2) else hit[:0]
    # Other operators on a schedule are another task, such as evaluation.
    if sign and (sign.kind == "tokens" or not excess.interval):
        sure: Confidence = "likely" if sign.kind == "operators" else "confirmed"
        said = _SIGNS[sign.kind]
        return Explanation(sure, _ACTION, said, named=named, establishes=True)
    long_load = excess.part is Part.DATALOAD and evidence.loader_is_marked
    if long_load and excess.shape is Shape.SCATTERED and 2 * rows.mean() <= thresholds.RARE:
        action = f"{_ACTION} If they are ordinary, look at the storage's latency in those steps."
        said = "It is rare, and no rank has it more often than others."
        return Explanation("likely", action, said, named=named, establishes=True)
    return None


CAUSE = Cause(
    name="outlier_input",
    title="outlying inputs",
    explain=_explain,
    host_at_fault="no",
    own_time=("productive",),
    details=frozenset(),
    repair=None,
)
