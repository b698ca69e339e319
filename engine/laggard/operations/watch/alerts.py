"""What a watched job's state is, and the alert that a change of it gives."""

from dataclasses import dataclass, field
from typing import Literal

from laggard.result import Result

State = Literal["healthy", "straggling", "slow", "hung", "failed", "finished"]

DEFAULT_SLOWDOWN = 0.10
TROUBLE: tuple[State, ...] = ("straggling", "slow", "hung", "failed")


@dataclass(frozen=True)
class Condition:
    """What one look at the job shows. `ranks` holds culprits, never victims."""

    state: State
    message: str
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    slowdown: float | None = None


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

    @property
    def text(self) -> str:
        verb = "has" if self.state in ("failed", "finished") else "is"
        return f"{self.job} {verb} {self.state}: {self.message}"


@dataclass(frozen=True)
class Poll(Result):
    """One look at the folder: the changes since the last, and the state of each source now."""

    alerts: list[Alert]
    states: dict[str, State]
