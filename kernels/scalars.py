"""The shared formulas, compiled for the CPU."""

from typing import Any

from numba import types
from numba.extending import overload

from laggard.kernels import formulas
from laggard.kernels.compiler import kernel

interpolate = kernel(inline=True, allocates=False)(formulas.interpolate)
weight = kernel(inline=True, allocates=False)(formulas.weight)
midpoint = kernel(inline=True, allocates=False)(formulas.midpoint)


def difference(high: Any, low: Any) -> Any:
    """`high - low` as a float64, losing nothing to the size of int64 operands. Kernels only."""
    raise NotImplementedError


@overload(difference, strict=False, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _difference(high: Any, low: Any) -> Any:
    whole = isinstance(high, types.Integer)
    return formulas.integer_difference if whole else formulas.float_difference
