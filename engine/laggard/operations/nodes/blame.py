"""Sets jobs side by side, to tell slowness that follows a machine from one that follows a rank."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from laggard.analysis.diagnosis.results import Finding
from laggard.operations.nodes.job_evidence import JobEvidence, SlowPeriod

Blame = Literal["host", "unclear", "workload"]

_HARDWARE = ("thermal_throttle", "power_cap", "ecc", "xid", "pcie", "link_errors")
# Jobs of one size whose steps differ by less than this may be runs of one program.
_ALIKE = 0.1
_JOBS_TO_BLAME_LOADING = 3


@dataclass(eq=False)
class HostBlame:
    """A slow period, and whose fault it is."""

    host: str
    sighting: JobEvidence
    period: SlowPeriod
    blame: Blame = "host"
    # Why the blame is not the host's.
    doubt: str = ""

    @property
    def finding(self) -> Finding:
        return self.sighting.finding_of(self.period)

    @property
    def end_ns(self) -> int:
        return self.sighting.dated(self.period.end_ns or self.sighting.job.info.end_ns)

    @property
    def run(self) -> tuple[str, int]:
        """The job and attempt. A restart places the ranks afresh, and so is another trial."""
        return self.sighting.job.id, self.period.attempt

    @property
    def in_hardware(self) -> bool:
        return self.finding.detail in _HARDWARE


def charges(
    sightings: Sequence[JobEvidence],
    name_of: Mapping[str, str],
    ran: Mapping[str, list[JobEvidence]],
) -> list[HostBlame]:
    """`ran` has each host's jobs that could have shown it slow, in order of their end."""
    found = [HostBlame(name_of[s.host], seen, s) for seen in sightings for s in seen.periods]
    # Code hangs far more often than machines do.
    found = [c for c in found if c.finding.cause != "hang" or c.in_hardware]
    by_host, by_place = defaultdict(list), defaultdict(list)
    for charge in found:
        by_host[charge.host].append(charge)
    followed = {host for host, own in by_host.items() if _follows_host(own, ran.get(host, []))}
    for host, own in by_host.items():
        _weigh_loading(own, ran.get(host, []))
    for charge in found:
        if charge.host not in followed and charge.blame == "host" and not charge.in_hardware:
            by_place[charge.sighting.job.info.world_size, *charge.period.ranks].append(charge)
    usual_steps = _usual_steps(sightings)
    for (size, *_), same_place in by_place.items():
        _weigh_place(same_place, usual_steps[size])
    return found


def _follows_host(own: list[HostBlame], ran: list[JobEvidence]) -> bool:
    """Slow at different ranks of different jobs or attempts, and in most of its jobs meanwhile."""
    jobs = {charge.sighting.job.id for charge in own}
    ends = [charge.sighting.end_ns for charge in own]
    first, last = min(ends), max(ends)
    meanwhile = sum(first <= seen.end_ns <= last for seen in ran)
    places = {tuple(charge.period.ranks) for charge in own}
    runs = {charge.run for charge in own}
    return len(runs) > 1 and len(places) > 1 and 2 * len(jobs) > meanwhile


def _weigh_loading(own: list[HostBlame], ran: list[JobEvidence]) -> None:
    """Input is the workload's, unless telemetry or several jobs point at the machine."""
    loading = [c for c in own if (c.finding.cause, c.finding.detail) == ("data_loading", None)]
    follows = bool(loading) and _follows_host(loading, ran)
    if not follows or len({charge.sighting.job.id for charge in loading}) < _JOBS_TO_BLAME_LOADING:
        for charge in loading:
            charge.blame = "unclear" if follows else "workload"
            charge.doubt = "loading data may be slow by the job's doing"


def _usual_steps(sightings: Sequence[JobEvidence]) -> dict[int, list[float]]:
    by_size = defaultdict(list)
    for seen in sorted(sightings, key=lambda seen: seen.usual_step_s):
        if seen.can_clear:
            by_size[seen.job.info.world_size].append(seen.usual_step_s)
    return by_size


def _weigh_place(same_place: list[HostBlame], usual_steps: list[float]) -> None:
    """Compares each charge with its twins: those as slow at the same ranks of similar jobs."""
    same_place = sorted(same_place, key=lambda charge: charge.sighting.usual_step_s)
    steps = [charge.sighting.usual_step_s for charge in same_place]
    levels = np.array([charge.period.slowdown or 0 for charge in same_place])
    hosts = np.unique([charge.host for charge in same_place], return_inverse=True)[1]
    for charge, step, level in zip(same_place, steps, levels, strict=True):
        similar, similar_runs = _similar(steps, step), _similar(usual_steps, step)
        twins = hosts[similar][(levels[similar] >= level / 1.5) & (levels[similar] <= level * 1.5)]
        mostly = 2 * len(twins) > similar_runs.stop - similar_runs.start
        _weigh(charge, int(np.count_nonzero(np.bincount(twins))), mostly)


def _similar(sorted_steps: list[float], step: float) -> slice:
    low, high = step * (1 - _ALIKE), step * (1 + _ALIKE)
    return slice(bisect_left(sorted_steps, low), bisect_right(sorted_steps, high))


def _weigh(charge: HostBlame, hosts: int, mostly: bool) -> None:
    """`hosts` is how many its twins ran on, and `mostly` whether most similar jobs are twins."""
    if charge.period.moved_with_rank:
        charge.blame = "workload"
        charge.doubt = "the rank was slow both before and after it changed host"
        return
    if hosts < 2:
        return
    # Among many runs in which that rank is fine, two bad machines can hold it by chance.
    if mostly or hosts > 2:
        charge.blame = "workload" if mostly and hosts > 2 else "unclear"
        charge.doubt = f"in like jobs the same rank is as slow on {hosts} different hosts"
