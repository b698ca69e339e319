"""A diagnosis with all that telemetry and logs add to it."""

from dataclasses import replace

from laggard.analysis.correlate.details import add_details
from laggard.analysis.correlate.job_wide import job_wide_suspects
from laggard.analysis.diagnosis.results import Diagnosis
from laggard.lake import StoredJob

_NOT_CLEARED = (
    "No rank is late, but telemetry shows a fault that would slow all ranks alike; see the suspect."
)


def with_telemetry(job: StoredJob, diagnosis: Diagnosis) -> Diagnosis:
    findings = add_details(job, diagnosis.findings)
    explained = {finding.detail for finding in findings}
    suspects = [each for each in job_wide_suspects(job) if each.detail not in explained]
    found = replace(diagnosis, findings=findings, suspects=[*suspects, *diagnosis.suspects])
    if not suspects or found.verdict != "healthy":
        return found
    coverage = replace(found.coverage, warnings=[*found.coverage.warnings, _NOT_CLEARED])
    return replace(
        found, verdict="inconclusive", slowdown=None, lost_fraction=None, coverage=coverage
    )
