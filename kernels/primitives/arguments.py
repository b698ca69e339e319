"""Checks and conversions that the public kernels share. They take NumPy and CuPy arrays alike."""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from laggard.errors import UsageError

# A NumPy or a CuPy array. The two have no common type.
Array: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])


def on_gpu(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def library_of(array: object) -> Any:
    """The module, numpy or cupy, that makes arrays like this one."""
    return sys.modules["cupy"] if on_gpu(array) else np


def on_its_device(function: Function) -> Function:
    """Make the GPU that holds the arguments current, as CuPy and Numba both require."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        held = next(filter(on_gpu, (*arguments, *options.values())), None)
        with contextlib.nullcontext() if held is None else held.device:
            return function(*arguments, **options)

    return cast(Function, wrapper)


def as_samples(values: object, name: str) -> Array:
    """`values` as an array of float32, float64 or int64, widened if need be but never rounded."""
    array = _as_array(values, name)
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind not in "iuf" or size > 8:
        raise UsageError(f"{name} must hold float32, float64 or int64 values, not {array.dtype}")
    if (kind, size) == ("u", 8) and array.size and int(array.max()) >= 2**63:
        raise UsageError(f"{name} holds unsigned values too large for int64")
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.where(values.mask, np.nan, array)
    dtype = np.int64 if kind != "f" else np.float64 if size == 8 else np.float32
    return array.astype(dtype, copy=False)


def _as_array(values: object, name: str) -> Array:
    if on_gpu(values):
        return values
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be a NumPy or CuPy array: {error}") from None


def as_rows(values: object, name: str) -> tuple[Array, tuple[int, ...]]:
    """Samples as a matrix whose rows run along the last axis, and the shape they came in."""
    array = as_samples(values, name)
    if array.ndim == 0:
        raise UsageError(f"{name} must have at least one dimension")
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1]), array.shape


def as_window(window: Any) -> int:
    try:
        length = operator.index(window)
    except TypeError:
        length = 0
    if length < 1 or isinstance(window, bool):
        raise UsageError(f"window must be a whole number of samples, at least 1, not {window!r}")
    return length


def frozen(array: Array) -> Array:
    """A contiguous read-only view, so that every input of one dtype shares one compiled kernel."""
    view = np.require(array, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view


def fractional(dtype: Any) -> Any:
    """The dtype of a value interpolated between two samples."""
    return np.dtype(np.float32 if dtype == np.float32 else np.float64)


def skew_dtypes(dtype: Any) -> tuple[Any, ...]:
    """Of skew, median, max and argmax."""
    return fractional(dtype), fractional(dtype), dtype, np.int64


def extremes(dtype: Any) -> tuple[Any, Any]:
    """The values of `dtype` that nothing is below, and nothing above."""
    kind = np.dtype(dtype).type
    if kind is np.int64:
        return kind(-(2**63)), kind(2**63 - 1)
    return kind(-np.inf), kind(np.inf)
