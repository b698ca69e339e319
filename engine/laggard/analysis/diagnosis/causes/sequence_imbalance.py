"""Input of uneven size, which makes whoever gets the most of it late."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.causes.cause import (
    PLACE,
    Cause,
    Explanation,
)
from laggard.analysis.diagnosis.excess.shapes import (
    OF_RANKS,
    ROTATING,
    Excess,
    Shape,
)
from laggard.analysis.replay.profile import median

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence

_PACK = (
    "Pack sequences so that every rank and microbatch has the same sum of squared lengths. "
    "No machine is at fault."
)
_CHECK = " To confirm it, log each rank's sequence lengths, or profile with record_shapes=True."
_SIGNS = {
    "tokens": "A rank's compute follows its tokens from step to step (correlation {:.2f}).",
    "shapes": "{:.0%} of the compute is in kernels whose shapes change from step to step.",
    "operators": "Operators that follow their data, such as attention, vary by {:.0%} from step "
    "to step, and the others do not.",
    "passes": "A worker's forward and backward passes vary together (correlation {:.2f}).",
    "neighbours": "Neighbouring ranks vary together (correlation {:.2f}) and distant ones do not, "
    "as when a tensor-parallel group shares its input. Noise on a whole host would look the same.",
}


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    from laggard.analysis.diagnosis.uneven_input import odd_input, uneven_input

    if excess.part is not evidence.work_part:
        return None
    if excess.shape in OF_RANKS and (more := median(evidence.more_tokens(excess))):
        action = f"Give {PLACE} the same amount of data as the other ranks."
        said = f"That comes with {more:.0%} more tokens."
        if more * excess.usual_ns > (1 - thresholds.EXPLAINS) * excess.extra_ns:
            return Explanation("confirmed", f"{action} No machine is at fault.", said)
        action += " The tokens explain only part of it, so check the machine if it stays slow."
        return Explanation("likely", action, said)
    if excess.to_share is not None and (sign := uneven_input(evidence, excess.to_share)):
        said = _SIGNS[sign.kind].format(sign.value)
        if sign.kind in ("tokens", "shapes"):
            return Explanation("confirmed", _PACK, said)
        return Explanation("likely", _PACK + _CHECK, said)
    if excess.shape in ROTATING and (odd := odd_input(evidence, excess)):
        if odd.kind == "operators":
            said = "The extra time is in operators that follow their data, such as attention."
            return Explanation("likely", _PACK + _CHECK, said)
        return Explanation("confirmed", _PACK, "The slowest ranks get more input in those steps.")
    if excess.shape is Shape.TURNS:
        said = "Ranks are slow one after another and then recover, as broken machines do not."
        return Explanation("likely", _PACK + _CHECK, said)
    return None


CAUSE = Cause(
    name="sequence_imbalance",
    title="uneven sequence lengths",
    explain=_explain,
    host_at_fault="no",
    own_time=(),
    details=frozenset(),
    repair=None,
)
