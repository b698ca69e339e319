"""Whether a finding may be held against a machine. Telemetry and node health both ask here."""

from typing import Literal

from laggard.analysis.diagnosis.causes import cause_named
from laggard.analysis.diagnosis.results import Finding

# Details that show a broken machine, as opposed to a load that comes from elsewhere.
HARDWARE_FAULTS = ("thermal_throttle", "power_cap", "ecc", "xid", "pcie", "link_errors")


def may_be_broken_hardware(finding: Finding) -> bool:
    """A drill is not, and nor is anything that keeps a beat or that ranks take turns at."""
    return not finding.drill and finding.pattern not in ("periodic", "rotating")


def host_at_fault(finding: Finding) -> Literal["yes", "maybe", "no"]:
    return cause_named(finding.cause).host_at_fault if may_be_broken_hardware(finding) else "no"
