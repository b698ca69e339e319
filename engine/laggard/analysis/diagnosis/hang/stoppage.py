"""Joins all the evidence on why a job's steps stopped."""

from dataclasses import dataclass, field

from laggard.analysis.diagnosis.results import Failure, Finding
from laggard.lake import StoredJob


@dataclass(frozen=True)
class Stoppage:
    """A job is hung if there is a `finding`. All is empty for a job without such evidence."""

    finding: Finding | None = None
    failure: Failure | None = None
    warnings: list[str] = field(default_factory=list)


def examine(job: StoredJob) -> Stoppage:
    if job.info.source != "flight_recorder":
        return Stoppage()
    from laggard.analysis.diagnosis.hang.dumps import diagnose_hang

    dumps = diagnose_hang(job)
    warnings = [text for text in dumps.coverage.warnings if text not in job.info.warnings]
    return Stoppage(finding=next(iter(dumps.findings), None), warnings=warnings)
