"""What every cause declares. Nothing outside its own file knows more about a cause than this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from laggard.analysis.diagnosis.excess.shapes import Excess
from laggard.analysis.diagnosis.results import Confidence
from laggard.timeline.columns import Integers

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence

# In an action, this stands for the culprits and their hosts.
PLACE = "{place}"


@dataclass(frozen=True)
class Explanation:
    confidence: Confidence
    action: str
    # What sets this cause apart from others, as a sentence.
    evidence: str = ""
    # The columns to name. By default, those that have the extra time if it keeps to them.
    named: Integers | None = None
    # Whether the cause's own evidence establishes an excess that chance could otherwise explain.
    establishes: bool = False
    # Whether a fix shares the extra work among the ranks of its stage, and removes none.
    only_moves: bool = False

    def culprits(self, excess: Excess) -> Integers:
        if self.named is not None:
            return self.named
        return excess.slow.columns[: None if excess.keeps_to_its_ranks else 0]


@dataclass(frozen=True)
class Repair:
    """How `advise` offers the finding's own action."""

    mitigation: str
    price: str
    risk: str


@dataclass(frozen=True, kw_only=True)
class Cause:
    name: str
    # As a report calls it.
    title: str
    # Gives None for an excess that this cause does not explain.
    explain: "Callable[[Excess, Evidence], Explanation | None]"
    # Whether a finding counts against the hosts that it names. "maybe" needs more, such as
    # telemetry or the same finding in other jobs.
    host_at_fault: Literal["yes", "maybe", "no"]
    # The goodput categories in which the culprits' own extra time lies, likeliest first.
    own_time: tuple[str, ...]
    # The details from telemetry that can bring it about. None stands for a reading with no name.
    details: frozenset[str | None]
    # None if `advise` has mitigations of its own for it.
    repair: Repair | None
    # Whether it says only that time was lost, so that other evidence may improve on it.
    vague: bool = False


GPU_FAULTS = frozenset({"thermal_throttle", "power_cap", "ecc", "xid", "pcie", None})
FABRIC_FAULTS = frozenset({"socket_fallback", "link_errors", "congestion", "pcie"})
ANY_FAULT = GPU_FAULTS | FABRIC_FAULTS | {"storage", "cpu_contention"}
RESTART = "One restart from a checkpoint."
