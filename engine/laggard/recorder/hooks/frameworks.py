"""Takes stages, global steps, saves and evaluations from the frameworks that know them."""

import functools
from typing import Any

from ..patching import Function, when_imported, wrap
from ..session import Session
from .boundaries import boundaries
from .loop import Loop, saving
from .wrappers import observed, timed


def install() -> None:
    when_imported("torch.distributed.pipelining.schedules", _hook_pipelines)
    when_imported("transformers.trainer", _hook_transformers)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.loops.training_epoch_loop", _hook_lightning_steps)
        when_imported(f"{package}.loops.evaluation_loop", _hook_lightning_evaluation)
        when_imported(f"{package}.trainer.trainer", _hook_lightning_saves)
    when_imported("deepspeed.runtime.engine", _hook_deepspeed)
    when_imported("megatron.core.parallel_state", _hook_megatron)


def _evaluating() -> Any:
    def begin(session: Session, owner: Any, *_: Any, **__: Any) -> None:
        loop = session.tracker(Loop)
        loop.presumes = False
        loop.resume_training()
        loop.begin_evaluation(owner)

    def end(session: Session, owner: Any, *_: Any, **__: Any) -> None:
        session.tracker(Loop).end_evaluation(owner)

    return observed(begin, end)


def _take_over(session: Session, framework: str, steps_done: int) -> None:
    if steps := boundaries(session):
        steps.take_over(framework, steps_done + 1)


def _end_step(session: Session, framework: str, global_step: int) -> None:
    """A framework's step has the number that it shows once the step is done."""
    steps = boundaries(session)
    if steps and steps.framework == framework and global_step != steps.number - 1:
        steps.number = global_step + 1
        session.end_step(global_step)


def _set_stage(session: Session, stage: int, microbatches: int | None) -> None:
    who = session.who
    who.stage = stage if who.stage is None else who.stage
    who.microbatches = microbatches


def _hook_pipelines(schedules: Any) -> None:
    for schedule in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        wrap(schedule, "step", observed(_before_schedule, _after_schedule))


def _before_schedule(session: Session, schedule: Any, *_: Any, **__: Any) -> None:
    stages = getattr(schedule, "_stages", None) or [schedule._stage]
    if schedule._has_backward:
        # A rank that holds several stages goes by its first.
        _set_stage(session, min(stage.stage_index for stage in stages), schedule._n_microbatches)


def _after_schedule(session: Session, schedule: Any, *_: Any, **__: Any) -> None:
    if schedule._has_backward:
        # Zero-bubble schedules compute gradients without a plain backward pass.
        session.tracker(Loop).backward_passes += 1
        if (steps := boundaries(session)) and not steps.has_optimizer:
            steps.end()


def _hook_transformers(module: Any) -> None:
    def begin(session: Session, handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
        session.tracker(Loop).presumes = False
        _take_over(session, "transformers", state.global_step)

    def end(session: Session, handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
        _end_step(session, "transformers", state.global_step)

    wrap(module.CallbackHandler, "on_train_begin", observed(after=begin))
    wrap(module.CallbackHandler, "on_step_end", observed(after=end))
    wrap(module.Trainer, "training_step", observed(before=_count_tokens))
    wrap(module.Trainer, "evaluate", _evaluating())
    wrap(module.Trainer, "_save_checkpoint", timed(saving))


def _count_tokens(session: Session, *args: Any, **kwargs: Any) -> None:
    """Padding included, as it costs as much. The shape is known without the device."""
    inputs = args[2] if len(args) > 2 else kwargs.get("inputs")
    ids = inputs.get("input_ids") if inputs is not None and hasattr(inputs, "get") else None
    if ids is not None and hasattr(ids, "numel"):
        session.tokens = (session.tokens or 0) + ids.numel()


def _hook_lightning_steps(module: Any) -> None:
    def begin(session: Session, loop: Any, *_: Any, **__: Any) -> None:
        session.tracker(Loop).presumes = False
        _take_over(session, "lightning", loop.trainer.global_step)

    def end(session: Session, loop: Any, *_: Any, **__: Any) -> None:
        _end_step(session, "lightning", loop.trainer.global_step)

    wrap(module._TrainingEpochLoop, "advance", observed(begin, end))


def _hook_lightning_evaluation(module: Any) -> None:
    wrap(module._EvaluationLoop, "run", _evaluating())


def _hook_lightning_saves(module: Any) -> None:
    wrap(module.Trainer, "save_checkpoint", timed(saving))


def _hook_deepspeed(module: Any) -> None:
    def begin(session: Session, engine: Any, *_: Any, **__: Any) -> None:
        _take_over(session, "deepspeed", engine.global_steps)
        if getattr(engine, "num_stages", 1) > 1:
            _set_stage(session, engine.stage_id, engine.micro_batches)

    def end(session: Session, engine: Any, *_: Any, **__: Any) -> None:
        _end_step(session, "deepspeed", engine.global_steps)

    wrap(module.DeepSpeedEngine, "_take_model_step", observed(begin, end))
    wrap(module.DeepSpeedEngine, "save_checkpoint", timed(saving))


def _hook_megatron(state: Any) -> None:
    after: Function = functools.partial(_after_megatron_groups, state)
    wrap(state, "initialize_model_parallel", observed(after=after))


def _after_megatron_groups(state: Any, session: Session, *_: Any, **__: Any) -> None:
    if state.get_pipeline_model_parallel_world_size() > 1:
        _set_stage(session, state.get_pipeline_model_parallel_rank(), None)
