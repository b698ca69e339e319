"""What a watched job's state is, and the alert that a change of it gives."""

from dataclasses import dataclass, field
from typing import Literal

from laggard.errors import UsageError
from laggard.result import Result

State = Literal["healthy", "straggling", "slow", "hung", "failed", "finished"]

DEFAULT_SLOWDOWN = 0.10
TROUBLE: tuple[State, ...] = ("straggling", "slow", "hung", "failed")


def check_slowdown(slowdown: float) -> None:
    if not 0.01 <= slowdown <= 1:
        raise UsageError("the slowdown is a fraction from 0.01 to 1, such as 0.1")


@dataclass(frozen=True)
class Condition:
    """What one look at the job shows. `ranks` holds culprits, never victims."""

    state: State
    message: str
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    slowdown: float | None = None
    lost_fraction: float | None = None


@dataclass(frozen=True, kw_only=True)
class Alert(Result):
    """A change in a job's state, seen in its step tables or in new traces."""

    time_ns: int
    job: str
    source: Literal["steps", "traces"]
    state: State
    previous: State
    # The step at which the change was seen.
    step: int | None
    ranks: list[int]
    hosts: list[str]
    slowdown: float | None
    message: str
    # The job's page, if a server watches it.
    url: str | None = None
    # The share of its time that the job loses meanwhile.
    lost_fraction: float | None = None

    @property
    def text(self) -> str:
        verb = "has" if self.state in ("failed", "finished") else "is"
        link = f" {self.url}" if self.url else ""
        return f"{self.job} {verb} {self.state}: {self.message}{link}"


@dataclass(frozen=True)
class Poll(Result):
    """One look at the folder: the changes since the last, and the state of each source now."""

    alerts: list[Alert]
    states: dict[str, State]
