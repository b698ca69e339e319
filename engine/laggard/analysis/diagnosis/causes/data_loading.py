"""Devices that wait for their input."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis.causes.cause import (
    PLACE,
    Cause,
    Explanation,
    Repair,
)
from laggard.analysis.diagnosis.excess.shapes import (
    Excess,
    Shape,
)
from laggard.analysis.replay.profile import Part

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.part is not Part.DATALOAD:
        return None
    action = "Check storage and the loaders; add workers or prefetch further ahead."
    if excess.keeps_to_its_ranks:
        action = f"Check the input pipeline of {PLACE}: its loader workers, CPU and storage."
    if not evidence.loader_is_marked:
        return Explanation(
            "likely",
            f"{action} To confirm it, time the loader, as `laggard run` does.",
            "The time lies before a step's first work, where loading usually is.",
        )
    if excess.shape is Shape.SHARED and not evidence.shows_idle_device:
        return Explanation(
            "likely",
            f"{action} To confirm that the GPUs idle meanwhile, profile a few steps.",
            "The input does not show whether earlier work kept the devices busy meanwhile.",
        )
    return Explanation("confirmed", action)


CAUSE = Cause(
    name="data_loading",
    title="slow data loading",
    explain=_explain,
    host_at_fault="maybe",
    own_time=("data_loading", "bubbles", "productive"),
    details=frozenset({"storage", "cpu_contention", "pcie"}),
    repair=Repair(
        "fix_loader",
        "More CPU, host memory or storage bandwidth.",
        "Low. The gain needs the whole wait to go.",
    ),
)
