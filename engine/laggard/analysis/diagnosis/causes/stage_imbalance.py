"""One pipeline stage that has more to compute than the others."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis.causes.cause import (
    Cause,
    Explanation,
)
from laggard.analysis.diagnosis.excess.shapes import (
    Excess,
    Shape,
)
from laggard.analysis.replay.profile import median

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.shape is not Shape.STAGE:
        return None
    stages = len(evidence.profile.workers.stages)
    share = (1 - excess.usual_ns / excess.level_ns) * (1 - 1 / stages)
    action = (
        f"Move about {share:.0%} of stage {excess.stage}'s work to other stages; "
        "`laggard advise` gives a split."
    )
    if not evidence.may_be_one_machine(excess.slow.columns):
        return Explanation("confirmed", action, "The stage's replicas are all that slow.")
    found = evidence.compare_kernels(excess)
    if found and found.sized.all() and not found.broadly_slower.any():
        said = (
            f"Kernels that other stages also run take {median(found.ratio):.2f} times as long "
            "there, so its machine is not slow."
        )
        return Explanation("confirmed", action, said)
    return Explanation(
        "likely",
        f"{action} To rule out a slow machine first, profile a few steps with record_shapes=True.",
        "The stage has no replica on another machine, so a slow machine would look the same.",
    )


CAUSE = Cause(
    name="stage_imbalance",
    title="too much work in one pipeline stage",
    explain=_explain,
    host_at_fault="no",
    own_time=(),
    details=frozenset(),
    repair=None,
)
