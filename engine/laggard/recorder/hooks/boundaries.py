"""Finds where steps end, and their numbers, in a job that does not say."""

import sys
import weakref
from typing import Any

from ..patching import when_imported, wrap
from ..session import Active, Session, Tracker
from .loop import Loop
from .wrappers import observed, safely


class Boundaries(Tracker):
    """A step ends when the leading optimizer steps after a backward pass.

    So gradient accumulation, chained optimizers and a GAN's pair each make one step. A framework
    that counts steps itself takes over. Only `laggard run` gives a session this tracker.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.framework: str | None = None
        self.has_optimizer = self.ignoring = False
        self.number = 0
        self._loop: Loop = session.tracker(Loop)
        self._leader: weakref.ref[Any] | None = None
        # The count of backward passes at the last step's end, and at any optimizer's last step.
        self._at_end = self._at_update = 0
        # By id, that count for each other optimizer that has stepped in this step.
        self._followers: dict[int, int] = {}

    def take_over(self, framework: str, next_step: int) -> None:
        if self.framework is None or (self.framework == framework and next_step != self.number):
            self.framework = framework
            self.resume_at(next_step)

    def resume_at(self, number: int) -> None:
        self.number = number
        self.session.expect_step(number)
        if not self._loop.backward_passes:
            self.session.skip_setup()

    def on_new_optimizer(self) -> None:
        self.has_optimizer, self._leader = True, None
        if not self._loop.backward_passes:
            self.session.skip_setup()

    def on_update(self, optimizer: Any) -> None:
        passes = self._at_update = self._loop.backward_passes
        leader = self._leader and self._leader()
        if leader is None or self._followers.get(id(optimizer), passes) < passes:
            leader, self._leader = optimizer, weakref.ref(optimizer)
        if optimizer is not leader:
            self._followers[id(optimizer)] = passes
        # Some jobs run autograd's engine directly, so that no pass is ever seen.
        elif passes > self._at_end or not passes:
            self.end()

    def on_gradients_cleared(self) -> None:
        """Ends a step whose update was skipped, as at an overflow, or ran in a compiled graph."""
        if self._loop.backward_passes > max(self._at_end, self._at_update):
            self.end()

    def end(self) -> None:
        if self.framework is None and not self.ignoring and self.session.on_training_thread():
            self._at_end, self._followers = self._loop.backward_passes, {}
            self.number += 1
            self.session.end_step(self.number - 1)


def boundaries(session: Session) -> Boundaries | None:
    found: Boundaries | None = session.trackers.get(Boundaries)
    return found


def install() -> None:
    when_imported("torch.optim.optimizer", _hook_optimizers)
    when_imported("torch.autograd", _hook_backward)
    when_imported("torch.distributed.checkpoint.state_dict", _hook_state_creation)


def _hook_optimizers(module: Any) -> None:
    is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def laggard_after_update(optimizer: Any, *_: Any) -> None:
        if not is_compiling() and (session := Active.session) is not None:
            safely(session, _after_update, optimizer)

    module.register_optimizer_step_post_hook(laggard_after_update)
    wrap(module.Optimizer, "__init__", observed(after=_after_creation))
    wrap(module.Optimizer, "zero_grad", observed(before=_before_clearing))
    wrap(module.Optimizer, "load_state_dict", observed(after=_after_loading))


def _after_creation(session: Session, *_: Any, **__: Any) -> None:
    if steps := boundaries(session):
        steps.on_new_optimizer()


def _after_update(session: Session, optimizer: Any) -> None:
    if steps := boundaries(session):
        if session.last_step is None and not steps.ignoring:
            for group in optimizer.param_groups:
                for parameter in group["params"][:1]:
                    session.note_device(parameter.device)
        steps.on_update(optimizer)


def _before_clearing(session: Session, *_: Any, **__: Any) -> None:
    if steps := boundaries(session):
        steps.on_gradients_cleared()


def _after_loading(session: Session, optimizer: Any, *_: Any, **__: Any) -> None:
    """A resumed optimizer such as Adam knows how many steps came before."""
    steps = boundaries(session)
    if steps and steps.framework is None and session.last_step is None:
        holders = [*optimizer.state.values(), *optimizer.param_groups]
        counts = [each.get("step") for each in holders if isinstance(each, dict)]
        scalars = [n for n in counts if isinstance(n, int) or getattr(n, "ndim", None) == 0]
        steps.resume_at(max([steps.number, *map(int, scalars)]))  # type: ignore[arg-type]


def _hook_backward(autograd: Any) -> None:
    wrap(autograd, "_engine_run_backward", observed(after=_after_backward))


def _after_backward(session: Session, *_: Any, **options: Any) -> None:
    """A job that updates its weights by hand has no better sign of a step."""
    steps = boundaries(session)
    if steps and not steps.has_optimizer and options.get("accumulate_grad"):
        outermost = sys.modules["torch"]._C._current_graph_task_id() == -1
        if outermost and session.who.microbatches is None:
            steps.end()


def _hook_state_creation(module: Any) -> None:
    """Distributed checkpoints take an empty optimizer step to create the state."""
    wrap(module, "_init_optim_state", observed(_ignoring(True), _ignoring(False)))


def _ignoring(on: bool) -> Any:
    def switch(session: Session, *_: Any, **__: Any) -> None:
        if steps := boundaries(session):
            steps.ignoring = on

    return switch
