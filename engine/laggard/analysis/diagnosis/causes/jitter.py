"""Stalls, or noise well above the ordinary, that fall on no rank in particular."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis.causes.cause import (
    Cause,
    Explanation,
)
from laggard.analysis.diagnosis.excess.shapes import (
    ROTATING,
    Excess,
)

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.shape not in ROTATING or excess.keeps_to_its_ranks:
        return None
    return Explanation(
        "likely",
        "No one rank is to blame. Look for what varies everywhere: input sizes, CPU contention and "
        "power limits. A profile of a few steps would tell them apart.",
        "No rank is the slowest more often than chance explains.",
    )


CAUSE = Cause(
    name="jitter",
    title="jitter",
    explain=_explain,
    host_at_fault="no",
    own_time=(),
    details=frozenset(),
    repair=None,
    vague=True,
)
