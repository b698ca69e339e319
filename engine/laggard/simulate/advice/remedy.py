"""What a mitigation is given, and what it proposes."""

from dataclasses import dataclass

from laggard.analysis.diagnosis.claims import Claim
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.replay.model import Saving
from laggard.simulate.advice.packing import Packing


@dataclass(frozen=True)
class Facts:
    """What the user knows and the trace does not."""

    # Layers in each stage today.
    split: tuple[int, ...] = ()
    packing: Packing | None = None


@dataclass(frozen=True, kw_only=True)
class Remedy:
    mitigation: str
    cause: str
    action: str
    price: str
    risk: str
    # What replay takes out, and what the remedy then adds back over the window.
    saving: Saving | None = None
    added_ns: float = 0.0
    # For a remedy that changes the job's structure, and so is modelled and not replayed.
    modelled_ns: float | None = None
    changes_convergence: bool = False
    split: list[float] | None = None
    ranks: tuple[int, ...] = ()

    def saved_ns(self, evidence: Evidence) -> float:
        if self.modelled_ns is not None:
            return self.modelled_ns
        assert self.saving is not None
        return evidence.model.gain(self.saving).total - self.added_ns


@dataclass(frozen=True)
class Problem:
    """One finding in one window of the job."""

    evidence: Evidence
    found: Claim
    facts: Facts
