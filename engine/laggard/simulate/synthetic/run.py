"""Runs a synthetic job, with any subset of its faults, a stretch of steps at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.simulation import synthetic_job as vm
from laggard.simulate.synthetic.faults import Planted, Stretch
from laggard.simulate.synthetic.groups import make_groups
from laggard.simulate.synthetic.program import CLOCKS, build_program
from laggard.simulate.synthetic.spec import Job

TOKENS_PER_MICROBATCH = 4096
_STRETCH_CELLS = 2**18
# Ranks do not open their first step at the same moment.
_START_SCATTER = 0.01
_PROFILER_START_NS = 12e9


@dataclass(frozen=True)
class Measured:
    """What happened in a stretch of steps, on the true clock, in nanoseconds from the start."""

    stretch: Stretch
    # [step, measure, rank]
    totals: NDArray[np.float64]
    # [step, when, instruction, member of the stage]; the last step only, unless asked for.
    times: NDArray[np.float64]


class Simulation:
    """One job's machines. Every run meets the same noise."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.groups = make_groups(job)
        self.program = build_program(job, self.groups)
        self.faults = [Planted(job, self.groups, number) for number in range(len(job.faults))]
        # The mean time of a rank from its first step to its last, in the latest complete run.
        self.elapsed_ns = 0.0
        random = np.random.default_rng([job.seed, 0])
        self._gpu_time = 1 + job.noise.gpu_spread * random.uniform(-0.5, 0.5, job.ranks)
        self._drift_phase = random.uniform(0, 2 * np.pi, job.ranks).astype(np.float32)
        self._drift_rate = (2 * np.pi / random.uniform(50, 500, job.ranks)).astype(np.float32)
        self._warm_up = job.noise.slow_first_step * random.uniform(0.6, 1.0, job.ranks)
        self._began = random.uniform(0, _START_SCATTER * job.compute_ms * 1e6, job.ranks)
        self._machine = vm.Machine(
            np.array([instruction[: vm.OPERATOR + 1] for instruction in self.program], np.int64),
            self.groups.channel,
            _noise_table(),
            float(job.noise.jitter),
            float(job.noise.overlap_slowdown),
            job.seed,
        )

    def run(
        self, faults: Sequence[Planted], *, keep_times: bool = False, held_up: Sequence[int] = ()
    ) -> Iterator[Measured]:
        """The ranks in `held_up` begin their first step seconds after the others."""
        job = self.job
        clocks = np.zeros((CLOCKS, job.ranks))
        began = self._began + _PROFILER_START_NS * np.isin(np.arange(job.ranks), held_up)
        clocks[vm.STEP_BEGAN], clocks[vm.HOST] = began, began + 20_000
        length = max(1, _STRETCH_CELLS // (job.ranks * job.layout.microbatches))
        for first in range(0, job.steps, length):
            stretch = self._healthy(np.arange(first, min(first + length, job.steps)))
            for fault in faults:
                fault.apply(stretch)
            count = len(stretch.steps)
            totals = np.zeros((count, vm.LOADING + 1, job.ranks))
            times = np.zeros((count if keep_times else 1, 3, len(self.program), job.stage_width))
            vm.run_steps(self._machine, stretch.conditions, first, clocks, times, totals)
            yield Measured(stretch, totals, times)
        self.elapsed_ns = float(np.mean(clocks[vm.STEP_BEGAN] - self._began))

    def time_with(self, faults: Sequence[Planted]) -> float:
        """How long the job takes with only these faults."""
        for _ in self.run(faults):
            pass
        return self.elapsed_ns

    def _healthy(self, positions: NDArray[np.int64]) -> Stretch:
        job = self.job
        shape = (len(positions), job.ranks)
        by_microbatch = (len(positions), job.layout.microbatches, job.ranks)
        wander = np.sin(
            positions[:, None].astype(np.float32) * self._drift_rate + self._drift_phase
        )
        operator_time = np.zeros((len(positions), vm.LOSS + 1, job.ranks))
        operator_time[:, : vm.EVALUATION] = 1
        conditions = vm.Conditions(
            kernel_time=self._gpu_time * (1 + job.noise.drift * wander),
            operator_time=operator_time,
            work=np.ones(by_microbatch),
            expert_work=np.ones(shape),
            transfer=np.ones((len(positions), self.groups.channels)),
            load_ns=np.zeros(shape),
            gc_ns=np.zeros(shape),
            stall_ns=np.zeros(shape),
            save_ns=np.zeros(shape),
        )
        if positions[0] == 0:
            # Loader workers start, memory is allocated and kernels are tuned.
            conditions.kernel_time[0] *= 1 + self._warm_up / 3
            conditions.load_ns[0] = conditions.stall_ns[0] = (
                self._warm_up * job.compute_ms * 1e6 / 3
            )
        steps = positions + job.first_step
        return Stretch(steps, conditions, np.ones(by_microbatch), np.ones(shape), np.ones(shape))


@cache
def _noise_table() -> NDArray[np.float64]:
    """Quantiles of a logistic body with a Pareto tail of delays: 1 in 1,000 is 20 scales late."""
    size = 2**vm.NOISE_BITS
    chance = (np.arange(size) + 0.5) / size
    draws = 0.4 * np.log(chance / (1 - chance)) + 0.55 / np.sqrt(1 - chance)
    return np.asarray(draws - np.median(draws))
