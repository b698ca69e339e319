"""Chooses the attempt and the recording of a job that can answer a question."""

import polars as pl

from laggard.analysis.diagnosis.results import Finding
from laggard.lake import StoredJob

_WITH_SPANS = ("trace", "op_log")


def profiles(job: StoredJob) -> list[StoredJob]:
    """The recordings of spans, one for each attempt that has any, the latest last."""
    found = next(filter(None, map(job.recording, _WITH_SPANS)), None)
    return found.attempts() if found else []


def attempts_of(job: StoredJob, finding: Finding) -> list[StoredJob]:
    """The attempts that a finding is about, the one that ran most of its steps first."""
    attempts = job.attempts()
    if len(attempts) == 1:
        return attempts
    ran = [view for view in attempts if _shared_steps(view, finding) > 0] or attempts[-1:]
    on_its_hosts = [view for view in ran if _ran_on_its_hosts(view, finding)]
    return sorted(on_its_hosts or ran, key=lambda view: -_shared_steps(view, finding))


def _shared_steps(view: StoredJob, finding: Finding) -> int:
    info = view.info
    if finding.first_step is None or finding.last_step is None:
        return 0
    if info.first_step is None or info.last_step is None:
        return 0
    return min(info.last_step, finding.last_step) - max(info.first_step, finding.first_step) + 1


def _ran_on_its_hosts(view: StoredJob, finding: Finding) -> bool:
    hosts = view.read("ranks", ["host"], ranks=finding.ranks)
    return bool(hosts.select(pl.col("host").is_in(finding.hosts).any()).item())
