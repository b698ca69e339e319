"""What each fault does to the conditions that the job runs under."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laggard.kernels.simulation import synthetic_job as vm
from laggard.simulate.checks import require
from laggard.simulate.synthetic.groups import DIMENSION_ROWS, LINK, Groups
from laggard.simulate.synthetic.spec import FINDING_CAUSES, NEED_RANKS, Fault, Job

_DEFAULT_PERIOD = {
    "gc_pause": 10,
    "checkpoint": 10,
    "outlier_input": 12,
    "evaluation": 10,
    "taking_turns": 5,
}
# Causes in which the ranks given are at fault, and not merely where it strikes.
_BLAMES_RANKS = {*NEED_RANKS, "data_loading", "gc_pause"} - {"busy_expert"}
# The part of a fault's size by which it slows each kind of operator.
_LOWER_CLOCK = {vm.MATMUL: 1.0, vm.ATTENTION: 0.9, vm.MEMORY_BOUND: 0.25}
_LOWER_BANDWIDTH = {vm.MATMUL: 0.3, vm.ATTENTION: 0.4, vm.MEMORY_BOUND: 1.0}
_OLDER_MODEL = {vm.MATMUL: 0.7, vm.ATTENTION: 0.85, vm.MEMORY_BOUND: 1.0}
# Throttling switches at irregular steps, in a pattern that repeats after this many switches.
_SWITCHES = 1021


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps, their conditions, and how much of their work the input shows."""

    steps: NDArray[np.int64]
    conditions: vm.Conditions
    # [step, microbatch, rank] multipliers of the token count, and [step, rank] of model width.
    tokens: NDArray[np.float64]
    width: NDArray[np.float64]
    # [step, rank] multipliers of the length of the documents that fill those tokens.
    document_length: NDArray[np.float64]


class Planted:
    """A fault bound to a job."""

    def __init__(self, job: Job, groups: Groups, number: int) -> None:
        self.job, self.groups, self.number = job, groups, number
        self.fault: Fault = job.faults[number]
        self.ranks = np.unique(self.fault.ranks) if self.fault.ranks else np.arange(job.ranks)
        self.period = self.fault.every or _DEFAULT_PERIOD.get(self.fault.cause, 1)
        self.host_ns = self.fault.size * job.compute_ms * 1e6
        self.channels = self._channels() if self.fault.cause == "network" else np.arange(0)
        self.struck: tuple[int, int] | None = None
        self.unlucky_replicas: set[int] = set()

    @property
    def culprits(self) -> list[int]:
        if self.fault.cause == "long_documents":
            return self.ranks_of(self.groups.replica[self.ranks])
        return sorted(set(self.fault.ranks)) if self.fault.cause in _BLAMES_RANKS else []

    @property
    def stage(self) -> int | None:
        if FINDING_CAUSES[self.fault.cause] != "stage_imbalance":
            return None
        return self.job.layout.pipeline - 1 if self.fault.stage is None else self.fault.stage

    def apply(self, stretch: Stretch) -> None:
        first, last = self.job.span_of(self.fault)
        rows = np.flatnonzero((stretch.steps >= first) & (stretch.steps <= last))
        rows = rows[self._strikes(stretch.steps[rows] - first)]
        random = np.random.default_rng([self.job.seed, 1, self.number, int(stretch.steps[0])])
        if len(rows):
            _EFFECTS[self.fault.cause](self, stretch, rows, random)
            began = self.struck[0] if self.struck else int(stretch.steps[rows[0]])
            self.struck = began, int(stretch.steps[rows[-1]])

    def _strikes(self, since_first: NDArray[np.int64]) -> NDArray[np.bool_]:
        periods, phase = np.divmod(since_first, self.period)
        if self.fault.cause in ("gc_pause", "taking_turns"):
            return np.ones(len(phase), bool)
        if self.fault.cause == "throttling" and self.fault.every:
            random = np.random.default_rng([self.job.seed, 2, self.number])
            switch = random.integers(0, self.period, _SWITCHES)[periods % _SWITCHES]
            return np.asarray((periods + (phase >= switch)) % 2 == 1)
        # Mid-period, so that a rare event falls on neither the first step nor the last.
        return np.asarray(phase == self.period // 2)

    def ranks_of(self, replicas: ArrayLike) -> list[int]:
        return list(np.flatnonzero(np.isin(self.groups.replica, replicas)).tolist())

    def busy_experts(self) -> NDArray[np.bool_]:
        """The ranks that hold the same expert as those given, on every replica."""
        expert = self.groups.stage * self.job.ranks + self.groups.replica % self.job.layout.expert
        return np.isin(expert, expert[self.ranks])

    def _channels(self) -> NDArray[np.int64]:
        fault, groups = self.fault, self.groups
        if fault.dimension is None and not fault.ranks:
            return np.arange(groups.channels)
        dimension = fault.dimension or "data"
        row = DIMENSION_ROWS[dimension]
        require(groups.has(row), f"network: this layout has no {dimension}-parallel groups")
        if row != LINK or not fault.ranks:
            return np.unique(groups.channel[row, self.ranks])
        ends = self.ranks.tolist()
        require(
            len(ends) == 2 and ends[1] - ends[0] == self.job.stage_width,
            "network: a pipeline link needs the two ranks that it joins, such as "
            f"ranks=0+{self.job.stage_width}",
        )
        return groups.channel[LINK, ends[:1]]


Rows = NDArray[np.intp]
Random = np.random.Generator
Effect = Callable[[Planted, Stretch, Rows, Random], None]


def _slow_worker(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    stretch.conditions.kernel_time[np.ix_(rows, planted.ranks)] *= 1 + planted.fault.size


def _slow_operators(parts: dict[int, float]) -> Effect:
    def effect(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
        for operator, part in parts.items():
            times = stretch.conditions.operator_time[:, operator]
            times[np.ix_(rows, planted.ranks)] *= 1 + part * planted.fault.size

    return effect


def _degrading(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    first, last = planted.job.span_of(planted.fault)
    progress = (stretch.steps[rows, None] - first + 1) / (last - first + 1)
    stretch.conditions.kernel_time[np.ix_(rows, planted.ranks)] *= 1 + planted.fault.size * progress


def _delay(field: str) -> Effect:
    def effect(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
        lengths = planted.host_ns * random.uniform(0.85, 1.15, (len(rows), len(planted.ranks)))
        getattr(stretch.conditions, field)[np.ix_(rows, planted.ranks)] += lengths

    return effect


def _gc_pause(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    count, period = len(planted.ranks), planted.period
    turns = np.random.default_rng([planted.job.seed, 2, planted.number]).permutation(count)
    phase = turns * period // count
    due = (stretch.steps[rows, None] - planted.job.first_step) % period == phase
    pauses = stretch.conditions.gc_ns if planted.fault.marked else stretch.conditions.stall_ns
    lengths = planted.host_ns * random.uniform(0.85, 1.15, due.shape)
    pauses[np.ix_(rows, planted.ranks)] += due * lengths


def _scale_input(
    planted: Planted, stretch: Stretch, rows: Rows, by_replica: NDArray[np.float64]
) -> None:
    factor = by_replica[:, :, planted.groups.replica]
    stretch.conditions.work[rows] *= factor
    if planted.fault.marked:
        stretch.tokens[rows] *= factor


def _outlier_input(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    factor = np.ones((len(rows), 1, planted.job.replicas))
    unlucky = planted.groups.replica[random.choice(planted.ranks, len(rows))]
    planted.unlucky_replicas.update(unlucky.tolist())
    factor[np.arange(len(rows)), 0, unlucky] += planted.fault.size
    _scale_input(planted, stretch, rows, factor)


def _sequence_imbalance(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    shape = (len(rows), planted.job.layout.microbatches, planted.job.replicas)
    factor = random.lognormal(0, np.sqrt(np.log1p(planted.fault.size**2)), shape)
    # Work is only moved, so the job without the fault is the job packed evenly.
    _scale_input(planted, stretch, rows, factor / factor.mean(axis=(1, 2), keepdims=True))


def _scale_documents(
    planted: Planted, stretch: Stretch, rows: Rows, by_replica: NDArray[np.float64]
) -> None:
    """Among equal tokens, only attention depends on how long the documents are."""
    factor = by_replica[:, planted.groups.replica]
    stretch.conditions.operator_time[rows, vm.ATTENTION] *= factor
    if planted.fault.marked:
        stretch.document_length[rows] *= factor


def _long_documents(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    factor = np.ones((len(rows), planted.job.replicas))
    factor[:, planted.groups.replica[planted.ranks]] += planted.fault.size
    _scale_documents(planted, stretch, rows, factor)


def _taking_turns(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    replicas = np.unique(planted.groups.replica[planted.ranks])
    order = np.random.default_rng([planted.job.seed, 2, planted.number]).permutation(replicas)
    turn = (stretch.steps[rows] - planted.job.first_step) // planted.period
    unlucky = order[turn % len(order)]
    planted.unlucky_replicas.update(unlucky.tolist())
    factor = np.ones((len(rows), planted.job.replicas))
    factor[np.arange(len(rows)), unlucky] += planted.fault.size
    _scale_documents(planted, stretch, rows, factor)


def _packed_sequences(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    shape = (len(rows), planted.job.replicas)
    factor = random.lognormal(0, np.sqrt(np.log1p(planted.fault.size**2)), shape)
    _scale_documents(planted, stretch, rows, factor / factor.mean(axis=1, keepdims=True))


def _evaluation(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    # The forward pass of one microbatch is this part of a step's compute.
    batches = planted.fault.size * 3 * planted.job.layout.microbatches
    stretch.conditions.operator_time[:, vm.EVALUATION][np.ix_(rows, planted.ranks)] += batches


def _loss_layer(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    # Work is only moved, so the job without the fault is the job with balanced stages.
    shrink = 1 / (1 + planted.fault.size / planted.job.layout.pipeline)
    stretch.conditions.work[rows] *= shrink
    stretch.conditions.operator_time[rows, vm.LOSS] += planted.fault.size


def _stage_imbalance(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    factor = 1 + planted.fault.size * (planted.groups.stage == planted.stage)
    stretch.conditions.work[rows] *= factor / factor.mean()
    stretch.width[rows] *= factor / factor.mean()


def _busy_expert(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    factor = (1 + planted.fault.size * planted.busy_experts()).reshape(-1, planted.job.stage_width)
    stretch.conditions.expert_work[rows] *= (factor / factor.mean(axis=1, keepdims=True)).ravel()


def _network(planted: Planted, stretch: Stretch, rows: Rows, random: Random) -> None:
    stretch.conditions.transfer[np.ix_(rows, planted.channels)] *= 1 + planted.fault.size


_EFFECTS: dict[str, Effect] = {
    "slow_worker": _slow_worker,
    "throttling": _slow_operators(_LOWER_CLOCK),
    "degrading": _degrading,
    "slow_memory": _slow_operators(_LOWER_BANDWIDTH),
    "slow_copies": _slow_operators({vm.HOST_COPY: 1.0}),
    "mixed_hardware": _slow_operators(_OLDER_MODEL),
    "data_loading": _delay("load_ns"),
    "gc_pause": _gc_pause,
    "host_stall": _delay("stall_ns"),
    "checkpoint": _delay("save_ns"),
    "outlier_input": _outlier_input,
    "sequence_imbalance": _sequence_imbalance,
    "stage_imbalance": _stage_imbalance,
    "busy_expert": _busy_expert,
    "long_documents": _long_documents,
    "taking_turns": _taking_turns,
    "packed_sequences": _packed_sequences,
    "evaluation": _evaluation,
    "loss_layer": _loss_layer,
    "network": _network,
}
