"""Rolling mean and variance.

A running sum that subtracts departing samples never forgets an outlier's rounding error. Here a
row is cut into blocks one window long, and each window is the tail of one block plus the head of
the next, so only samples inside a window ever touch its result.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from laggard.errors import UsageError
from laggard.kernels.compiler import kernel
from laggard.kernels.primitives.arguments import Array, as_rows, as_window, frozen, on_gpu
from laggard.kernels.primitives.scalars import difference
from laggard.kernels.threads import run_parallel, split_evenly


class Moments(NamedTuple):
    """Float64 arrays shaped like the input."""

    mean: Array
    variance: Array


def rolling_moments(x: Array, window: int, *, offset: int = 0) -> Moments:
    """The mean and sample variance (n - 1) of the last `window` samples, along the last axis.

    NaN is skipped. The mean of no samples and the variance of fewer than two are NaN. When `x` is
    a piece of a longer series, `offset` is the position of its first sample: whole windows then
    give the same bits however the series was cut.
    """
    if on_gpu(x):
        raise UsageError("rolling_moments runs on the CPU only: pass x.get()")
    rows, shape = as_rows(x, "x")
    steps = rows.shape[1]
    window = as_window(window)
    head = min(window - offset % window, steps)
    window = min(window, max(steps, 1))
    mean, variance = np.empty(rows.shape), np.empty(rows.shape)

    def run(part: slice) -> None:
        tails = np.empty((window + 1, 3))
        _roll(frozen(rows[part]), window, head, tails, mean[part], variance[part])

    if rows.size:
        run_parallel(run, split_evenly(len(rows), 50_000 // steps))
    return Moments(mean.reshape(shape), variance.reshape(shape))


@kernel(inline=True, allocates=False)
def _include(value: Any, origin: Any, sums: Any) -> Any:
    """Add to (count, sum, sum of squares), taken about the first finite sample to keep digits."""
    count, total, squares = sums
    if value != value:
        return origin, sums
    if count == 0 and abs(np.float64(value)) < math.inf:
        origin = value
    deviation = difference(value, origin)
    return origin, (count + 1, total + deviation, squares + deviation * deviation)


@kernel(allocates=False)
def _roll(rows: Array, window: int, head: int, tails: Array, mean: Array, variance: Array) -> None:
    steps = rows.shape[1]
    zero = rows.dtype.type(0)
    for row in range(len(rows)):
        x = rows[row]
        first, stop = 0, head
        while first < steps:
            # tails[n] sums the n samples before this block.
            tail_origin, sums = zero, (0.0, 0.0, 0.0)
            reach = min(window - 1, first)
            tails[0, 0], tails[0, 1], tails[0, 2] = sums
            for n in range(1, reach + 1):
                tail_origin, sums = _include(x[first - n], tail_origin, sums)
                tails[n, 0], tails[n, 1], tails[n, 2] = sums
            origin, sums = zero, (0.0, 0.0, 0.0)
            for step in range(first, stop):
                origin, sums = _include(x[step], origin, sums)
                count, total, squares = sums
                n = min(reach, window - 1 - (step - first))
                about = origin if count else tail_origin
                if tails[n, 0]:
                    shift = difference(tail_origin, about)
                    count += tails[n, 0]
                    total += tails[n, 1] + tails[n, 0] * shift
                    squares += tails[n, 2] + shift * (2 * tails[n, 1] + tails[n, 0] * shift)
                average = total / count
                scatter = squares - total * average
                mean[row, step] = about + average
                variance[row, step] = (0.0 if scatter < 0 else scatter) / (count - 1)
            first, stop = stop, min(stop + window, steps)
