"""The verdict on a job."""

from dataclasses import dataclass, field
from typing import Literal

from laggard.result import Result

Verdict = Literal["healthy", "straggling", "hung", "inconclusive"]
Pattern = Literal["persistent", "transient", "rotating", "periodic"]
Confidence = Literal["confirmed", "likely"]

DEFAULT_MIN_LOSS = 0.03


@dataclass(frozen=True, kw_only=True)
class Operator(Result):
    """A kernel or operator that holds part of a finding's extra time."""

    name: str
    # Its time there over its time elsewhere; None if it runs nowhere else.
    ratio: float | None
    # For one rank and step.
    extra_ns: int


@dataclass(frozen=True, kw_only=True)
class Frame(Result):
    """Python code that holds part of a finding's extra time, or where a hung rank stands."""

    function: str
    file: str | None
    line: int | None
    # For one rank and step; None for a hang.
    extra_ns: int | None


@dataclass(frozen=True, kw_only=True)
class Failure(Result):
    """The first rank to die."""

    rank: int
    host: str | None
    error: str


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
    # "likely" if the input fits another explanation too. The action then says how to tell.
    confidence: Confidence = "likely"
    # Holds the true cost nine times in ten.
    lost_fraction_range: list[float] | None = None
    operators: list[Operator] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    # Where a fault struck that is no rank's own, such as the two ends of a slow link.
    involved_ranks: list[int] = field(default_factory=list)
    # Planted by `laggard run --drill`, and so never held against a host.
    drill: bool = False


@dataclass(frozen=True, kw_only=True)
class Coverage(Result):
    """How much of the job the input shows, and what to keep in mind about it."""

    ranks_seen: int
    missing_ranks: list[int]
    warnings: list[str]
    world_size: int
    # The worst of any rank; None if clocks were not aligned.
    clock_uncertainty_ns: int | None = None
    # The share of the recorded time that the input does not account for.
    unmeasured_fraction: float | None = None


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
    # What the input points to but cannot establish. They count in no total and against no host.
    suspects: list[Finding] = field(default_factory=list)
    failure: Failure | None = None
    # Whether that failure ended the latest attempt. The verdict is then of the steps before it.
    crashed: bool = False
    # The share of the recorded time that all findings together cost; None if it cannot be told.
    lost_fraction: float | None = None
    # Where the time of all ranks went, as shares that sum to one.
    time_shares: dict[str, float] = field(default_factory=dict)
