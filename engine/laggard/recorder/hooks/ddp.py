"""Times the places where DistributedDataParallel waits for other ranks, which it does in C++."""

import sys
import weakref
from typing import Any

from ..clocks import Label
from ..patching import wrap
from ..session import BLOCKED, Session, Tracker
from .collectives import group_label
from .wrappers import observed, timed

_RELEARN_STEPS = 100
_MISSED = "the all-reduce of DistributedDataParallel was not seen"


def hook(module: Any) -> None:
    distributed = sys.modules["torch.distributed"]
    if not distributed.is_available():
        return
    ddp = module.DistributedDataParallel
    wrap(ddp, "_pre_forward", observed(before=_before_forward))
    wrap(ddp, "_sync_buffers", timed(lambda session, own: group_label(session, own.process_group)))
    # Once, early on, the ranks agree on the order of their buckets.
    wrap(distributed.Reducer, "_rebuild_buckets", timed(lambda *_: BLOCKED))


def _before_forward(session: Session, ddp: Any, *_: Any, **__: Any) -> None:
    if sys.modules["torch"].is_grad_enabled():
        models = session.tracker(_Models).waits
        if ddp not in models:
            models[ddp] = _AllReduceWaits(session, ddp)


class _Models(Tracker):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.waits: weakref.WeakKeyDictionary[Any, _AllReduceWaits] = weakref.WeakKeyDictionary()

    def end_step(self) -> None:
        for ddp, waits in list(self.waits.items()):
            if not waits.end_step(ddp):
                self.session.blind_now = _MISSED

    def remove(self) -> None:
        for waits in list(self.waits.values()):
            waits.remove()


class _AllReduceWaits:
    """Times the wait for the gradient all-reduce.

    Autograd runs its final callbacks in the order they were queued. DDP queues the one that waits
    for the all-reduce after the last gradient's hooks. So a callback queued from such a hook runs
    just before the wait, and one that it queues in turn runs just after.

    Hooks on every parameter would be costly. They stay for one step, to learn which gradient
    comes last. If a step passes without the remaining ones firing, the graph varies: they return
    for longer, and every parameter that came last keeps its hook.
    """

    def __init__(self, session: Session, ddp: Any) -> None:
        torch = sys.modules["torch"]
        self._session, self._label = session, group_label(session, ddp.process_group)
        self._queue = torch.autograd.Variable._execution_engine.queue_callback
        self._hook = torch.compiler.disable(self._on_gradient)
        self._handles: dict[int, Any] = {}
        self._known_last: set[int] = set()
        self._latest: int | None = None
        self._before: Label | None = None
        self._learning = 0
        self._learn(ddp, 1)

    def end_step(self, ddp: Any) -> bool:
        """Whether every all-reduce of the step can be taken as seen."""
        latest, self._latest = self._latest, None
        # A backward pass that raised never ran its last callback.
        self._after_all_reduce()
        if latest is None:
            # With a hook on every parameter, silence means that the model was not trained.
            seen = bool(self._learning)
            self._learn(ddp, _RELEARN_STEPS)
            return seen
        if self._learning:
            self._known_last.add(latest)
            self._learning -= 1
            if not self._learning:
                self._unhook(self._handles.keys() - self._known_last)
        return True

    def remove(self) -> None:
        self._unhook(set(self._handles))

    def _learn(self, ddp: Any, steps: int) -> None:
        if self._learning:
            return
        self._learning = steps
        for parameter in ddp.parameters():
            if parameter.requires_grad and id(parameter) not in self._handles:
                handle = parameter.register_post_accumulate_grad_hook(self._hook)
                self._handles[id(parameter)] = handle

    def _unhook(self, keys: set[int]) -> None:
        for key in keys:
            self._handles.pop(key).remove()

    def _on_gradient(self, parameter: Any) -> None:
        self._latest = id(parameter)
        self._queue(self._before_all_reduce)

    def _before_all_reduce(self) -> None:
        if before := self._session.enter(self._label):
            self._before = before
            self._queue(self._after_all_reduce)

    def _after_all_reduce(self) -> None:
        before, self._before = self._before, None
        if before:
            self._session.switch(before)
