"""Pipeline schedules with uneven stages, slow links and stalls, timed by the replay engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from laggard.result import Result
from laggard.simulate.checks import one_of, whole
from laggard.simulate.models.pipeline_model import (
    ADAPTABLE,
    MAX_PASSES_A_STEP,
    SCHEDULES,
    PipelineModel,
    StagePass,
)
from laggard.simulate.models.sampling import Interval


@dataclass(frozen=True, kw_only=True)
class StageLoad(Result):
    stage: int
    idle_fraction: float
    warmup_forwards: int
    # Microbatches whose activations it holds at once.
    peak_activations: float


@dataclass(frozen=True, kw_only=True)
class LinkRemedy(Result):
    """The same pipeline with PipeMorph's remedies for a slow link on or off."""

    adapt_warmup: bool
    host_transfers: bool
    step_s: float
    step_interval_s: Interval
    # Over the pipeline with neither.
    speedup: float
    # The most that any stage holds.
    peak_activations: float


@dataclass(frozen=True, kw_only=True)
class PipelineResult(Result):
    """Means over the draws, with 95% intervals."""

    schedule: str
    step_s: float
    step_interval_s: Interval
    # The same schedule with even stages, and without slow links, stalls or noise.
    ideal_step_s: float
    efficiency: float
    idle_fraction: float
    unavoidable_idle_fraction: float
    # Each step in turn, which shows how much of a stall spills into the next.
    by_step_s: list[float]
    stages: list[StageLoad]
    # Empty without a slow link.
    remedies: list[LinkRemedy]
    # The first step of one draw.
    timeline: list[StagePass]


def pipeline(
    *,
    schedule: str = "1f1b",
    stages: int = 4,
    microbatches: int = 12,
    chunks: int | None = None,
    forward_ms: float = 10.0,
    backward_ms: float = 20.0,
    optimizer_ms: float = 0.0,
    stage_loads: Sequence[float] = (),
    transfer_ms: float = 0.0,
    slow_link: int = 0,
    link_delay_ms: float = 0.0,
    adapt_warmup: bool = False,
    host_transfers: bool = False,
    stall_ms: float = 0.0,
    stall_stage: int = 0,
    stall_step: int = 0,
    variability: float = 0.0,
    steps: int = 4,
    draws: int = 200,
    seed: int = 0,
) -> PipelineResult:
    """Step time, bubbles and activation memory of one pipeline.

    `forward_ms` and `backward_ms` are for one microbatch on one stage, times that stage's entry in
    `stage_loads`. Link i joins stage i to the next. The stall follows `stall_step` on its stage.
    """
    one_of(SCHEDULES, schedule=schedule)
    if chunks is None:
        chunks = 2 if schedule == "interleaved" else 1
    whole(1, MAX_PASSES_A_STEP, stages=stages)
    model = PipelineModel(
        schedule=schedule,
        stages=stages,
        microbatches=microbatches,
        chunks=chunks,
        forward_ms=forward_ms,
        backward_ms=backward_ms,
        optimizer_ms=optimizer_ms,
        loads=tuple(stage_loads) or (1.0,) * stages,
        transfer_ms=transfer_ms,
        slow_link=slow_link,
        link_delay_ms=link_delay_ms,
        adapt_warmup=adapt_warmup,
        host_transfers=host_transfers,
        stall_ms=stall_ms,
        stall_stage=stall_stage,
        stall_step=stall_step,
        variability=variability,
        steps=steps,
        draws=draws,
        seed=seed,
    )
    model.check()
    run, ideal = model.run(), model.ideal().run()
    idle = 1 - run.busy_s / run.step.value
    return PipelineResult(
        schedule=schedule,
        step_s=run.step.value,
        step_interval_s=run.step.interval,
        ideal_step_s=ideal.step.value,
        efficiency=ideal.step.value / run.step.value,
        idle_fraction=float(idle.mean()),
        unavoidable_idle_fraction=float(1 - ideal.busy_s.mean() / ideal.step.value),
        by_step_s=run.by_step_s.tolist(),
        stages=[
            StageLoad(
                stage=stage, idle_fraction=share, warmup_forwards=ahead, peak_activations=peak
            )
            for stage, (share, ahead, peak) in enumerate(
                zip(idle.tolist(), model.warmup(), run.peaks, strict=True)
            )
        ],
        remedies=_remedies(model) if link_delay_ms else [],
        timeline=run.timeline,
    )


def _remedies(model: PipelineModel) -> list[LinkRemedy]:
    runs = {
        (adapt, host): replace(model, adapt_warmup=adapt, host_transfers=host).run()
        for host in (False, True)
        for adapt in ((False, True) if model.schedule in ADAPTABLE else (False,))
    }
    return [
        LinkRemedy(
            adapt_warmup=adapt,
            host_transfers=host,
            step_s=run.step.value,
            step_interval_s=run.step.interval,
            speedup=runs[False, False].step.value / run.step.value,
            peak_activations=max(run.peaks),
        )
        for (adapt, host), run in runs.items()
    ]
