"""What detectors are given, and what they hand back."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from laggard.analysis.causes.statistics import fewest_steps, robust_sigma, typical_of_rows
from laggard.analysis.replay.model import Link, Model, Saving
from laggard.analysis.replay.profile import Part, median, of_ranks, row_medians
from laggard.lake import StoredJob
from laggard.timeline.columns import Floats, Integers, Mask


@dataclass(frozen=True, kw_only=True)
class Suspicion:
    """A cause that is present. Replay decides whether it costs enough to be a finding."""

    cause: str
    saving: Saving
    # The steps in which it is at work.
    affected: Mask
    evidence: list[str]
    sql: str
    action: str
    ranks: tuple[int, ...] = ()
    stage: int | None = None
    # Tells apart suspicions that agree in cause, ranks and stage, such as two slow links.
    subject: str = ""
    # Comes and goes; its cost is judged over the steps between its episodes too.
    episodic: bool = False
    rotating: bool = False
    # For the network, the slowest link.
    link: Link | None = None


@dataclass(frozen=True)
class Peers:
    """One part of the time of one stage's ranks."""

    stage: int
    columns: Integers
    values: Floats
    # For each step, the time of a healthy rank, and the longest time.
    typical: Floats
    highest: Floats


@dataclass
class Case:
    """One window of a job's steps, and the time in it that no detector has claimed yet."""

    job: StoredJob
    model: Model
    min_loss: float
    # The lowest level that each series has held in earlier windows.
    baselines: dict[object, float] = field(default_factory=dict)
    # Reasons not to call the job healthy, short of a finding.
    doubts: list[str] = field(default_factory=list)

    # Worth telling though no finding, by topic.
    remarks: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.profile = self.model.profile
        self.parts = dict(self.profile.parts)
        # The steps in which a detector has claimed much.
        self.disturbed = np.zeros(len(self.profile.steps), np.bool_)
        # The columns of the ranks already found late over a stretch, by the part that was long.
        self.late: dict[Part, list[int]] = {}
        self._peers: dict[Part, list[Peers]] = {}

    @cached_property
    def step_ns(self) -> float:
        """A usual step."""
        return median(self.model.recorded_times())

    @cached_property
    def least_ns(self) -> float:
        """Extra time a step below this is not worth a replay."""
        shortest = float(np.quantile(self.model.recorded_times(), 0.25))
        return max(0.7 * self.min_loss, 0.002) * max(shortest, 1.0)

    @cached_property
    def fewest_steps(self) -> int:
        """The shortest slow stretch that counts as lasting."""
        return fewest_steps(self.job.info.steps)

    @cached_property
    def steps_are_inferred(self) -> bool:
        return self.job.info.source == "trace" and (self._windows["step_source"] != "markers").any()

    @cached_property
    def least_blocked(self) -> Floats:
        """For each step, how long communication held up the rank that it held up least."""
        return np.asarray(np.fmin.reduce(self.profile.step_ns - self.profile.own, axis=1))

    @cached_property
    def unrest(self) -> float:
        """How much a typical rank's own time changes from one step to the next."""
        own = self.profile.own
        return robust_sigma(np.diff(row_medians(own[:, :: -(-own.shape[1] // 16)]))) / math.sqrt(2)

    @cached_property
    def ideal_times(self) -> Floats:
        return self.model.ideal_times()

    @cached_property
    def _windows(self) -> pl.DataFrame:
        return self.job.read("trace_windows", ["step_source", "loader_spans"])

    @cached_property
    def loader_is_marked(self) -> bool:
        """Else `dataload_ns` is only the gap before a step's first kernel."""
        if self.job.info.source == "trace":
            return bool(self._windows["loader_spans"].any())
        return self.job.info.source == "step_table"

    @property
    def warm(self) -> Mask:
        """All steps but the job's first, which pays for start-up and for starting the profiler."""
        return np.asarray(self.profile.steps != self.job.info.first_step)

    def peers(self, part: Part) -> list[Peers]:
        if part not in self._peers:
            self._peers[part] = []
            for stage, columns in self.profile.workers.stages.items():
                values = np.ascontiguousarray(of_ranks(self.parts[part], columns))
                self._peers[part].append(Peers(stage, columns, values, *typical_of_rows(values)))
        return self._peers[part]

    def each_part(self) -> Iterator[tuple[Part, Peers]]:
        for part in self.parts:
            for index in range(len(self.profile.workers.stages)):
                yield part, self.peers(part)[index]

    def claim(self, part: Part, amounts: Floats, *, evenly: bool = False) -> Saving:
        """Takes `amounts[step, rank]` away from later detectors, so nothing is counted twice."""
        self.parts[part] = self.parts[part] - np.nan_to_num(amounts)
        self.disturbed |= np.fmax.reduce(amounts, axis=1, initial=0.0) >= self.least_ns
        self._peers.pop(part, None)
        return self.model.saving(part, amounts, evenly=evenly)

    def nothing(self) -> Floats:
        return np.zeros(self.profile.own.shape)

    def ranks(self, columns: Integers) -> tuple[int, ...]:
        return tuple(self.profile.workers.rank[columns].tolist())

    def stage_of(self, peers: Peers) -> int | None:
        return peers.stage if len(self.profile.workers.stages) > 1 else None

    def span(self, affected: Mask) -> tuple[int, int]:
        steps = self.profile.steps[affected]
        return int(steps[0]), int(steps[-1])

    def rows(self, first: int, last: int) -> Mask:
        index = np.arange(len(self.profile.steps))
        return np.asarray((index >= first) & (index <= last))


Detector = Callable[[Case], Iterable[Suspicion]]
