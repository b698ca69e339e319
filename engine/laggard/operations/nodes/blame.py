"""Compares jobs, to tell slowness that follows a machine from slowness that follows a rank."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from laggard.analysis.diagnosis.causes import cause_named, hang
from laggard.analysis.diagnosis.results import Finding
from laggard.analysis.host_fault import HARDWARE_FAULTS
from laggard.operations.nodes.job_evidence import JobEvidence, SlowPeriod

# Jobs of one size whose steps differ by less than this may be runs of one program.
_ALIKE = 0.1
_JOBS_TO_BLAME_LOADING = 3


@dataclass(eq=False)
class HostBlame:
    """A slow period, and whose fault it is."""

    host: str
    job_evidence: JobEvidence
    period: SlowPeriod
    on: Literal["host", "unclear", "workload"] = "host"
    # Why the blame is not the host's.
    doubt: str = ""

    @property
    def finding(self) -> Finding:
        return self.job_evidence.finding_of(self.period)

    @property
    def end_ns(self) -> int:
        return self.job_evidence.dated(self.period.end_ns or self.job_evidence.job.info.end_ns)

    @property
    def run(self) -> tuple[str, int]:
        """The job and attempt. A restart places the ranks anew, so it is independent evidence."""
        return self.job_evidence.job.id, self.period.attempt

    @property
    def in_loading(self) -> bool:
        return cause_named(self.finding.cause).own_time[:1] == ("data_loading",)

    @property
    def in_hardware(self) -> bool:
        return self.finding.detail in HARDWARE_FAULTS


def blames(
    diagnosed: Sequence[JobEvidence],
    name_of: Mapping[str, str],
    ran: Mapping[str, list[JobEvidence]],
) -> list[HostBlame]:
    """`ran` has each host's jobs that could have shown it slow, in order of their end."""
    found = [HostBlame(name_of[s.host], seen, s) for seen in diagnosed for s in seen.periods]
    # Code hangs far more often than machines do.
    found = [b for b in found if b.finding.cause != hang.CAUSE.name or b.in_hardware]
    by_host, by_place = defaultdict(list), defaultdict(list)
    for blame in found:
        by_host[blame.host].append(blame)
    followed = {host for host, own in by_host.items() if _follows_host(own, ran.get(host, []))}
    for host, own in by_host.items():
        _weigh_loading(own, ran.get(host, []))
    for blame in found:
        if blame.host not in followed and blame.on == "host" and not blame.in_hardware:
            by_place[blame.job_evidence.job.info.world_size, *blame.period.ranks].append(blame)
    usual_steps = _usual_steps(diagnosed)
    for (size, *_), same_place in by_place.items():
        _weigh_place(same_place, usual_steps[size])
    return found


def _follows_host(own: list[HostBlame], ran: list[JobEvidence]) -> bool:
    """Whether it was slow as different ranks in several runs, and in most of its jobs between."""
    jobs = {blame.job_evidence.job.id for blame in own}
    ends = [blame.job_evidence.end_ns for blame in own]
    first, last = min(ends), max(ends)
    meanwhile = sum(first <= seen.end_ns <= last for seen in ran)
    places = {tuple(blame.period.ranks) for blame in own}
    runs = {blame.run for blame in own}
    return len(runs) > 1 and len(places) > 1 and 2 * len(jobs) > meanwhile


def _weigh_loading(own: list[HostBlame], ran: list[JobEvidence]) -> None:
    """Blames slow loading on the workload, unless telemetry or several jobs point at the host."""
    loading = [b for b in own if b.in_loading and b.finding.detail is None]
    follows = bool(loading) and _follows_host(loading, ran)
    if (
        not follows
        or len({blame.job_evidence.job.id for blame in loading}) < _JOBS_TO_BLAME_LOADING
    ):
        for blame in loading:
            blame.on = "unclear" if follows else "workload"
            blame.doubt = "slow data loading may be caused by the job and not by the host"


def _usual_steps(diagnosed: Sequence[JobEvidence]) -> dict[int, list[float]]:
    by_size = defaultdict(list)
    for seen in sorted(diagnosed, key=lambda seen: seen.usual_step_s):
        if seen.shows_slow_hosts:
            by_size[seen.job.info.world_size].append(seen.usual_step_s)
    return by_size


def _weigh_place(same_place: list[HostBlame], usual_steps: list[float]) -> None:
    """Compares each blame with its twins: equally slow periods of those ranks in similar jobs."""
    same_place = sorted(same_place, key=lambda blame: blame.job_evidence.usual_step_s)
    steps = [blame.job_evidence.usual_step_s for blame in same_place]
    levels = np.array([blame.period.slowdown or 0 for blame in same_place])
    hosts = np.unique([blame.host for blame in same_place], return_inverse=True)[1]
    for blame, step, level in zip(same_place, steps, levels, strict=True):
        similar, similar_runs = _similar(steps, step), _similar(usual_steps, step)
        twins = hosts[similar][(levels[similar] >= level / 1.5) & (levels[similar] <= level * 1.5)]
        mostly = 2 * len(twins) > similar_runs.stop - similar_runs.start
        _weigh(blame, int(np.count_nonzero(np.bincount(twins))), mostly)


def _similar(sorted_steps: list[float], step: float) -> slice:
    low, high = step * (1 - _ALIKE), step * (1 + _ALIKE)
    return slice(bisect_left(sorted_steps, low), bisect_right(sorted_steps, high))


def _weigh(blame: HostBlame, hosts: int, mostly: bool) -> None:
    """`hosts` is how many its twins ran on, and `mostly` whether most similar jobs are twins."""
    if blame.period.moved_with_rank:
        blame.on = "workload"
        blame.doubt = "the rank was slow both before and after it changed host"
        return
    if hosts < 2:
        return
    # If the rank is fine in most runs, two bad machines may have held it by coincidence.
    if mostly or hosts > 2:
        blame.on = "workload" if mostly and hosts > 2 else "unclear"
        blame.doubt = f"in similar jobs the same rank is just as slow on {hosts} different hosts"
