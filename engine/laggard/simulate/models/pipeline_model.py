"""One pipeline's parameters, and its timing by the replay engine."""

import math
from dataclasses import dataclass, replace

import numpy as np

from laggard.kernels.graph.replay import finish_times
from laggard.result import Result
from laggard.simulate.checks import require, whole, within
from laggard.simulate.models import pipeline_graph as nodes
from laggard.simulate.models.sampling import MAX_MS, Floats, Mean, mean_of, seeded
from laggard.timeline import schedules

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
ADAPTABLE = ("1f1b", "zero-bubble")
MAX_PASSES_A_STEP = 100_000
_MAX_PASSES = 1_000_000
_BATCH_CELLS = 2**22
_KIND_NAMES = ("forward", "backward", "weight", "optimizer")


@dataclass(frozen=True, kw_only=True)
class StagePass(Result):
    """A bar of the timeline. The optimizer's has no microbatch."""

    stage: int
    kind: str
    microbatch: int | None
    start_s: float
    end_s: float


@dataclass(frozen=True)
class PipelineRun:
    step: Mean
    by_step_s: Floats
    # By stage.
    busy_s: Floats
    peaks: list[float]
    timeline: list[StagePass]


@dataclass(frozen=True)
class PipelineModel:
    schedule: str
    stages: int
    microbatches: int
    chunks: int
    forward_ms: float
    backward_ms: float
    optimizer_ms: float
    loads: tuple[float, ...]
    transfer_ms: float
    slow_link: int
    link_delay_ms: float
    adapt_warmup: bool
    host_transfers: bool
    stall_ms: float
    stall_stage: int
    stall_step: int
    variability: float
    steps: int
    draws: int
    seed: int

    def check(self) -> None:
        whole(1, _MAX_PASSES, microbatches=self.microbatches, chunks=self.chunks, steps=self.steps)
        whole(2, 10_000, draws=self.draws)
        within(0.001, MAX_MS, forward_ms=self.forward_ms, backward_ms=self.backward_ms)
        within(0, MAX_MS, optimizer_ms=self.optimizer_ms, transfer_ms=self.transfer_ms)
        within(0, MAX_MS, link_delay_ms=self.link_delay_ms, stall_ms=self.stall_ms)
        within(0, 1, variability=self.variability)
        whole(0, self.stages - 1, stall_stage=self.stall_stage)
        require(len(self.loads) == self.stages, f"stage_loads needs {self.stages} numbers")
        for load in self.loads:
            within(0.001, 1000, stage_loads=load)
        if self.link_delay_ms or self.slow_link:
            require(self.stages > 1, "a pipeline of one stage has no link to slow")
            whole(0, self.stages - (1 if self.chunks > 1 else 2), slow_link=self.slow_link)
        if self.stall_ms or self.stall_step:
            require(
                self.stall_step < self.steps - 1,
                "a step must follow stall_step, so it cannot be the last step",
            )
            whole(0, self.steps, stall_step=self.stall_step)
        if self.schedule == "interleaved":
            require(self.chunks > 1 and self.stages > 1, "interleaving needs 2 chunks and 2 stages")
            require(
                self.microbatches % self.stages == 0,
                f"interleaving needs microbatches that are a multiple of the {self.stages} stages",
            )
        else:
            require(self.chunks == 1, "chunks apply only to the interleaved schedule")
        require(
            not self.adapt_warmup or self.schedule in ADAPTABLE,
            "adapt_warmup applies only to 1f1b and zero-bubble",
        )
        passes = self.stages * self.microbatches * self.chunks
        require(
            passes <= MAX_PASSES_A_STEP and passes * self.steps <= _MAX_PASSES,
            f"stages x microbatches x chunks must be at most {MAX_PASSES_A_STEP:,}, and "
            f"{_MAX_PASSES:,} over all steps",
        )

    def ideal(self) -> "PipelineModel":
        even = (sum(self.loads) / self.stages,) * self.stages
        return replace(self, loads=even, link_delay_ms=0, stall_ms=0, variability=0)

    def warmup(self) -> list[int]:
        passes = self.microbatches * self.chunks
        if self.schedule == "gpipe":
            return [passes] * self.stages
        ahead = schedules.default_warmup(self.stages, self.chunks)
        if self.adapt_warmup and self.link_delay_ms:
            # The stage before the link leads the next by ceil(delay / forward) + 2, not by 1.
            forward_ms = self.forward_ms * self.loads[self.slow_link]
            for stage in range(self.slow_link + 1):
                ahead[stage] += math.ceil(self.link_delay_ms / forward_ms) + 1
        return [min(count, passes) for count in ahead]

    def run(self) -> PipelineRun:
        orders = [
            schedules.alternating(self.stages, self.microbatches, self.chunks, ahead)
            for ahead in self.warmup()
        ]
        if self.schedule == "zero-bubble":
            orders = [schedules.with_deferred_weights(o, stage) for stage, o in enumerate(orders)]
        graph = nodes.build_graph(orders, self.chunks, self.steps, self.host_transfers)
        nominal, computes = self._nominal(graph), graph.kind <= nodes.OPTIMIZER
        random, draws = seeded(self.seed), self.draws if self.variability else 2
        batch = max(1, _BATCH_CELLS // nominal.size)
        ends, busy = [], np.zeros(len(graph.kind))
        for first in range(0, draws, batch):
            noise = random.standard_normal((*nominal.shape, min(batch, draws - first)))
            factor = np.maximum(0, 1 + self.variability * computes[:, None] * noise)
            durations = nominal[..., None] * factor
            finish = finish_times(graph.dag, durations.reshape(nominal.size, -1))
            finish = finish.reshape(durations.shape)
            ends.append(finish[:, graph.kind == nodes.OPTIMIZER].max(axis=1))
            busy += durations.sum(axis=(0, 2)) * computes / (draws * self.steps)
        step_ends = np.concatenate(ends, axis=1)
        return PipelineRun(
            mean_of(step_ends[-1] / self.steps),
            np.diff(step_ends.mean(axis=1), prepend=0),
            np.asarray(np.bincount(graph.stage, busy), np.float64),
            [schedules.peak_activations(order, self.chunks) for order in orders],
            _timeline(graph, durations[0, :, 0], finish[0, :, 0]),
        )

    def _nominal(self, graph: nodes.PipelineGraph) -> Floats:
        """Seconds, by [step, node]."""
        # Zero-bubble splits the backward pass evenly, into input and weight gradients.
        backward = self.backward_ms / (2 if self.schedule == "zero-bubble" else 1)
        by_kind = [self.forward_ms, backward, backward, self.optimizer_ms, 0, self.transfer_ms]
        step = np.array(by_kind, np.float64)[graph.kind]
        step *= np.where(
            graph.kind <= nodes.WEIGHT, np.take(self.loads, graph.stage) / self.chunks, 1
        )
        step[(graph.kind == nodes.TRANSFER) & (graph.stage == self.slow_link)] += self.link_delay_ms
        nominal = np.tile(step, (self.steps, 1))
        if self.stall_ms:
            stall = (graph.kind == nodes.STALL) & (graph.stage == self.stall_stage)
            nominal[self.stall_step, stall] = self.stall_ms
        return nominal / 1e3


def _timeline(graph: nodes.PipelineGraph, durations: Floats, finish: Floats) -> list[StagePass]:
    shown = (graph.kind <= nodes.OPTIMIZER) & (durations > 0)
    columns = (graph.stage, graph.kind, graph.microbatch, finish - durations, finish)
    return [
        StagePass(
            stage=stage,
            kind=_KIND_NAMES[kind],
            microbatch=None if microbatch < 0 else microbatch,
            start_s=start,
            end_s=end,
        )
        for stage, kind, microbatch, start, end in zip(
            *(column[shown].tolist() for column in columns), strict=True
        )
    ]
