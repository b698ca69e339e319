"""The verdict on a job."""

from dataclasses import dataclass, field
from typing import Literal

from laggard.result import Result

Verdict = Literal["healthy", "straggling", "hung", "inconclusive"]
Pattern = Literal["persistent", "transient", "rotating"]

DEFAULT_MIN_LOSS = 0.03
CAUSES = (
    "data_loading",
    "gc_pause",
    "host_stall",
    "checkpoint",
    "outlier_input",
    "sequence_imbalance",
    "stage_imbalance",
    "slow_worker",
    "network",
    "hang",
    "jitter",
    "unknown",
)


@dataclass(frozen=True, kw_only=True)
class Finding(Result):
    """One thing that costs the job time. `ranks` holds culprits, never victims."""

    cause: str
    detail: str | None = None
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    stage: int | None = None
    pattern: Pattern
    first_step: int | None
    last_step: int | None
    lost_fraction: float | None
    lost_gpu_hours: float | None
    evidence: list[str]
    sql: str
    action: str


@dataclass(frozen=True, kw_only=True)
class Coverage(Result):
    """How much of the job the input shows, and what to keep in mind about it."""

    ranks_seen: int
    missing_ranks: list[int]
    warnings: list[str]
    world_size: int
    # The worst of any rank; None if clocks were not aligned.
    clock_uncertainty_ns: int | None = None


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Result):
    """Whether a job is slow and why. Findings come costliest first."""

    job: str
    verdict: Verdict
    slowdown: float | None
    steps: int
    coverage: Coverage
    findings: list[Finding]
    # The mean recorded step.
    step_s: float | None = None
    # How far the replay that priced the findings is from the recorded time, as a fraction.
    replay_error: float | None = None
