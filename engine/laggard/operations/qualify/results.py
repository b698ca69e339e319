"""The verdict on tested nodes."""

from dataclasses import dataclass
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
class Qualification(Result):
    """Nodes come worst first."""

    nodes: list[NodeVerdict]
    checks: list[Check]
    warnings: list[str]
