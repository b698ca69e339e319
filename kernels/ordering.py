"""Vectorised sorting and selection, under the CPU's skew and rolling quantiles.

`limits` is always the pair that `arguments.extremes` gives for the dtype.
"""

from typing import Any

import numpy as np

from laggard.kernels import simd
from laggard.kernels.compiler import kernel

# Whole vectors are written past the last element, so buffers are this much longer.
SLACK = 16
# Sorting is quicker than another round of narrowing from here down.
_SORTED_WHOLE = 64

BELOW, BETWEEN, ABOVE, PRESENT = range(4)


def selection_scratch(size: int, dtype: Any) -> Any:
    """The scratch space that `select_pair` needs for up to `size` samples."""
    return np.empty((2, max(size, _SORTED_WHOLE) + SLACK), dtype)


@kernel(allocates=False)
def sort(values: Any, size: int, highest: Any) -> None:
    """Bitonic sort of `values[:size]`, which hold no NaN."""
    lanes = simd.lanes(values)
    simd.store(values, size, highest)
    for i in range(0, size, lanes):
        simd.store(values, i, simd.sort_lanes(simd.load(values, i)))
    half = lanes
    while half < size:
        # Every comparison puts the smaller value first, so those past the end can be left out.
        i = half
        while i < size:
            mirror = i ^ (2 * half - lanes)
            left, right = simd.load(values, mirror), simd.reverse(simd.load(values, i))
            simd.store(values, mirror, simd.minimum(left, right))
            # The upper half is left reversed within each vector, which keeps it bitonic.
            simd.store(values, i, simd.maximum(right, left))
            i = (i + lanes) | half
        stride = half >> 1
        while stride >= lanes:
            i = stride
            while i < size:
                left, right = simd.load(values, i - stride), simd.load(values, i)
                simd.store(values, i - stride, simd.minimum(left, right))
                simd.store(values, i, simd.maximum(right, left))
                i = (i + lanes) | stride
            stride >>= 1
        for i in range(0, size, lanes):
            simd.store(values, i, simd.sort_bitonic(simd.load(values, i)))
        half *= 2


@kernel(inline=True, allocates=False)
def _sides(vector: Any, low: Any, high: Any, side: int) -> tuple[int, int]:
    """The lanes on `side` of [low, high], and the lanes below it."""
    below, above = simd.less(vector, low), simd.greater(vector, high)
    if side == BETWEEN:
        return (below | above) ^ ((1 << simd.lanes(vector)) - 1), below
    if side == PRESENT:
        return simd.equal(vector, vector), below
    return below if side == BELOW else above, below


@kernel(inline=True, allocates=False)
def keep(values: Any, out: Any, low: Any, high: Any, side: int, ahead: int) -> tuple[int, int]:
    """Copy the values on `side` of [low, high]. Returns how many, and how many are below `low`.

    Only PRESENT may meet NaN. Memory `ahead` elements further on is fetched meanwhile.
    """
    lanes, size = simd.lanes(values), len(values)
    kept = below = i = 0
    while i + lanes <= size:
        if ahead:
            simd.prefetch(values, i + ahead)
        vector = simd.load(values, i)
        wanted, under = _sides(vector, low, high, side)
        simd.store(out, kept, simd.compress(vector, wanted))
        kept += simd.count_bits(wanted)
        below += simd.count_bits(under)
        i += lanes
    if size < lanes:
        for i in range(size):
            wanted, under = _sides(simd.splat(values, values[i]), low, high, side)
            out[kept] = values[i]
            kept += wanted & 1
            below += under & 1
    elif i < size:
        # The last vector overlaps the one before, and the lanes seen already are masked off.
        vector, fresh = simd.load(values, size - lanes), -1 << (i + lanes - size)
        wanted, under = _sides(vector, low, high, side)
        simd.store(out, kept, simd.compress(vector, wanted & fresh))
        kept += simd.count_bits(wanted & fresh)
        below += simd.count_bits(under & fresh)
    return kept, below


@kernel(inline=True, allocates=False)
def _bracket(values: Any, rank: int, narrow: bool, sample: Any, limits: Any) -> tuple[Any, Any]:
    """Two values that probably enclose the one of `rank`, or if `narrow` one guess at it."""
    size = len(values)
    taken = 32 if size > 400 else 16
    for i in range(taken):
        # Golden-ratio steps, which no period in the ranks or the steps can fall in with.
        fraction = ((i + size) * 0x9E37) & 0xFFFF
        sample[i] = values[np.uint64((fraction * size) >> 16)]
    sort(sample, taken, limits[1])
    guess = min(int(np.float32(rank * taken) / np.float32(size)), taken - 1)
    if narrow:
        return sample[guess], sample[guess]
    first, last = guess - taken // 8, guess + taken // 8
    return sample[first] if first >= 0 else limits[0], sample[last] if last < taken else limits[1]


@kernel(inline=True, allocates=False)
def _successor(values: Any, value: Any, highest: Any) -> Any:
    """The smallest sample above `value`. There are at least a vector's worth of samples."""
    lanes = simd.lanes(values)
    best = simd.splat(values, highest)
    for i in range(0, len(values), lanes):
        vector = simd.load(values, min(i, len(values) - lanes))
        best = simd.minimum(simd.blend(vector, highest, simd.greater(vector, value)), best)
    return simd.smallest(best)


@kernel(allocates=False)
def select_pair(values: Any, count: int, rank: int, scratch: Any, limits: Any) -> tuple[Any, Any]:
    """The samples of `rank` and `rank + 1` among the `count` values that are not NaN.

    Each round brackets the answer from a small sample and copies only what lies between, about a
    quarter. The second result means nothing if `rank` is the last.
    """
    lowest, highest = limits
    size, side, ahead, narrow = len(values), 0, len(values), False
    current = values
    if count < size or size <= _SORTED_WHOLE:
        size, _ = keep(values, scratch[1], lowest, highest, PRESENT, ahead)
        current, ahead = scratch[1, :size], 0
    while size > _SORTED_WHOLE:
        out = scratch[side]
        low, high = _bracket(current, rank, narrow, out, limits)
        kept, below = keep(current, out, low, high, BETWEEN, ahead)
        if rank < below:
            kept, _ = keep(current, out, low, high, BELOW, 0)
        elif rank >= below + kept:
            rank -= below + kept
            kept, _ = keep(current, out, low, high, ABOVE, 0)
        elif low == high:
            return low, low if rank + 1 < below + kept else _successor(values, low, highest)
        else:
            rank -= below
        # Ties can fill a bracket, but a single pivot always removes itself.
        narrow = 4 * kept > 3 * size
        current, size, side, ahead = out[:kept], kept, side ^ 1, 0
    last = scratch[side ^ 1]
    sort(last, size, highest)
    if rank + 1 < size or size == count:
        return last[rank], last[rank + 1]
    return last[rank], _successor(values, last[rank], highest)
