"""Exact array kernels, each with a CPU and a CUDA implementation.

They work along the last axis of NumPy or CuPy arrays of float32, float64 or int64. NaN is a
missing sample.
"""

import importlib
from typing import TYPE_CHECKING, Any

if __name__ != "laggard.kernels":
    # Compiled code is cached with its module's name, which must therefore never vary.
    raise ImportError(f"import this package as laggard.kernels, not as {__name__}")

if TYPE_CHECKING:
    from laggard.kernels.gaps.find import Bubbles, bubbles
    from laggard.kernels.quantiles.moments import Moments, rolling_moments
    from laggard.kernels.quantiles.rolling import rolling_quantiles
    from laggard.kernels.spread.skew_of_rows import Skew, skew

__all__ = ["Bubbles", "Moments", "Skew", "bubbles", "rolling_moments", "rolling_quantiles", "skew"]

# No module may share a name with an export: importing it would replace the export.
_HOMES = {
    "Bubbles": "gaps.find",
    "bubbles": "gaps.find",
    "Moments": "quantiles.moments",
    "rolling_moments": "quantiles.moments",
    "rolling_quantiles": "quantiles.rolling",
    "Skew": "spread.skew_of_rows",
    "skew": "spread.skew_of_rows",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
