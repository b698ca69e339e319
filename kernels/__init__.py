"""Exact array kernels, each with a CPU and a CUDA implementation.

They work along the last axis of NumPy or CuPy arrays of float32, float64 or int64. NaN is a
missing sample. The public names load on first use, and need only NumPy and Numba.
"""

import importlib
from typing import Any

if __name__ != "laggard.kernels":
    # Compiled code is cached with its module's name, which must therefore never vary.
    raise ImportError(f"import this package as laggard.kernels, not as {__name__}")

_HOMES = {
    "gaps.find": ["Bubbles", "bubbles"],
    "quantiles.moments": ["Moments", "rolling_moments"],
    "quantiles.rolling": ["rolling_quantiles"],
    "spread.skew_of_rows": ["Skew", "skew"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
