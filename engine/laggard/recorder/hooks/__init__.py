"""Hooks in PyTorch and the frameworks above it. Each passes straight through without a session."""

import sys
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from ..patching import when_imported
from ..profiling import JOB_PROFILERS
from ..session import Session
from . import blind_spots, collectives, ddp, frameworks, loop, streams

_installed = threading.Lock()


def report_to(session: Session, device: int | None) -> None:
    """Starts `session`, with the hooks in place."""
    install()
    session.tracker(blind_spots.BlindSpots)
    session.start(device)


def install() -> None:
    # Never released, so that the hooks go in once.
    if _installed.acquire(blocking=False):
        when_imported("torch", _install_in_torch)


def _install_in_torch(torch: Any) -> None:
    when_imported("torch.distributed", collectives.hook)
    when_imported("torch.distributed", collectives.hook_functional)
    when_imported("torch.nn.parallel.distributed", ddp.hook)
    when_imported("torch.cuda.streams", streams.hook)
    when_imported("torch.autograd.profiler", JOB_PROFILERS.hook)
    when_imported("torch._dynamo.eval_frame", _hide_from_compiler)
    loop.install()
    frameworks.install()
    blind_spots.install()


def _hide_from_compiler(eval_frame: Any) -> None:
    """After a graph break, torch.compile would try to compile the recorder's own functions."""
    package = __name__.rpartition(".")[0]
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}."):
            for code in _code_in(module, name):
                eval_frame.skip_code(code)


def _code_in(holder: Any, module: str) -> Iterator[CodeType]:
    inner: list[Any]
    if isinstance(holder, CodeType):
        yield holder
        inner = [value for value in holder.co_consts if isinstance(value, CodeType)]
    elif isinstance(holder, FunctionType):
        inner = [holder.__code__]
    else:
        inner = [
            value
            for value in vars(holder).values()
            if isinstance(value, (type, FunctionType)) and value.__module__ == module
        ]
    for each in inner:
        yield from _code_in(each, module)
