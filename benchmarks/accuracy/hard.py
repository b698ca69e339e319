"""The hard set: faults that look like others, sound jobs that look sick, and damaged recordings.

A fault is planted only in input that could tell it apart. A step table cannot tell lasting long
documents from a slow GPU, so only traces get them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.accuracy.draws import Case, draw_noise, pick, weighted
from benchmarks.accuracy.ordinary import draw_layout, draw_table_recording, draw_trace_recording
from laggard.simulate.synthetic.spec import OPTIONAL_COLUMNS, Fault, Job, Layout, Recording

_COSTS = (0.05, 0.3)
_FLAT = ("ddp", "fsdp", "tensor")
_ANY = (*_FLAT, "context", "expert", "pipeline")


class Draft:
    """A case while its scenario fills it in."""

    def __init__(self, seed: int) -> None:
        self.seed, self.random = seed, np.random.default_rng([seed, 98])
        self.costs: list[float | None] = []
        self.decoy = False

    def start(self, *families: str, traced: bool | None = True, **job: Any) -> None:
        """Draws a healthy job. With `traced` None, it is as likely to be a table as a trace."""
        random = self.random
        traced = self.chance(0.5) if traced is None else traced
        ranks = weighted(random, {8: 6, 16: 4, 32: 1} if traced else {8: 2, 16: 2, 32: 2, 128: 1})
        self.family = pick(random, families)
        layout = draw_layout(random, self.family, ranks, lean=False)
        drawn = {
            "ranks": ranks,
            "steps": self.between(6, 12) if traced else self.between(120, 320),
            "layout": replace(layout, detailed=True, layers=min(layout.layers, 3)),
            "noise": draw_noise(random),
            "compute_ms": pick(random, (200.0, 600.0, 2000.0)),
            "first_step": pick(random, (0, 5, 1000)),
            "run_ahead": traced and self.chance(0.1),
        }
        self.job = Job(**drawn | job, seed=self.seed)
        self.recording: Recording = (
            draw_trace_recording(random, self.job) if traced else draw_table_recording(random)
        )
        self.record(gpus_per_host=min(8, self.job.ranks // 2))

    def chance(self, share: float) -> bool:
        return bool(self.random.random() < share)

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def rank(self) -> list[int]:
        return [self.between(0, self.job.ranks - 1)]

    def host(self) -> list[int]:
        size = self.recording.gpus_per_host
        first = self.rank()[0] // size * size
        return list(range(first, first + size))

    def step_at(self, low: float, high: float) -> int:
        return self.job.first_step + int(self.job.steps * self.random.uniform(low, high))

    def change(self, **job: Any) -> None:
        self.job = replace(self.job, **job)

    def record(self, **conditions: Any) -> None:
        self.recording = replace(self.recording, **conditions)

    def plant(self, cause: str, costs: tuple[float, float] | None = _COSTS, **fault: Any) -> None:
        """With `costs` None, the fault keeps the size given."""
        self.change(faults=[*self.job.faults, Fault(cause, **fault)])
        self.costs.append(costs and float(np.exp(self.random.uniform(*np.log(costs)))))

    def slow_gpu(self, costs: tuple[float, float] = _COSTS, **fault: Any) -> None:
        cause = pick(self.random, ("slow_worker", "throttling", "throttling", "slow_memory"))
        self.plant(cause, costs, **{"ranks": self.rank()} | fault)

    def maybe_late_rank(self) -> None:
        """Damage must neither invent a culprit nor hide one."""
        if self.chance(0.4):
            self.slow_gpu()
        elif self.chance(0.3):
            self.plant("data_loading", ranks=self.rank())


SCENARIOS: dict[str, Callable[[Draft], None]] = {}


def scenario(fill: Callable[[Draft], None]) -> None:
    SCENARIOS[fill.__name__] = fill


def hard_case(seed: int) -> Case:
    """Consecutive seeds go through the scenarios in turn, so a short run covers them all."""
    name, draft = list(SCENARIOS)[seed % len(SCENARIOS)], Draft(seed)
    SCENARIOS[name](draft)
    costs = tuple(draft.costs)
    return Case(f"hard-{seed}", name, draft.family, draft.job, draft.recording, costs, draft.decoy)


# Sound machines.


@scenario
def long_documents(draft: Draft) -> None:
    draft.start(*_FLAT, "pipeline")
    draft.plant("long_documents", ranks=draft.rank(), marked=draft.chance(0.5))


@scenario
def hot_expert(draft: Draft) -> None:
    draft.start("expert")
    draft.plant("busy_expert", (0.05, 0.18), ranks=draft.rank())


@scenario
def rank_0_evaluates(draft: Draft) -> None:
    draft.start("ddp", "fsdp", traced=None)
    if draft.recording.kind == "kineto":
        draft.change(steps=draft.between(16, 20))
    every = draft.between(4, max(5, draft.job.steps // 5))
    draft.plant("evaluation", ranks=[0], every=every, size=0.15 * every)


@scenario
def ranks_take_turns(draft: Draft) -> None:
    draft.start("ddp", "fsdp", traced=None)
    every = max(2, draft.job.steps // draft.between(6, 20))
    draft.plant("taking_turns", every=every, marked=draft.chance(0.5))


@scenario
def packed_sequences(draft: Draft) -> None:
    draft.start(*_FLAT, traced=None)
    draft.plant("packed_sequences", (0.05, 0.2), marked=draft.chance(0.5))


@scenario
def mixed_gpu_models(draft: Draft) -> None:
    draft.start(*_ANY)
    draft.plant("mixed_hardware", ranks=draft.host())


@scenario
def heavy_last_stage(draft: Draft) -> None:
    draft.start("pipeline", "interleaved", "combined", traced=None)
    draft.plant("loss_layer", (0.05, 0.2))


@scenario
def all_loaders_slow(draft: Draft) -> None:
    draft.start(*_ANY, traced=None)
    draft.plant("data_loading")


@scenario
def hidden_loading(draft: Draft) -> None:
    draft.start("ddp", "fsdp", run_ahead=True)
    # The first step has no earlier one to hide behind.
    later = draft.job.first_step + 1
    ranks, size = draft.rank() if draft.chance(0.5) else [], draft.random.uniform(0.1, 0.5)
    draft.plant("data_loading", None, ranks=ranks, size=size, first_step=later)


@scenario
def periodic_pause(draft: Draft) -> None:
    draft.start(*_FLAT, traced=None)
    if draft.recording.kind == "kineto":
        draft.change(steps=draft.between(16, 20))
    every = draft.between(3, max(4, draft.job.steps // 8))
    draft.plant("host_stall", ranks=draft.rank(), every=every, size=0.15 * every)


@scenario
def healthy_short_profile(draft: Draft) -> None:
    draft.start(*_ANY, steps=draft.between(1, 3))
    draft.change(noise=replace(draft.job.noise, slow_first_step=0))
    draft.record(late_start_ranks=(), step_markers=True)


# Slow machines.


@scenario
def throttled_gpu(draft: Draft) -> None:
    draft.start(*_ANY, "combined")
    draft.slow_gpu()


@scenario
def slow_gpu_in_short_profile(draft: Draft) -> None:
    SCENARIOS["healthy_short_profile"](draft)
    draft.slow_gpu()


@scenario
def throttles_on_and_off(draft: Draft) -> None:
    draft.start(*_FLAT, traced=None)
    every = max(3, draft.job.steps // draft.between(5, 15))
    draft.plant("throttling", (0.05, 0.2), ranks=draft.rank(), every=every)


@scenario
def degrades_gradually(draft: Draft) -> None:
    draft.start(*_FLAT, traced=None)
    draft.plant("degrading", (0.05, 0.2), ranks=draft.rank())


@scenario
def slow_copies(draft: Draft) -> None:
    draft.start(*_FLAT)
    draft.plant("slow_copies", (0.05, 0.15), ranks=draft.rank(), size=8)


@scenario
def most_ranks_slow(draft: Draft) -> None:
    draft.start("ddp", "fsdp")
    ranks = draft.job.ranks
    draft.record(gpus_per_host=ranks // 4)
    sound = draft.host()
    draft.slow_gpu(ranks=[rank for rank in range(ranks) if rank not in sound])


@scenario
def slow_host_holds_a_stage(draft: Draft) -> None:
    layout = Layout(pipeline=4, tensor=draft.between(1, 2), microbatches=4, detailed=True)
    draft.start("pipeline", ranks=pick(draft.random, (8, 16)), layout=layout, steps=5)
    draft.record(gpus_per_host=draft.job.stage_width)
    draft.slow_gpu(ranks=draft.host())


@scenario
def no_replicas(draft: Draft) -> None:
    tensor = pick(draft.random, (1, 2, 8))
    layout = Layout(tensor=tensor, pipeline=8 // tensor, layers=1, detailed=True)
    draft.start("tensor" if tensor == 8 else "pipeline", ranks=8, layout=layout, steps=5)
    draft.slow_gpu()


@scenario
def slow_gpu_among_packed_sequences(draft: Draft) -> None:
    draft.start(*_FLAT)
    draft.slow_gpu((0.12, 0.3))
    draft.plant("packed_sequences", (0.08, 0.2), marked=draft.chance(0.5))


@scenario
def slow_gpu_and_hot_expert(draft: Draft) -> None:
    draft.start("expert")
    [rank] = draft.rank()
    draft.slow_gpu((0.12, 0.25), ranks=[rank])
    draft.plant("busy_expert", (0.08, 0.16), ranks=[(rank + 1) % draft.job.ranks])


@scenario
def slow_host_is_replaced(draft: Draft) -> None:
    draft.start(*_FLAT, traced=False)
    restart, rank = draft.step_at(0.4, 0.7), draft.rank()
    draft.record(restart_step=restart, replaced_ranks=rank)
    draft.slow_gpu((0.05, 0.2), ranks=rank, last_step=restart - 1)


@scenario
def slow_host_gets_other_ranks(draft: Draft) -> None:
    draft.start("ddp", "fsdp", traced=False)
    restart, [rank] = draft.step_at(0.4, 0.6), draft.rank()
    draft.record(restart_step=restart)
    moved = (rank + draft.recording.gpus_per_host) % draft.job.ranks
    size = draft.random.uniform(0.2, 0.6)
    draft.plant("slow_worker", None, ranks=[rank], size=size, last_step=restart - 1)
    draft.plant("slow_worker", None, ranks=[moved], size=size, first_step=restart)


# Damaged recordings.


@scenario
def kernel_records_lost(draft: Draft) -> None:
    draft.start(*_FLAT)
    draft.record(lost_kernel_ranks=draft.rank() if draft.chance(0.6) else range(draft.job.ranks))
    draft.maybe_late_rank()


@scenario
def kernel_times_zeroed(draft: Draft) -> None:
    draft.start(*_FLAT)
    draft.record(zeroed_kernel_ranks=draft.rank())
    draft.maybe_late_rank()


@scenario
def profiler_starts_late(draft: Draft) -> None:
    draft.start(*_FLAT)
    draft.record(slow_profiler_ranks=draft.rank())
    draft.maybe_late_rank()


@scenario
def clock_jumps(draft: Draft) -> None:
    draft.start(*_FLAT, traced=draft.chance(0.7))
    steps = pick(draft.random, (-0.3, -0.05, 0.05, 0.3, 5))
    draft.record(clock_jump_ms=steps * draft.job.compute_ms)
    draft.maybe_late_rank()


@scenario
def window_cut_by_the_clock(draft: Draft) -> None:
    draft.start(*_FLAT)
    # A first step that is mostly cut off would count in the truth but not in the trace.
    draft.change(noise=replace(draft.job.noise, slow_first_step=0))
    draft.record(cut_window=True, step_markers=False)
    draft.maybe_late_rank()


@scenario
def compute_holds_wait(draft: Draft) -> None:
    draft.start("ddp", "fsdp", traced=False)
    draft.record(compute_holds_wait=True)
    # Only loading has a column of its own there, so a slow GPU could not be told.
    draft.plant("data_loading", ranks=draft.rank() if draft.chance(0.5) else draft.host())


@scenario
def loading_between_steps(draft: Draft) -> None:
    draft.start(*_FLAT, traced=False)
    draft.record(loading_between_steps=True)
    if draft.chance(0.7):
        draft.plant("data_loading", ranks=draft.rank())


@scenario
def pipeline_without_stages(draft: Draft) -> None:
    draft.start("pipeline", traced=False)
    draft.record(columns=[name for name in OPTIONAL_COLUMNS if name != "stage"])
    draft.plant("loss_layer", (0.05, 0.2))
    draft.decoy = True
