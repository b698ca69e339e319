"""Transfers that are slow after every member has arrived."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis.causes.cause import (
    FABRIC_FAULTS,
    RESTART,
    Cause,
    Explanation,
    Repair,
)
from laggard.analysis.diagnosis.excess.shapes import (
    Excess,
)
from laggard.analysis.replay.model import Link
from laggard.units import listed

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence


def _explain(excess: Excess, evidence: "Evidence") -> Explanation | None:
    if excess.links is None:
        return None
    if excess.links.links != [Link()]:
        where = listed([link.description for link in excess.links.links])
        action = (
            f"Check the NICs, cables and switches that serve {where} for errors and congestion."
        )
        return Explanation("confirmed", action)
    # With only a step's total, other things can pass for a transfer.
    if excess.interval or "comm_ns" not in evidence.job.info.measured:
        return None
    return Explanation(
        "likely",
        "Check the NICs, cables and switches of the job's hosts for errors and congestion. A "
        "profile of a few steps would show which link it is.",
    )


CAUSE = Cause(
    name="network",
    title="slow transfers",
    explain=_explain,
    host_at_fault="no",
    own_time=(),
    details=FABRIC_FAULTS | {"xid"},
    repair=Repair(
        "repair_network",
        f"A fabric repair, or other nodes. {RESTART}",
        "Congestion may be another job's.",
    ),
)
