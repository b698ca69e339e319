"""Sound GPUs of a slower model than their peers'."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis.causes.cause import (
    PLACE,
    RESTART,
    Cause,
    Explanation,
    Repair,
)
from laggard.analysis.diagnosis.excess.shapes import (
    Excess,
    Shape,
)

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence

# NVIDIA's data-centre GPUs, slowest first. A later one that trails an earlier one is at fault.
_GENERATIONS = ("V100", "A100", "H100", "H200", "B200", "B300")


def _generation(model: str | None) -> int:
    return next((place for place, name in enumerate(_GENERATIONS) if name in (model or "")), -1)


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.shape is not Shape.GPU_MODEL:
        return None
    own, other = (evidence.gpu_models[side.columns[0]] for side in (excess.slow, excess.sound))
    if 0 <= _generation(other) < _generation(own):
        return None
    action = f"Run the job on one model of GPU, or give {PLACE} less work. No machine is at fault."
    alone = len(excess.slow.columns) == 1
    if alone:
        action += " To confirm that, benchmark it beside another GPU of its model."
    return Explanation(
        "likely" if alone else "confirmed",
        action,
        f"The slower ranks run on {own}, and the faster ones on {other}.",
        named=excess.slow.columns,
    )


CAUSE = Cause(
    name="mixed_hardware",
    title="a slower model of GPU",
    explain=_explain,
    host_at_fault="no",
    own_time=("productive",),
    details=frozenset(),
    repair=Repair("match_hardware", f"Nodes of the faster model. {RESTART}", "Low."),
)
