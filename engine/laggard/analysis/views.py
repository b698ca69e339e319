"""Chooses the attempt and the recording of a job that can answer a question."""

import polars as pl

from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.lake import StoredJob

_WITH_SPANS = ("trace", "op_log")


def profiles(job: StoredJob) -> list[StoredJob]:
    """The recordings of spans, one for each attempt that has any, the latest last."""
    found = next(filter(None, map(job.recording, _WITH_SPANS)), None)
    return found.attempts() if found else []


def sees_work(job: StoredJob) -> bool:
    """Whether its steps tell a rank's own time from its waiting."""
    return not {"comm_ns", "compute_ns"}.isdisjoint(job.info.measured)


def tells_waiting(diagnosis: Diagnosis) -> bool:
    """Whether they still did once the diagnosis had checked them."""
    shares = diagnosis.time_shares
    return not shares or "waiting" in shares or "transfer" in shares


def measuring(job: StoredJob, column: str) -> StoredJob:
    """The job if its history measures that column of `steps`, or else a profile that does."""

    def measures(view: StoredJob) -> bool:
        if column == "work_ns":
            return sees_work(view)
        return column == "step_ns" or column in view.info.measured

    profile = next(filter(None, map(job.recording, _WITH_SPANS)), job)
    return profile if not measures(job) and measures(profile) else job


def in_detail(job: StoredJob, steps: tuple[int, int] | None = None) -> StoredJob:
    """The latest profile that has any of those steps, or else the job without its profiles."""
    for profile in reversed(profiles(job)):
        if steps is None or profile.read("steps", ["step"], steps=steps).height:
            return profile
    return job.recording(job.history_kind) or job


def at_step(job: StoredJob, step: int) -> StoredJob:
    """The attempt that last ran the step, in the recording that shows the step best."""
    attempts = job.attempts()
    if len(attempts) > 1:
        ran = (view for view in reversed(attempts) if _spans(view, step))
        job = next(ran, job)
    return in_detail(job, (step, step)) if len(job.recordings) > 1 else job


def with_graph(job: StoredJob) -> StoredJob:
    """What a replay can take as a whole: one set of ranks."""
    job = measuring(job, "work_ns")
    attempts = [view for view in job.attempts() if view.info.steps]
    if len(attempts) < 2:
        return job
    one_layout = len({view.info.world_size for view in attempts}) == 1
    return job if one_layout and job.history_kind not in _WITH_SPANS else attempts[-1]


def _spans(view: StoredJob, step: int) -> bool:
    info = view.info
    return bool(info.steps) and (info.first_step or 0) <= step <= (info.last_step or 0)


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
