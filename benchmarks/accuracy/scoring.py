"""Marks one diagnosis against the truth."""

import re
from dataclasses import dataclass

from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.simulate.synthetic.truth import TrueFault, Truth

# Faults that cost less than this are plotted, but not scored.
SCORED_COST = 0.05
COST_TOLERANCE = 0.1
DECOY = "busy_expert"


@dataclass(frozen=True)
class Mark:
    """How one planted fault was diagnosed."""

    cause: str
    true_cost: float
    # Something was found, its ranks, stage or link were named, and no innocent rank was.
    culprit: bool
    # A finding gives its cause.
    named_cause: bool
    # Those findings' costs add up to within a tenth of the truth.
    priced: bool

    @property
    def scored(self) -> bool:
        return self.true_cost >= SCORED_COST


def mark_faults(truth: Truth, diagnosis: Diagnosis | None) -> list[Mark]:
    """`diagnosis` is None if the analysis failed, which gets everything wrong."""
    findings = diagnosis.findings if diagnosis else []
    fair = not wrongly_named(truth, diagnosis)
    return [
        _mark(fault, [each for each in findings if _is_about(each, fault, truth)], fair)
        for fault in truth.faults
        if fault.cause != DECOY
    ]


def wrongly_named(truth: Truth, diagnosis: Diagnosis | None) -> list[int]:
    """Ranks blamed for nothing. A rank where a fault struck may be named, but not as a machine."""
    culprits = {rank for fault in truth.faults for rank in fault.ranks}
    involved = {rank for fault in truth.faults for rank in fault.involved_ranks}
    return sorted(
        {
            rank
            for finding in (diagnosis.findings if diagnosis else [])
            for rank in set(finding.ranks) - culprits
            if rank not in involved or finding.cause == "slow_worker"
        }
    )


def invented_causes(truth: Truth, diagnosis: Diagnosis | None) -> list[str]:
    """Causes reported but not planted. Every job has jitter, and a busy expert has no name."""
    allowed = {"jitter", *(fault.cause for fault in truth.faults)}
    if DECOY in allowed:
        allowed |= {"unknown", "sequence_imbalance"}
    return sorted({finding.cause for finding in diagnosis.findings} - allowed) if diagnosis else []


def _is_about(finding: Finding, fault: TrueFault, truth: Truth) -> bool:
    if finding.cause == "jitter" or (fault.ranks and not set(finding.ranks) & set(fault.ranks)):
        return False
    return finding.cause == fault.cause or not any(
        finding.cause == other.cause or set(finding.ranks) & set(other.ranks)
        for other in truth.faults
        if other is not fault
    )


def _locates(fault: TrueFault, findings: list[Finding]) -> bool:
    if fault.stage is not None:
        return any(finding.stage == fault.stage for finding in findings)
    if fault.communicators:
        # A finding has no field for these, so its words must name the communicator or the pair.
        pair = " and ".join(map(str, fault.involved_ranks))
        place = re.compile(rf"\b(communicator {fault.communicators[0]}|ranks {pair})\b")
        return any(place.search(" ".join([*each.evidence, each.action])) for each in findings)
    return set(fault.ranks) <= {rank for finding in findings for rank in finding.ranks}


def _mark(fault: TrueFault, about_it: list[Finding], fair: bool) -> Mark:
    same_cause = [finding for finding in about_it if finding.cause == fault.cause]
    cost = sum(finding.lost_fraction or 0 for finding in same_cause or about_it)
    return Mark(
        cause=fault.cause,
        true_cost=fault.lost_fraction,
        culprit=bool(about_it) and _locates(fault, about_it) and fair,
        named_cause=bool(same_cause),
        priced=abs(cost - fault.lost_fraction) <= COST_TOLERANCE * fault.lost_fraction,
    )
