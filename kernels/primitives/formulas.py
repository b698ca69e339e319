"""Scalar arithmetic that the CPU and CUDA kernels both compile, so that they round alike.

Each function is plain Python, calls no other, and takes floats or int64.
"""

import math
from typing import Any

import numpy as np


def float_difference(high: Any, low: Any) -> Any:
    return np.float64(high) - np.float64(low)


def integer_difference(high: Any, low: Any) -> Any:
    """`high - low`, rounded once. Halves are subtracted apart, since the whole may overflow."""
    upper = np.float64((high >> 32) - (low >> 32))
    return upper * 4294967296.0 + np.float64((high & 0xFFFFFFFF) - (low & 0xFFFFFFFF))


def weight(fraction: Any) -> Any:
    """`fraction` as measured from the nearer end."""
    return fraction if fraction < 0.5 else fraction - 1


def interpolate(low: Any, high: Any, fraction: Any, offset: Any) -> Any:
    """The point `fraction` of the way to `high`. `offset` is their difference times the weight.

    This is NumPy's formula, except that an infinite neighbour gives infinity rather than NaN.
    """
    if abs(offset) < math.inf:
        return np.float64(low if fraction < 0.5 else high) + offset
    if fraction == 0:
        return np.float64(low)
    return np.float64(low) * (1 - fraction) + np.float64(high) * fraction


def midpoint(low: Any, high: Any) -> Any:
    total = np.float64(low) + np.float64(high)
    return total / 2 if abs(total) < math.inf else np.float64(low) / 2 + np.float64(high) / 2
