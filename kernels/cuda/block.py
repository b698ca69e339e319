"""Device functions that the kernels share. Block sizes are powers of two, up to THREADS."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from laggard.kernels.primitives import formulas

THREADS = 256
# Samples are handled as int64 keys that order as they do.
LOWEST_KEY, HIGHEST_KEY = -(2**63), 2**63 - 1

device_function: Callable[[Any], Any] = cuda.jit(device=True)
global_function: Callable[[Any], Any] = cuda.jit


@device_function
def running_sum(value: int, shared: Any) -> tuple[int, int]:
    """The sum over this thread and those before it, and over the block. All threads must call."""
    thread, distance = cuda.threadIdx.x, 1
    while distance < cuda.blockDim.x:
        shared[thread] = value
        cuda.syncthreads()
        if thread >= distance:
            value += shared[thread - distance]
        cuda.syncthreads()
        distance *= 2
    shared[thread] = value
    cuda.syncthreads()
    total = shared[cuda.blockDim.x - 1]
    cuda.syncthreads()
    return value, total


@device_function
def block_max(value: Any, shared: Any) -> Any:
    """The largest value in the block. All threads must call."""
    thread, half = cuda.threadIdx.x, cuda.blockDim.x // 2
    shared[thread] = value
    cuda.syncthreads()
    while half:
        if thread < half:
            shared[thread] = max(shared[thread], shared[thread + half])
        cuda.syncthreads()
        half //= 2
    largest = shared[0]
    cuda.syncthreads()
    return largest


@device_function
def block_min(value: int, shared: Any) -> Any:
    return ~block_max(~value, shared)


@device_function
def rounded_product(left: float, right: float) -> Any:
    """A plain product would be fused with the next addition, and round unlike the CPU's."""
    return cuda.fma(left, right, 0.0)


interpolate = device_function(formulas.interpolate)
weight = device_function(formulas.weight)
midpoint = device_function(formulas.midpoint)


class Arithmetic(NamedTuple):
    """The device functions that differ by dtype."""

    to_key: Any
    from_key: Any
    difference: Any


@functools.cache
def arithmetic(dtype: str) -> Arithmetic:
    if dtype == "int64":
        same = device_function(lambda value: value)
        return Arithmetic(same, same, device_function(formulas.integer_difference))
    real: Any = np.dtype(dtype).type
    whole: Any = np.int32 if dtype == "float32" else np.int64
    magnitude = int(np.iinfo(whole).max)

    def to_key(value: Any) -> Any:
        bits = np.int64(real(value).view(whole))
        return bits if bits >= 0 else -(bits & magnitude)  # Both zeros become 0.

    def from_key(key: int) -> Any:
        size = whole(abs(key)).view(real)
        return size if key >= 0 else -size

    functions = (to_key, from_key, formulas.float_difference)
    return Arithmetic(*map(device_function, functions))
