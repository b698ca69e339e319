"""A job as a server lists it: what the lake says of it, and what is happening to it now."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, get_args

from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.lake.info import JobInfo
from laggard.operations.watch.alerts import TROUBLE, Alert

JobState = Literal["running", "hung", "failed", "stopped", "finished", "waiting", "error", "stored"]
JOB_STATES: tuple[JobState, ...] = get_args(JobState)


@dataclass(frozen=True)
class JobRow:
    job: str
    state: JobState
    # None until the job is in the lake, and until it is diagnosed.
    info: JobInfo | None = None
    diagnosis: Diagnosis | None = None
    hosts: list[str] = field(default_factory=list)
    # The alert that still stands, and the latest ones, oldest first.
    alert: Alert | None = None
    alerts: list[Alert] = field(default_factory=list)
    error: str | None = None
    # The Unix time at which its files last changed, or else at which it was last ingested.
    changed_s: float = 0.0

    @property
    def verdict(self) -> str | None:
        return self.diagnosis.verdict if self.diagnosis else None

    @property
    def top_finding(self) -> Finding | None:
        return self.diagnosis.findings[0] if self.diagnosis and self.diagnosis.findings else None

    @property
    def lost_fraction(self) -> float | None:
        return self.diagnosis.lost_fraction if self.diagnosis else None

    @cached_property
    def lost_gpu_hours(self) -> float | None:
        if self.diagnosis is None or self.lost_fraction is None:
            return None
        return sum(finding.lost_gpu_hours or 0.0 for finding in self.diagnosis.findings)

    @property
    def needs_attention(self) -> bool:
        """Whether there is something to do about it now, and not only something to learn."""
        slow = self.state == "running" and self.verdict == "straggling"
        return slow or self.state == "error" or bool(self.alert and self.alert.state in TROUBLE)

    def to_dict(self) -> dict[str, object]:
        """Its entry in `/api/jobs`."""
        top = self.top_finding
        return {
            "job": self.job,
            "state": self.state,
            "verdict": self.verdict,
            "steps": self.info.steps if self.info else 0,
            "ranks": self.info.ranks_seen if self.info else 0,
            "lost_fraction": self.lost_fraction,
            "lost_gpu_hours": self.lost_gpu_hours,
            "cause": top and top.cause,
            "culprit_ranks": top.ranks if top else [],
            "culprit_hosts": top.hosts if top else [],
            "alert": self.alert and self.alert.to_dict(),
            "error": self.error,
            "changed_ns": int(self.changed_s * 1e9),
        }
