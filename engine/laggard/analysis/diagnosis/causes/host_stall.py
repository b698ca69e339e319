"""A device that idles although it waits for no peer, because its host falls behind."""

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
    if excess.part is not Part.HOST or excess.shape is Shape.NOISE:
        return None
    where = PLACE if excess.keeps_to_its_ranks else "the hosts"
    action = (
        f"Look at the CPU side of {where}: the job's own code, contention, pinning, logging and "
        "monitoring agents. No GPU is at fault."
    )
    if excess.interval:
        action = (
            f"Look for what runs on {where} every {excess.interval:,} steps, such as logging or a "
            "scheduled task. No machine is at fault."
        )
    # One stall shows that the device idled, but not that this host is any worse than the others.
    if excess.keeps_to_its_ranks and excess.slow.rows.sum() == 1:
        return Explanation("likely", f"{action} To confirm that it recurs, record for longer.")
    if evidence.shows_idle_device:
        return Explanation("confirmed", action)
    return Explanation("likely", f"{action} To see what it is, profile with with_stack=True.")


CAUSE = Cause(
    name="host_stall",
    title="stalls on the host",
    explain=_explain,
    host_at_fault="maybe",
    own_time=("bubbles", "productive"),
    details=frozenset({"cpu_contention", "storage", "xid", "pcie"}),
    repair=Repair(
        "fix_host", "Time to find the host's extra work.", "Low. The trace may not say what it is."
    ),
)
