"""Marks one diagnosis against the truth."""

import re
from dataclasses import dataclass

from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.simulate.synthetic.truth import TrueFault, Truth

# Faults that cost less than this are plotted, but not scored.
SCORED_COST = 0.05
# A job whose faults together cost less than this should be called healthy.
HARMLESS_COST = 0.01
COST_TOLERANCE = 0.1
# As a share of the job's steps.
_STEP_TOLERANCE = 0.05
# Causes that describe a fault as rightly as its `finding_cause` does.
_ALSO_RIGHT = {"taking_turns": ("sequence_imbalance",)}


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
    # Their ranges, added up, hold the truth.
    in_range: bool = False
    # The width of that range over the true cost; None without a range.
    range_width: float | None = None
    # Their first and last steps are about right, and a strictly periodic fault is called so.
    timed: bool = False
    confirmed: bool = False

    @property
    def scored(self) -> bool:
        return self.true_cost >= SCORED_COST


def mark_faults(truth: Truth, diagnosis: Diagnosis | None) -> list[Mark]:
    """`diagnosis` is None if the analysis failed, which gets everything wrong."""
    findings = diagnosis.findings if diagnosis else []
    fair = not any(_innocent_ranks(finding, truth) for finding in findings)
    return [
        _mark(fault, truth, [each for each in findings if _is_about(each, fault, truth)], fair)
        for fault in truth.faults
    ]


def wrongly_blamed(truth: Truth, diagnosis: Diagnosis | None) -> list[Finding]:
    """The findings that name an innocent rank or host, or that call a sound machine slow."""
    slow = {
        r for fault in truth.faults if fault.finding_cause == "slow_worker" for r in fault.ranks
    }
    return [
        finding
        for finding in (diagnosis.findings if diagnosis else [])
        if _innocent_ranks(finding, truth)
        or (finding.cause == "slow_worker" and not slow.issuperset(finding.ranks))
        or not _hosts_are_right(finding, truth)
    ]


def invented_causes(truth: Truth, diagnosis: Diagnosis | None) -> list[str]:
    """Causes reported but not planted. Every job has jitter."""
    allowed = {"jitter", *(cause for fault in truth.faults for cause in _right_causes(fault))}
    return sorted({finding.cause for finding in diagnosis.findings} - allowed) if diagnosis else []


def _right_causes(fault: TrueFault) -> tuple[str, ...]:
    return (fault.finding_cause, *_ALSO_RIGHT.get(fault.cause, ()))


def _ranks_to_name(fault: TrueFault) -> set[int]:
    return set(fault.involved_ranks if fault.cause == "busy_expert" else fault.ranks)


def _innocent_ranks(finding: Finding, truth: Truth) -> set[int]:
    """A rank where a fault struck may be named, but not as a slow machine."""
    allowed = {rank for fault in truth.faults for rank in fault.ranks}
    if finding.cause != "slow_worker":
        allowed |= {rank for fault in truth.faults for rank in fault.involved_ranks}
        heavy = {fault.stage for fault in truth.faults} - {None}
        allowed |= {rank for rank, stage in enumerate(truth.stages) if stage in heavy}
    return set(finding.ranks) - allowed


def _hosts_are_right(finding: Finding, truth: Truth) -> bool:
    """Hosts follow from ranks, unless the job restarted on others."""
    at_fault = {host for fault in truth.faults for host in fault.hosts}
    return truth.recording.restart_step is None or at_fault.issuperset(finding.hosts)


def _is_about(finding: Finding, fault: TrueFault, truth: Truth) -> bool:
    named, ranks = set(finding.ranks), _ranks_to_name(fault)
    if finding.cause == "jitter" or (ranks and not named & ranks):
        return False
    return finding.cause in _right_causes(fault) or not any(
        finding.cause in _right_causes(other) or named & _ranks_to_name(other)
        for other in truth.faults
        if other is not fault
    )


def _names_link(finding: Finding, fault: TrueFault) -> bool:
    pair = " and ".join(map(str, fault.involved_ranks))
    place = rf"\b(communicator {fault.communicators[0]}|ranks {pair})\b"
    in_words = re.search(place, " ".join([*finding.evidence, finding.action]))
    return sorted(finding.involved_ranks) == fault.involved_ranks or bool(in_words)


def _locates(fault: TrueFault, truth: Truth, findings: list[Finding]) -> bool:
    if fault.stage is not None:
        return any(finding.stage == fault.stage for finding in findings)
    if fault.communicators:
        return any(_names_link(finding, fault) for finding in findings)
    hosts = {host for finding in findings for host in finding.hosts}
    if truth.recording.restart_step is not None and hosts != set(fault.hosts):
        return False
    return _ranks_to_name(fault) <= {rank for finding in findings for rank in finding.ranks}


def _is_timed(fault: TrueFault, truth: Truth, findings: list[Finding]) -> bool:
    spans = [
        (f.first_step, f.last_step) for f in findings if None not in (f.first_step, f.last_step)
    ]
    if not spans or fault.first_step is None:
        return False
    every = truth.job.faults[truth.faults.index(fault)].every
    periodic = bool(every) and fault.cause in ("evaluation", "host_stall")
    if periodic and any(finding.pattern != "periodic" for finding in findings):
        return False
    first, last = min(first for first, _ in spans), max(last for _, last in spans)
    slack = max(every or 1, _STEP_TOLERANCE * truth.job.steps)
    # The first steps of a gradual slowdown are lost in the noise.
    began = fault.cause == "degrading" or abs(first - fault.first_step) <= slack
    return began and abs(last - fault.last_step) <= slack


def _mark(fault: TrueFault, truth: Truth, about_it: list[Finding], fair: bool) -> Mark:
    same_cause = [finding for finding in about_it if finding.cause in _right_causes(fault)]
    priced = same_cause or about_it
    # One finding may cover faults that followed one another on the same host.
    named = {rank for finding in priced for rank in finding.ranks}
    true_cost = sum(
        other.lost_fraction
        for other in truth.faults
        if other is fault or (other.cause == fault.cause and named & set(other.ranks))
    )
    cost = sum(finding.lost_fraction or 0 for finding in priced)
    ranges = [finding.lost_fraction_range for finding in priced if finding.lost_fraction_range]
    low, high = (sum(each[end] for each in ranges) for end in (0, 1))
    return Mark(
        cause=fault.cause,
        true_cost=fault.lost_fraction,
        culprit=bool(about_it) and _locates(fault, truth, about_it) and fair,
        named_cause=bool(same_cause),
        priced=abs(cost - true_cost) <= COST_TOLERANCE * true_cost,
        in_range=bool(ranges) and low <= true_cost <= high,
        range_width=(high - low) / true_cost if ranges and true_cost > 0 else None,
        timed=_is_timed(fault, truth, priced),
        confirmed=any(finding.confidence == "confirmed" for finding in same_cause),
    )
