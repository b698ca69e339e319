"""A sound rank that is given more to do: a hot expert, long documents, evaluation."""

from dataclasses import replace
from typing import TYPE_CHECKING

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.causes.cause import (
    PLACE,
    Cause,
    Explanation,
    Repair,
)
from laggard.analysis.diagnosis.excess.shapes import (
    OF_RANKS,
    Excess,
)
from laggard.analysis.replay.profile import Part, median

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence

_SHARE_OUT = (
    f"Find what gives {PLACE} more to do, such as a hot expert, long documents or a task that "
    "only some ranks run, and share it out. No machine is at fault."
)


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.part is Part.EVALUATION:
        action = "Share the evaluation evenly among the ranks, or run it less often."
        said = "The recorder saw the model in evaluation meanwhile."
        return Explanation("confirmed", f"{action} No machine is at fault.", said)
    if excess.part is not evidence.work_part:
        return None
    if excess.interval:
        return _periodic(excess)
    why = _lasting(excess, evidence)
    # Tokens that a hot expert does not get go to the other experts.
    return why and replace(why, only_moves=evidence.job.info.layout.get("expert", 1) > 1)


def _lasting(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.shape not in OF_RANKS or evidence.on_slow_devices(excess).any():
        return None
    found = evidence.compare_kernels(excess)
    if found is None or evidence.slower_copies(excess):
        return None
    ratio, compared = median(found.ratio), median(found.compared)
    if compared < thresholds.ENOUGH_COMPARED:
        action = f"{_SHARE_OUT} To confirm that, benchmark the GPU beside a peer."
        return Explanation("likely", action, "Most kernels there run on other shapes.")
    said = "Only some operators take longer there, whereas a slow GPU slows most of them."
    if (ratio - 1) * excess.usual_ns < thresholds.EXPLAINS * excess.extra_ns:
        said = (
            f"The typical operator takes {ratio:.2f} times as long there, so the GPU is not slow."
        )
        return Explanation("confirmed", _SHARE_OUT, said)
    action = f"{_SHARE_OUT} To confirm that, compare those operators' inputs with a peer's."
    return Explanation("likely", action, said)


def _periodic(excess: Excess) -> Explanation:
    who = PLACE if excess.shape in OF_RANKS else "the job"
    return Explanation(
        "likely",
        f"Look for what {who} does every {excess.interval:,} steps, such as evaluation or logging, "
        "and share it out or do it less often. No machine is at fault.",
        "It keeps an exact beat, as scheduled work does and a broken machine does not.",
    )


CAUSE = Cause(
    name="extra_work",
    title="more work than its peers",
    explain=_explain,
    host_at_fault="no",
    own_time=("productive",),
    details=frozenset(),
    repair=Repair(
        "share_work",
        "A change to the training code or the data.",
        "The gain assumes that the work goes, except that experts share theirs.",
    ),
)
