"""Models of stragglers and their mitigations. They load on first use, as they need Numba."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from laggard.simulate.models.asynchronous import AsyncResult, asynchronous
    from laggard.simulate.models.barrier import BarrierResult, barrier
    from laggard.simulate.models.hierarchical import HierarchicalResult, hierarchical
    from laggard.simulate.models.ntp import NtpResult, ntp
    from laggard.simulate.models.pipeline import PipelineResult, pipeline

__all__ = [
    "AsyncResult",
    "BarrierResult",
    "HierarchicalResult",
    "NtpResult",
    "PipelineResult",
    "asynchronous",
    "barrier",
    "hierarchical",
    "ntp",
    "pipeline",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    model = "asynchronous" if name == "AsyncResult" else name.removesuffix("Result").lower()
    return getattr(importlib.import_module(f"{__name__}.models.{model}"), name)


def __dir__() -> list[str]:
    return __all__
