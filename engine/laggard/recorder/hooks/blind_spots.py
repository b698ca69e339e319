"""Notices what makes waits hide from the hooks, so that such steps are marked as unmeasured."""

import math
import re
import sys
import time
from typing import Any

from .. import patching, settings
from ..patching import when_imported, wrap
from ..session import Session, Tracker
from .wrappers import observed

# The versions of PyTorch whose ways of waiting the hooks know.
OLDEST_TORCH, NEWEST_TORCH = (2, 4), (2, 14)

_RECHECK_S = 0.01
_GRAPHS = "CUDA graphs replay their collectives where the recorder cannot see them"
# A job that has imported one of these communicates outside torch.distributed.
_OTHER_LIBRARIES = {
    "horovod.torch": "Horovod",
    "bagua.torch_api": "Bagua",
    "torch_xla.core": "PyTorch/XLA",
}
# A module, a class in it or None, a function whose use hides waits from then on, and why.
_FUSED = (
    ("torch.distributed._symmetric_memory", None, "rendezvous", "symmetric-memory kernels"),
    (
        "torch.distributed._symmetric_memory",
        None,
        "get_symm_mem_workspace",
        "symmetric-memory kernels",
    ),
    ("deep_ep.buffer", "Buffer", "__init__", "DeepEP's kernels"),
)
_WAIT_HOOKS = ("torch", "torch.distributed", "torch.nn.parallel.distributed", "torch.cuda.streams")
# Kept for the process, since a job may set such kernels up before it starts a recorder.
_fused_in_use: list[str] = []


class BlindSpots(Tracker):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._checked_at = -math.inf

    def end_step(self) -> None:
        now = time.monotonic()
        if not self.session.blind and now - self._checked_at > _RECHECK_S:
            self.session.blind, self._checked_at = _reason(), now


def install() -> None:
    when_imported("torch.cuda.graphs", _hook_graphs)
    for module, owner, function, what in _FUSED:
        when_imported(module, _fused_hook(owner, function, what))


def _reason() -> str:
    """Why waits may hide in every step of this process; empty if nothing is known to hide them."""
    modules = sys.modules
    if "torch" not in modules:
        return ""
    if _fused_in_use:
        return f"{_fused_in_use[0]} wait for other ranks where the recorder cannot see it"
    # Transformer Engine's `initialize_ub` fills this in.
    if getattr(modules.get("transformer_engine.pytorch.module.base"), "_ub_communicators", None):
        return (
            "Transformer Engine's overlap kernels wait for other ranks where the recorder "
            "cannot see it"
        )
    if getattr(modules.get("torch._inductor.config"), "cpp_wrapper", False):
        return (
            "graphs compiled with cpp_wrapper wait for other ranks where the recorder cannot see it"
        )
    for module, library in _OTHER_LIBRARIES.items():
        if module in modules:
            return f"{library} communicates outside torch.distributed"
    if broken := [name for name in _WAIT_HOOKS if name in patching.failures]:
        return f"the recorder's hooks do not fit this version of {broken[0]}"
    return _version_reason(str(modules["torch"].__version__))


def _version_reason(version: str) -> str:
    found = re.match(r"([0-9]+)\.([0-9]+)", version)
    release = (int(found[1]), int(found[2])) if found else (0, 0)
    if OLDEST_TORCH <= release <= NEWEST_TORCH or settings.is_set(settings.TRUST_TORCH):
        return ""
    return (
        f"PyTorch {release[0]}.{release[1]} is unknown to the recorder "
        f"(set {settings.TRUST_TORCH}=1 and check it with a drill)"
    )


def _hook_graphs(graphs: Any) -> None:
    def replaying(session: Session, *_: Any) -> None:
        session.blind_now = _GRAPHS

    wrap(graphs.CUDAGraph, "replay", observed(before=replaying))


def _fused_hook(owner: str | None, function: str, what: str) -> patching.Action:
    def make(original: patching.Function) -> patching.Function:
        def laggard_noted(*args: Any, **kwargs: Any) -> Any:
            _fused_in_use[:] = [what]
            return original(*args, **kwargs)

        return laggard_noted

    return lambda module: wrap(getattr(module, owner) if owner else module, function, make)
