"""The GPU-hours that jobs used and lost within a stretch of time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from laggard.analysis.results import Finding, Verdict
from laggard.operations.fleet.results import Period
from laggard.operations.nodes.sightings import Sighting

SLOW_JOB = 1.1
_NS_PER_HOUR = 3.6e12


@dataclass(frozen=True)
class Span:
    """The times after `start_ns`, up to and including `end_ns`."""

    start_ns: int
    end_ns: int

    def share_of(self, start_ns: int, end_ns: int) -> float:
        if end_ns <= start_ns:
            return float(self.start_ns < end_ns <= self.end_ns)
        return max(min(end_ns, self.end_ns) - max(start_ns, self.start_ns), 0) / (end_ns - start_ns)

    def jobs(self, sightings: Sequence[Sighting]) -> list[Sighting]:
        return [seen for seen in sightings if self.share_of(seen.start_ns, seen.end_ns)]

    def gpu_hours(self, seen: Sighting) -> float:
        diagnosis = seen.diagnosis
        recorded_ns = (diagnosis.step_s or 0) * 1e9 * diagnosis.steps or seen.end_ns - seen.start_ns
        whole = recorded_ns * seen.job.info.world_size / _NS_PER_HOUR
        return whole * self.share_of(seen.start_ns, seen.end_ns)

    def lost_to(self, seen: Sighting, finding: Finding) -> float:
        return (finding.lost_gpu_hours or 0) * self.share_of(*_times_of(seen, finding))

    def lost(self, seen: Sighting) -> float:
        return sum((self.lost_to(seen, finding) for finding in seen.diagnosis.findings), 0.0)

    def totals(self, sightings: Sequence[Sighting]) -> Period:
        jobs = self.jobs(sightings)
        judged = [seen for seen in jobs if seen.judged]
        by_cause: dict[str, float] = {}
        for seen in judged:
            for finding in seen.diagnosis.findings:
                if hours := self.lost_to(seen, finding):
                    by_cause[finding.cause] = by_cause.get(finding.cause, 0) + hours
        used, lost = sum(map(self.gpu_hours, judged), 0.0), sum(by_cause.values(), 0.0)
        slow = sum(slowdown_of(seen) >= SLOW_JOB for seen in judged)
        verdicts = Counter(seen.diagnosis.verdict for seen in jobs)
        return Period(
            start_ns=self.start_ns,
            end_ns=self.end_ns,
            jobs=len(jobs),
            verdicts={verdict: verdicts[verdict] for verdict in get_args(Verdict)},
            gpu_hours=used,
            lost_gpu_hours=lost,
            waste_fraction=min(lost / used, 1.0) if used else None,
            slow_jobs=slow,
            slow_job_share=slow / len(judged) if judged else None,
            lost_gpu_hours_by_cause=dict(sorted(by_cause.items(), key=lambda pair: -pair[1])),
        )


def slowdown_of(seen: Sighting) -> float:
    """The ideal step keeps what slows all ranks alike, such as a slow loader; findings do not."""
    return max(seen.diagnosis.slowdown or 1, 1 / max(1 - seen.lost_fraction, 0.01))


def _times_of(seen: Sighting, finding: Finding) -> tuple[int, int]:
    """When the finding's steps ran, taking the job's steps to be evenly spaced."""
    info, length = seen.job.info, seen.end_ns - seen.start_ns
    if finding.first_step is None or finding.last_step is None or not info.steps:
        return seen.start_ns, seen.end_ns
    first = info.first_step or 0
    steps = (info.last_step or 0) + 1 - first
    return (
        seen.start_ns + length * (finding.first_step - first) // steps,
        seen.start_ns + length * (finding.last_step + 1 - first) // steps,
    )
