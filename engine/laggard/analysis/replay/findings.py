"""Finds the claims behind a diagnosis's findings, so that they can be replayed.

`whatif` and `advise` scale their replays to the findings' costs, so all three commands agree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from laggard.analysis.diagnosis.claims import Claim
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.price import Priced
from laggard.analysis.diagnosis.results import Finding
from laggard.analysis.diagnosis.windows import priced_windows
from laggard.lake import StoredJob


@dataclass(frozen=True)
class Traced:
    """A claim in one window, with the cause and action of the finding that it became."""

    claim: Claim
    # An index into the findings, or None if it became no finding.
    finding: int | None
    # The replayed time that stands for this window's part of the finding's cost.
    cost_ns: float
    # Whether another finding hides it, so that fixing it alone saves less than that.
    hidden: bool


@dataclass(frozen=True)
class TracedWindow:
    evidence: Evidence
    claims: list[Traced]
    # Whether it is from the longest recording. Costs are shares of that recording's time.
    of_history: bool


def traced_windows(
    job: StoredJob, findings: Sequence[Finding], min_loss: float
) -> Iterator[TracedWindow]:
    """Windows of the longest recording, then of others until every finding has been traced."""
    recordings = [view for kind in job.recordings if (view := job.recording(kind))]
    recordings.sort(key=lambda view: -view.info.steps)
    sought = dict(enumerate(findings))
    for recording in recordings:
        of_history, met = recording is recordings[0], set()
        for attempt in recording.attempts() if sought or of_history else ():
            for evidence, priced in priced_windows(attempt, min_loss, whole_job=job):
                claims = [_traced(evidence, p, sought) for p in priced if p.claim.established]
                met |= {each.finding for each in claims}
                yield TracedWindow(evidence, claims, of_history)
        sought = {index: finding for index, finding in sought.items() if index not in met}


def _traced(evidence: Evidence, priced: Priced, findings: dict[int, Finding]) -> Traced:
    claim, hidden = priced.claim, priced.alone is not None
    cost = priced.gain.total if hidden else evidence.model.gain(claim.saving).total
    first, last = evidence.span(claim.affected)

    def likeness(index: int) -> tuple[bool, bool]:
        found = findings[index]
        then = (found.first_step or 0) <= last and first <= (found.last_step or 0)
        return found.cause == claim.cause, then

    about = [index for index, found in findings.items() if _is_about(found, claim)]
    if not about:
        return Traced(claim, None, cost, hidden)
    found = findings[index := max(about, key=likeness)]
    return Traced(replace(claim, cause=found.cause, advice=found.action), index, cost, hidden)


def _is_about(finding: Finding, claim: Claim) -> bool:
    """Matches by rank, since another recording or attempt may have changed the finding's cause."""
    if claim.ranks:
        return not set(claim.ranks).isdisjoint(finding.ranks or finding.involved_ranks)
    return not finding.ranks and (finding.cause == claim.cause or claim.cause == "jitter")
