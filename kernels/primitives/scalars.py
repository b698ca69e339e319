"""The shared formulas, compiled for the CPU, and the last steps of its kernels."""

import math
from typing import Any

from numba import types
from numba.extending import overload

from laggard.kernels.compiler import kernel
from laggard.kernels.primitives import formulas

_interpolate = kernel(inline=True, allocates=False)(formulas.interpolate)
_weight = kernel(inline=True, allocates=False)(formulas.weight)
_midpoint = kernel(inline=True, allocates=False)(formulas.midpoint)


def difference(high: Any, low: Any) -> Any:
    """`high - low` as a float64, losing nothing to the size of int64 operands. Kernels only."""
    raise NotImplementedError


@overload(difference, strict=False, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _difference(high: Any, low: Any) -> Any:
    whole = isinstance(high, types.Integer)
    return formulas.integer_difference if whole else formulas.float_difference


@kernel(inline=True, allocates=False)
def locate(count: int, level: float) -> tuple[int, float]:
    """A quantile of `count` samples lies this fraction of the way from this rank to the next."""
    position = (count - 1) * level
    return int(position), position - int(position)


@kernel(inline=True, allocates=False)
def between(low: Any, high: Any, fraction: float) -> Any:
    return _interpolate(low, high, fraction, difference(high, low) * _weight(fraction))


@kernel(inline=True, allocates=False)
def record_skew(results: Any, row: int, peak: Any, argmax: int, low: Any, high: Any) -> None:
    """Fill one row of (skew, median, max, argmax), given its two middle samples."""
    skew, median, top, where = results
    where[row] = argmax
    if argmax < 0:
        skew[row] = median[row] = top[row] = math.nan
        return
    top[row], median[row] = peak, _midpoint(low, high)
    if top.dtype.type(0.5) == 0:
        # Integers. The median of large ones is rounded, but their distances need not be.
        skew[row] = (difference(peak, low) + difference(peak, high)) / 2
    else:
        skew[row] = peak - median[row]
