"""Steps held up by saving."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis.causes.cause import (
    Cause,
    Explanation,
    Repair,
)
from laggard.analysis.diagnosis.excess.shapes import (
    Excess,
)
from laggard.analysis.replay.profile import Part

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.part is not Part.CHECKPOINT:
        return None
    action = "Save asynchronously, shard the save over ranks, or save less often."
    return Explanation("confirmed", action)


CAUSE = Cause(
    name="checkpoint",
    title="checkpoint saves",
    explain=_explain,
    host_at_fault="no",
    own_time=("checkpoint", "bubbles", "productive"),
    details=frozenset({"storage"}),
    repair=Repair(
        "save_asynchronously",
        "Host memory for a copy of the state.",
        "The copy itself still stalls, so the gain is an upper bound.",
    ),
)
