"""A diagnosis with all that telemetry and logs add to it."""

from dataclasses import replace

from laggard.analysis.correlate.details import add_details
from laggard.analysis.correlate.job_wide import job_wide_suspects
from laggard.analysis.diagnosis.results import Diagnosis
from laggard.analysis.diagnosis.verdict import with_open_question
from laggard.lake import StoredJob

_NOT_CLEARED = (
    "No rank is late, but telemetry shows a fault that would slow all ranks alike; see the suspect."
)


def with_telemetry(job: StoredJob, diagnosis: Diagnosis) -> Diagnosis:
    findings = add_details(job, diagnosis.findings)
    explained = {finding.detail for finding in findings}
    suspects = [each for each in job_wide_suspects(job) if each.detail not in explained]
    return with_open_question(replace(diagnosis, findings=findings), suspects, _NOT_CLEARED)
