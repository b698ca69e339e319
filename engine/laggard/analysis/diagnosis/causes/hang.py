"""A job that has stopped. That leaves no extra time to explain; `diagnosis.hang` finds it."""

from laggard.analysis.diagnosis.causes.cause import Cause

CAUSE = Cause(
    name="hang",
    title="a hang",
    explain=lambda excess, evidence: None,
    host_at_fault="maybe",
    own_time=(),
    details=frozenset({"xid", "ecc", "link_errors"}),
    repair=None,
)
