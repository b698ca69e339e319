"""A machine that takes longer over the same work. Only this cause gets a node drained."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.causes.cause import (
    GPU_FAULTS,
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
from laggard.analysis.diagnosis.layout import follows_the_layout
from laggard.analysis.replay.profile import Part, median

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence

_WHEN = "`laggard nodes` says whether that can wait for a checkpoint."
_DRAIN = f"Drain {PLACE} and test it: clocks, temperature, power and ECC. {_WHEN}"
_CHECK_THE_LINK = f"Drain {PLACE} and check its PCIe link (lspci -vv) and NUMA binding. {_WHEN}"
_CONFIRM_BY = (
    f"Confirm it before taking {PLACE} out of service: check GPU clocks, temperature and power"
)
_CONFIRM = (
    f"{_CONFIRM_BY}, or profile a few steps with record_shapes=True, which tells a slow GPU from "
    "more work."
)
_CONFIRM_BRIEF = f"{_CONFIRM_BY}, or record more steps to see whether it lasts."


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.shape is Shape.GPU_MODEL:
        said = "Its model of GPU should be the faster one."
        return Explanation("likely", _CONFIRM, said, named=excess.slow.columns)
    if excess.part is not Part.COMPUTE or excess.shape not in (Shape.LASTING, Shape.RECURRING):
        return None
    rows = excess.slow.rows
    warm_up = rows[0] and not rows[-1] and rows.sum() < thresholds.FEWEST_TO_RULE_OUT
    lasted = rows.sum() >= thresholds.FEWEST_STEPS and not warm_up
    unsure = _CONFIRM if lasted else _CONFIRM_BRIEF
    if (found := evidence.compare_kernels(excess)) and evidence.on_slow_devices(excess).any():
        equal = "of equal shape" if found.sized.all() else "of the same name"
        said = (
            f"Most kinds of kernel are slower there: those {equal} take "
            f"{median(found.ratio):.2f} times as long."
        )
        clear = median(found.overall_ratio) - 1 >= thresholds.CLEAR_GAP
        # Beside one faster GPU, it is as likely that this one is special.
        outnumbered = len(excess.sound.columns) == 1 < len(excess.slow.columns)
        if lasted and clear and found.conclusive.all() and not outnumbered:
            return Explanation("confirmed", _DRAIN, said)
        return Explanation("likely", unsure, said)
    if copies := evidence.slower_copies(excess):
        equal = " of equal size" if copies.sized.all() else ""
        said = f"Copies{equal} take {median(copies.ratio):.1f} times as long there."
        if lasted and copies.sized.all():
            return Explanation("confirmed", _CHECK_THE_LINK, said)
        action = (
            f"Confirm it before taking {PLACE} out of service: check its PCIe link (lspci -vv)."
        )
        return Explanation("likely", action, said)
    if evidence.kernels or follows_the_layout(excess, evidence):
        return None
    # Without operators, more work that tokens do not show looks the same.
    size = len(excess.slow.columns)
    if size > 1 and not len(evidence.every_rank) % size and excess.stage is None:
        unsure += " If the job is a pipeline, add a stage column: they may be its heaviest stage."
    if evidence.profile.tokens is None:
        return Explanation("likely", unsure, "The input gives no tokens, so equal work is assumed.")
    return Explanation("likely", unsure, "It processes no more tokens than its peers do.")


CAUSE = Cause(
    name="slow_worker",
    title="a slow worker",
    explain=_explain,
    host_at_fault="yes",
    own_time=("productive",),
    details=GPU_FAULTS | {"cpu_contention"},
    repair=Repair(
        "replace_node",
        f"A spare for each slow node. {RESTART}",
        "Low. Test the node before it returns.",
    ),
)
