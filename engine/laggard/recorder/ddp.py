"""Times the two places where DistributedDataParallel waits for other ranks."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from laggard.recorder.clocks import WAITING

_RELEARN_STEPS = 100


def find_ddp(model: Any) -> Any:
    """The DDP module at or under `model` (torch.compile wraps it), or None."""
    parallel = sys.modules.get("torch.nn.parallel")
    if parallel is None or not hasattr(model, "modules"):
        return None
    modules = model.modules()
    return next((m for m in modules if isinstance(m, parallel.DistributedDataParallel)), None)


class DdpWaits:
    """Calls `enter(WAITING)` and `leave()` around the gradient all-reduce and buffer broadcast.

    Autograd runs its final callbacks in the order they were queued. DDP queues the one that waits
    for the all-reduce after the last gradient's hooks. So a callback queued from such a hook runs
    just before the wait, and one that it queues in turn runs just after.

    Hooks on every parameter would be costly. They stay for one step, to learn which gradient
    comes last. If a step passes without the remaining ones firing, the graph varies: they return
    for longer, and every parameter that came last keeps its hook.
    """

    def __init__(self, ddp: Any, enter: Callable[[int], bool], leave: Callable[[], None]) -> None:
        torch = sys.modules["torch"]
        self._ddp, self._enter, self._leave = ddp, enter, leave
        self._queue = torch.autograd.Variable._execution_engine.queue_callback
        self._hook = torch.compiler.disable(self._on_gradient)
        self._handles: dict[int, Any] = {}
        self._known_last: set[int] = set()
        self._latest: int | None = None
        self._waiting = False
        self._learning = 0
        self._learn(1)
        ddp._sync_buffers = _TimedBufferSync(ddp, torch.compiler.disable(self._sync_buffers))

    def end_step(self) -> bool:
        """Whether this step's all-reduce was seen."""
        latest, self._latest = self._latest, None
        # A backward pass that raised never ran its last callback.
        self._after_all_reduce()
        if latest is None:
            self._learn(_RELEARN_STEPS)
            return False
        if self._learning:
            self._known_last.add(latest)
            self._learning -= 1
            if not self._learning:
                self._unhook(self._handles.keys() - self._known_last)
        return True

    def remove(self) -> None:
        self._unhook(set(self._handles))
        vars(self._ddp).pop("_sync_buffers", None)

    def _learn(self, steps: int) -> None:
        if self._learning:
            return
        self._learning = steps
        for parameter in self._ddp.parameters():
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
        if self._enter(WAITING):
            self._waiting = True
            self._queue(self._after_all_reduce)

    def _after_all_reduce(self) -> None:
        if self._waiting:
            self._waiting = False
            self._leave()

    def _sync_buffers(self) -> None:
        entered = self._enter(WAITING)
        try:
            type(self._ddp)._sync_buffers(self._ddp)
        finally:
            if entered:
                self._leave()


class _TimedBufferSync:
    """Stands in for a method of one DDP module. A pickled or copied module gets the plain one."""

    def __init__(self, ddp: Any, timed: Callable[[], None]) -> None:
        self._ddp, self._timed = ddp, timed

    def __call__(self) -> None:
        self._timed()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._ddp)._sync_buffers, self._ddp)
