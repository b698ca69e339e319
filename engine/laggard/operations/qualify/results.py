"""The verdict on tested nodes."""

from dataclasses import dataclass, field
from typing import Literal

from laggard.result import Result

Outcome = Literal["pass", "fail", "inconclusive"]

DEFAULT_TOLERANCE = 0.10


@dataclass(frozen=True, kw_only=True)
class Check(Result):
    """One test's outcome for one host, or for one of its GPUs."""

    host: str
    test: str
    gpu: int | None = None
    rank: int | None = None
    verdict: Outcome
    value: float | None = None
    reference: float | None = None
    unit: str | None = None
    detail: str


@dataclass(frozen=True, kw_only=True)
class NodeVerdict(Result):
    """A host's worst outcome, with the checks that gave it."""

    host: str
    verdict: Outcome
    reasons: list[str]


@dataclass(frozen=True, kw_only=True)
class SlowRun(Result):
    """A run that was slow although each of its nodes was fast with others."""

    hosts: list[str]
    test: str
    ranks: int | None
    value: float
    reference: float
    unit: str


@dataclass(frozen=True, kw_only=True)
class SlowGroups(Result):
    """Groups of nodes that are fast inside, and slow with each other. `value` is the median."""

    groups: list[list[str]]
    test: str
    ranks: int | None
    value: float
    reference: float
    unit: str


@dataclass(frozen=True, kw_only=True)
class BrokenRun(Result):
    """A run that crashed, gave wrong results or stopped early, and the nodes it counts against."""

    hosts: list[str]
    test: str
    ranks: int | None
    detail: str
    suspects: list[str]


@dataclass(frozen=True, kw_only=True)
class Qualification(Result):
    """Nodes come worst first."""

    nodes: list[NodeVerdict]
    checks: list[Check]
    warnings: list[str]
    slow_groups: list[SlowGroups] = field(default_factory=list)
    slow_runs: list[SlowRun] = field(default_factory=list)
    broken_runs: list[BrokenRun] = field(default_factory=list)
