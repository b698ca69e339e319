"""The evidence that one job gives about its machines."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.analysis.host_fault import host_at_fault
from laggard.analysis.views import sees_work, tells_waiting
from laggard.lake import StoredJob

# A state above `watch` takes this many slow windows in a row.
CONSECUTIVE_WINDOWS = 3


@dataclass(frozen=True, kw_only=True)
class SlowPeriod:
    """A stretch of one job in which a host trailed its peers."""

    host: str
    ranks: list[int]
    # Its place among the job's findings.
    finding: int
    attempt: int = 1
    # How much longer it makes the steps it is slow in; None if there are no steps to measure.
    slowdown: float | None = None
    windows: int = 0
    window_steps: int = 0
    first_step: int | None = None
    last_step: int | None = None
    # Unix times at which it had lasted long enough to count, and at which it was last seen.
    confirmed_ns: int | None = None
    end_ns: int | None = None
    # Whether it was still slow at the end of the recording.
    ongoing: bool = False
    share_of_steps: float = 0.0
    # Whether a restart moved its rank, and the rank was slow on both hosts.
    moved_with_rank: bool = False
    # Whether the table has a rank's own time only as a whole, so that no cause can be found.
    undivided: bool = False


@dataclass(frozen=True)
class Stretch:
    """Steps that ran without a long break, and are taken to be evenly spaced."""

    start_ns: int
    end_ns: int
    first_step: int
    last_step: int
    recorded_ns: int
    gpus: int


@dataclass(frozen=True)
class JobEvidence:
    """A diagnosed job, its machines, and those of them that were slow."""

    job: StoredJob
    diagnosis: Diagnosis
    hosts: list[str]
    # Hosts that ran too few steps for slowness to show.
    untested_hosts: list[str]
    periods: list[SlowPeriod]
    # Empty for a job that ran without a break.
    between_breaks: list[Stretch]

    def dated(self, time_ns: int | None) -> int:
        """`time_ns`, or the time of ingest if the job has no wall clock or one that is ahead."""
        ingested = self.job.info.ingested_ns
        if time_ns is None or not self.job.info.has_wall_clock:
            return ingested
        return min(time_ns, ingested or time_ns)

    @cached_property
    def end_ns(self) -> int:
        return self.dated(self.job.info.end_ns)

    @cached_property
    def start_ns(self) -> int:
        return min(self.dated(self.job.info.start_ns), self.end_ns)

    @cached_property
    def stretches(self) -> list[Stretch]:
        info, diagnosis = self.job.info, self.diagnosis
        recorded_ns = round((diagnosis.step_s or 0) * 1e9 * diagnosis.steps)
        whole = Stretch(
            self.start_ns,
            self.end_ns,
            info.first_step or 0,
            info.last_step or 0,
            recorded_ns or self.end_ns - self.start_ns,
            info.world_size,
        )
        return [
            replace(part, start_ns=self.dated(part.start_ns), end_ns=self.dated(part.end_ns))
            for part in self.between_breaks
        ] or [whole]

    @cached_property
    def judged(self) -> bool:
        return self.diagnosis.verdict in ("healthy", "straggling")

    @cached_property
    def shows_slow_hosts(self) -> bool:
        """Whether this job would have revealed a slow host."""
        views = filter(None, map(self.job.recording, self.job.recordings))
        return self.judged and (sees_work(self.job) or any(map(sees_work, views)))

    def clears(self, host: str) -> bool:
        """Whether it counts in the host's favour: it was healthy, or others were at fault."""
        if not self.shows_slow_hosts or host in self.untested_hosts:
            return False
        return self.diagnosis.verdict == "healthy" or (
            self._blames_others and host not in self._named_hosts
        )

    @cached_property
    def _blames_others(self) -> bool:
        found = self.diagnosis
        blames = any(f.ranks or f.hosts or f.stage is not None for f in found.findings)
        all_suspected = any(not f.ranks and host_at_fault(f) == "yes" for f in found.suspects)
        return blames and tells_waiting(found) and not all_suspected

    @cached_property
    def _named_hosts(self) -> set[str]:
        named = (*self.diagnosis.findings, *self.diagnosis.suspects)
        return {host for finding in named for host in finding.hosts}

    @cached_property
    def lost_fraction(self) -> float:
        return sum(finding.lost_fraction or 0 for finding in self.diagnosis.findings)

    @cached_property
    def usual_step_s(self) -> float:
        """The job's step without what its findings cost."""
        return (self.diagnosis.step_s or 0) * (1 - self.lost_fraction)

    def finding_of(self, period: SlowPeriod) -> Finding:
        return self.diagnosis.findings[period.finding]

    def lost_to(self, period: SlowPeriod) -> float | None:
        """The share of the job's time that the period's host cost it."""
        lost = self.finding_of(period).lost_fraction
        return None if lost is None else lost * self.share_of_cost(period)

    def share_of_cost(self, period: SlowPeriod) -> float:
        """Hosts that one finding names share its cost by how slow they are."""
        return (period.slowdown or 1) / self._slowdown_by_finding[period.finding]

    @cached_property
    def _slowdown_by_finding(self) -> dict[int, float]:
        totals: dict[int, float] = defaultdict(float)
        for period in self.periods:
            totals[period.finding] += period.slowdown or 1
        return totals
