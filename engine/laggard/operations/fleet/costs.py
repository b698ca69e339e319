"""The GPU-hours that jobs used and lost within a stretch of time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from laggard.analysis.diagnosis.results import Finding, Verdict
from laggard.operations.fleet.results import Period
from laggard.operations.nodes.job_evidence import JobEvidence, Stretch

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

    def jobs(self, diagnosed: Sequence[JobEvidence]) -> list[JobEvidence]:
        return [seen for seen in diagnosed if any(self._shares(seen.stretches))]

    def gpu_hours(self, seen: JobEvidence) -> float:
        return sum(self._recorded_ns([part]) * part.gpus for part in seen.stretches) / _NS_PER_HOUR

    def lost_to(self, seen: JobEvidence, finding: Finding) -> float:
        parts = _stretches_of(finding, seen)
        share = self._recorded_ns(parts) / max(sum(part.recorded_ns for part in parts), 1)
        return (finding.lost_gpu_hours or 0) * share

    def slowdown(self, seen: JobEvidence) -> float:
        """The larger of two estimates, since the ideal step misses what slows all ranks alike."""
        used = self.gpu_hours(seen)
        if used and min(self._shares(seen.stretches)) < 1:
            return 1 / max(1 - self.lost(seen) / used, 0.01)
        return max(seen.diagnosis.slowdown or 1, 1 / max(1 - seen.lost_fraction, 0.01))

    def lost(self, seen: JobEvidence) -> float:
        return sum((self.lost_to(seen, finding) for finding in seen.diagnosis.findings), 0.0)

    def lost_fraction(self, seen: JobEvidence) -> float | None:
        """The diagnosis's own figure, unless only a part of the job lies inside."""
        if not seen.judged:
            return None
        used = self.gpu_hours(seen)
        if used and min(self._shares(seen.stretches)) < 1:
            return min(self.lost(seen) / used, 1.0)
        return seen.lost_fraction

    def unmeasured(self, seen: JobEvidence) -> float:
        return self.gpu_hours(seen) * (seen.diagnosis.coverage.unmeasured_fraction or 0)

    def totals(self, diagnosed: Sequence[JobEvidence]) -> Period:
        jobs = self.jobs(diagnosed)
        judged = [seen for seen in jobs if seen.judged]
        by_cause: dict[str, float] = {}
        for seen in judged:
            for finding in seen.diagnosis.findings:
                if hours := self.lost_to(seen, finding):
                    by_cause[finding.cause] = by_cause.get(finding.cause, 0) + hours
        used, lost = sum(map(self.gpu_hours, judged), 0.0), sum(by_cause.values(), 0.0)
        slow = sum(self.slowdown(seen) >= SLOW_JOB for seen in judged)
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
            unmeasured_gpu_hours=sum(map(self.unmeasured, jobs), 0.0),
        )

    def _shares(self, parts: Sequence[Stretch]) -> list[float]:
        return [self.share_of(part.start_ns, part.end_ns) for part in parts]

    def _recorded_ns(self, parts: Sequence[Stretch]) -> float:
        return sum(part.recorded_ns * self.share_of(part.start_ns, part.end_ns) for part in parts)


def _stretches_of(finding: Finding, seen: JobEvidence) -> list[Stretch]:
    """The job's stretches, cut down to the finding's steps."""
    if finding.first_step is None or finding.last_step is None:
        return seen.stretches
    parts = []
    for part in seen.stretches:
        first = max(part.first_step, finding.first_step)
        last = min(part.last_step, finding.last_step)
        if first <= last:
            steps, length = part.last_step + 1 - part.first_step, part.end_ns - part.start_ns
            start, end = (
                part.start_ns + length * (step - part.first_step) // steps
                for step in (first, last + 1)
            )
            recorded_ns = part.recorded_ns * (last + 1 - first) // steps
            parts.append(Stretch(start, end, first, last, recorded_ns, part.gpus))
    return parts or seen.stretches
