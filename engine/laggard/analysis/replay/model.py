"""The interface of a job's model, as the diagnosis and `whatif` use it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from laggard.analysis.replay.profile import Part, Profile
from laggard.timeline.columns import Floats, Integers, Mask

# Time taken out of a model, in a shape that only the model knows. Savings can be added.
Saving = Floats
# How far the truth can lie from a graph's replay, as a share of the gain, without and with a
# pipeline. A graph lacks the dependencies that held no rank up while the fault was there.
_MARGINS = (0.11, 0.14)


@dataclass(frozen=True)
class Link:
    """A communicator or a pair of peers, or in a step table the network as a whole."""

    comm: str | None = None
    pair: tuple[int, int] | None = None

    @property
    def description(self) -> str:
        if self.pair is not None:
            return f"the link between ranks {self.pair[0]} and {self.pair[1]}"
        return "the network" if self.comm is None else f"communicator {self.comm}"


@dataclass(frozen=True)
class Transfers:
    """Matrices of [step, link]: time spent moving data, and what that much data usually takes."""

    links: list[Link]
    actual: Floats
    usual: Floats


@dataclass(frozen=True)
class Variation:
    """How the same piece of compute varies within one worker."""

    spread: float
    # The correlation between a worker's forward and backward times.
    correlation: float


@dataclass(frozen=True)
class Gain:
    """The time that a fix saves in each step, and the range of the total."""

    saved: Floats
    low: float
    high: float

    @property
    def total(self) -> float:
        return float(self.saved.sum())


class Model(ABC):
    """Predicts a job's step times with some time taken out. All times are in nanoseconds."""

    profile: Profile

    def gain(self, saving: Saving, given: Saving | None = None) -> Gain:
        """What taking out `saving` gains once `given` has been taken out.

        The range covers what the model cannot know. It leaves out any error in `saving` itself.
        """
        before = self.replayed if given is None else self.step_times(given)
        saved = before - self.step_times(saving if given is None else given + saving)
        total = float(saved.sum())
        margin = _MARGINS[len(self.profile.workers.stages) > 1] * abs(total)
        return Gain(saved, total - margin, total + margin)

    @abstractmethod
    def step_times(self, saving: Saving | None = None) -> Floats:
        """The length of each step, as recorded or with `saving` taken out."""

    @abstractmethod
    def saving(self, part: Part, amounts: Floats, *, evenly: bool = False) -> Saving:
        """A saving that takes `amounts[step, rank]` out of a part. Negative amounts add time.

        Unless `evenly` is set, the time comes first from the places in the step where the rank is
        slower than its peers.
        """

    @abstractmethod
    def evening(self, compute: Floats) -> Saving:
        """A saving that spreads `compute` (what other fixes leave) equally within each stage."""

    @abstractmethod
    def transfers(self) -> Transfers:
        """Only operations whose members were all seen count; a missing one may have been late."""

    @abstractmethod
    def transfer_saving(self, slow: Mask, transfers: Transfers) -> Saving:
        """Brings the transfers at `slow[step, link]` down to their usual time."""

    @abstractmethod
    def recorded_times(self) -> Floats:
        """The length of each step as it was measured."""

    @abstractmethod
    def ideal_times(self) -> Floats:
        """The steps of a job whose work is all average and whose transfers are all typical."""

    @abstractmethod
    def mixed_totals(self, label: Integers, as_recorded: Mask) -> Floats:
        """Each scenario's total time, with ranks ideal unless `as_recorded[scenario, label]`."""

    @abstractmethod
    def lone_totals(self, label: Integers) -> Floats:
        """For each label, the time of the ideal job with only those ranks as recorded."""

    @abstractmethod
    def type_totals(self) -> dict[str, float]:
        """The same for each type of operation."""

    @abstractmethod
    def ideal_saving(self, ranks: Mask) -> Saving:
        """Makes the chosen ranks ideal."""

    def variation(self, compute: Floats) -> Variation | None:
        return None

    @cached_property
    def replayed(self) -> Floats:
        return self.step_times()
