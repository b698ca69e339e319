"""Python's garbage collector stops a rank while its peers wait."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis.causes.cause import (
    PLACE,
    Cause,
    Explanation,
)
from laggard.analysis.diagnosis.excess.shapes import (
    Excess,
    Shape,
)
from laggard.analysis.replay.profile import Part

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence

_PLAN = "Disable automatic garbage collection, and call gc.collect() on all ranks in the same step."


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.part is Part.GC and excess.keeps_to_its_ranks:
        return Explanation(
            "confirmed",
            f"Find what keeps Python's collector busy on {PLACE}, or disable it and collect on all "
            "ranks in the same step.",
        )
    if excess.part is Part.GC:
        return Explanation("confirmed", _PLAN)
    unnamed = excess.part in (Part.HOST, Part.UNEXPLAINED) or (
        excess.part is Part.DATALOAD and not evidence.loader_is_marked
    )
    if excess.shape is Shape.ROUNDS and unnamed and Part.GC not in evidence.profile.parts:
        return Explanation(
            "likely",
            f"{_PLAN} To confirm it first, record collections with `laggard run`.",
            "Similar pauses recur on most ranks at regular intervals, as garbage collections do.",
        )
    return None


CAUSE = Cause(
    name="gc_pause",
    title="garbage-collection pauses",
    explain=_explain,
    host_at_fault="no",
    own_time=("gc_pause", "bubbles", "productive"),
    details=frozenset(),
    repair=None,
)
