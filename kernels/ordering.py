"""Vectorised sorting and selection, under the CPU's skew and rolling quantiles.

`limits` is always the pair that `arguments.extremes` gives for the dtype.
"""

from typing import Any

import numpy as np

from laggard.kernels import simd
from laggard.kernels.compiler import kernel

# Whole vectors are written past the last element, so buffers are this much longer.
SLACK = 32
# Sorting is quicker than another round of narrowing from here down.
_SORTED_WHOLE = 64

BELOW, BETWEEN, ABOVE, PRESENT = range(4)


def selection_scratch(size: int, dtype: Any) -> Any:
    """The scratch space that `select_pair` needs for up to `size` samples."""
    return np.empty((2, max(size, _SORTED_WHOLE) + SLACK), dtype)


@kernel(inline=True, allocates=False)
def _order(left: Any, right: Any) -> tuple[Any, Any]:
    return simd.minimum(left, right), simd.maximum(right, left)


@kernel(inline=True, allocates=False)
def _load_block(values: Any, i: int) -> tuple[Any, Any, Any, Any]:
    """Four vectors, which is as many as can be sorted in registers."""
    lanes = simd.lanes(values)
    a, b = simd.load(values, i), simd.load(values, i + lanes)
    return a, b, simd.load(values, i + 2 * lanes), simd.load(values, i + 3 * lanes)


@kernel(inline=True, allocates=False)
def _finish_pair(values: Any, i: int, left: Any, right: Any) -> None:
    left, right = _order(left, right)
    simd.store(values, i, simd.sort_bitonic(left))
    simd.store(values, i + simd.lanes(values), simd.sort_bitonic(right))


@kernel(inline=True, allocates=False)
def _sorted_pair(left: Any, right: Any) -> tuple[Any, Any]:
    left, right = _order(simd.sort_lanes(left), simd.reverse(simd.sort_lanes(right)))
    return simd.sort_bitonic(left), simd.sort_bitonic(right)


@kernel(allocates=False)
def sort(values: Any, size: int, highest: Any) -> None:
    """Bitonic sort of `values[:size]`, which hold no NaN. `highest` is written after them."""
    lanes = simd.lanes(values)
    block = 4 * lanes
    for i in range(size, size + block, lanes):
        simd.store(values, i, highest)
    if size <= 2 * lanes:
        a, b = _sorted_pair(simd.load(values, 0), simd.load(values, lanes))
        simd.store(values, 0, a)
        simd.store(values, lanes, b)
        return
    for i in range(0, size, block):
        a, b, c, d = _load_block(values, i)
        (a, b), (c, d) = _sorted_pair(a, b), _sorted_pair(c, d)
        (a, d), (b, c) = _order(a, simd.reverse(d)), _order(b, simd.reverse(c))
        _finish_pair(values, i, a, b)
        _finish_pair(values, i + 2 * lanes, c, d)
    # Every comparison puts the smaller value first, so those past the end can be left out.
    padded, half = (size + block - 1) & -block, block
    while half < padded:
        i = half
        while i < padded:
            mirror = i ^ (2 * half - lanes)
            # The upper half is left reversed within each vector, which keeps it bitonic.
            a, b = _order(simd.load(values, mirror), simd.reverse(simd.load(values, i)))
            simd.store(values, mirror, a)
            simd.store(values, i, b)
            i = (i + lanes) | half
        stride = half >> 1
        while stride >= block:
            i = stride
            while i < padded:
                a, b = _order(simd.load(values, i - stride), simd.load(values, i))
                simd.store(values, i - stride, a)
                simd.store(values, i, b)
                i = (i + lanes) | stride
            stride >>= 1
        for i in range(0, padded, block):
            a, b, c, d = _load_block(values, i)
            (a, c), (b, d) = _order(a, c), _order(b, d)
            _finish_pair(values, i, a, b)
            _finish_pair(values, i + 2 * lanes, c, d)
        half *= 2


@kernel(inline=True, allocates=False)
def _sides(vector: Any, low: Any, high: Any, side: int) -> tuple[int, int]:
    """The lanes on `side` of [low, high], and the lanes below it."""
    below = simd.less(vector, low)
    if side == BETWEEN:
        return simd.at_most(vector, high) ^ below, below
    if side == PRESENT:
        return simd.equal(vector, vector), below
    return below if side == BELOW else simd.greater(vector, high), below


@kernel(inline=True, allocates=False)
def _keep_lanes(
    vector: Any, fresh: int, out: Any, kept: int, below: int, low: Any, high: Any, side: int
) -> tuple[int, int]:
    wanted, under = _sides(vector, low, high, side)
    simd.store(out, kept, simd.compress(vector, wanted & fresh))
    return kept + simd.count_bits(wanted & fresh), below + simd.count_bits(under & fresh)


@kernel(inline=True, allocates=False)
def _keep(values: Any, out: Any, low: Any, high: Any, side: int, ahead: int) -> tuple[int, int]:
    """Copy the values on `side` of [low, high]. Returns how many, and how many are below `low`.

    Only PRESENT may meet NaN. Memory `ahead` elements further on is fetched meanwhile.
    """
    lanes, size = simd.lanes(values), len(values)
    kept = below = i = 0
    while i + 4 * lanes <= size:
        simd.prefetch(values, i + ahead)
        simd.prefetch(values, i + ahead + 2 * lanes)
        a, b, c, d = _load_block(values, i)
        kept, below = _keep_lanes(a, -1, out, kept, below, low, high, side)
        kept, below = _keep_lanes(b, -1, out, kept, below, low, high, side)
        kept, below = _keep_lanes(c, -1, out, kept, below, low, high, side)
        kept, below = _keep_lanes(d, -1, out, kept, below, low, high, side)
        i += 4 * lanes
    if size < lanes:
        for i in range(size):
            wanted, under = _sides(simd.splat(values, values[i]), low, high, side)
            out[kept] = values[i]
            kept += wanted & 1
            below += under & 1
        return kept, below
    while i < size:
        # The last vector overlaps the one before, and the lanes seen already are masked off.
        first = min(i, size - lanes)
        vector, fresh = simd.load(values, first), -1 << (i - first)
        kept, below = _keep_lanes(vector, fresh, out, kept, below, low, high, side)
        i += lanes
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
        size, _ = _keep(values, scratch[1], lowest, highest, PRESENT, ahead)
        current, ahead = scratch[1, :size], 0
    while size > _SORTED_WHOLE:
        out = scratch[side]
        low, high = _bracket(current, rank, narrow, out, limits)
        kept, below = _keep(current, out, low, high, BETWEEN, ahead)
        if rank < below:
            kept, _ = _keep(current, out, low, high, BELOW, 0)
        elif rank >= below + kept:
            rank -= below + kept
            kept, _ = _keep(current, out, low, high, ABOVE, 0)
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
