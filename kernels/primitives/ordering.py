"""Vectorised sorting and selection, under the CPU's skew and rolling quantiles.

`limits` is always the pair that `arguments.extremes` gives for the dtype.
"""

from typing import Any

import numpy as np

from laggard.kernels.compiler import kernel
from laggard.kernels.primitives import simd

# Whole vectors are written past the last element, so buffers are this much longer.
SLACK = 32
# Sorting is quicker than another round of narrowing from here down.
_SORTED_WHOLE = 64

BELOW, BETWEEN, ABOVE, PRESENT, NOTHING = range(5)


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
def _scan_lanes(vector: Any, fresh: int, out: Any, bracket: Any, side: int, tally: Any) -> Any:
    kept, below, present, best = tally
    low, high = bracket
    under, numbers = simd.less(vector, low), simd.equal(vector, vector)
    if side != NOTHING:
        wanted = numbers
        if side == BETWEEN:
            wanted = simd.at_most(vector, high) ^ under
        elif side != PRESENT:
            wanted = under if side == BELOW else simd.greater(vector, high)
        simd.store(out, kept, simd.compress(vector, wanted & fresh))
        kept += simd.count_bits(wanted & fresh)
    below += simd.count_bits(under & fresh)
    return kept, below, present + simd.count_bits(numbers & fresh), simd.maximum(vector, best)


@kernel(inline=True, allocates=False)
def scan(values: Any, out: Any, bracket: Any, side: int, ahead: int, lowest: Any) -> Any:
    """Copy the values on `side` of a closed (low, high) range, fetching those `ahead` meanwhile.

    Returns how many it kept, how many are below, how many are not NaN, and the largest. Being
    inlined, it spends nothing on results that go unused. There must be a vector's worth of values.
    """
    lanes, size, i = simd.lanes(values), len(values), 0
    tally = 0, 0, 0, simd.splat(values, lowest)
    while i + 4 * lanes <= size:
        simd.prefetch(values, i + ahead)
        simd.prefetch(values, i + ahead + 2 * lanes)
        a, b, c, d = _load_block(values, i)
        tally = _scan_lanes(a, -1, out, bracket, side, tally)
        tally = _scan_lanes(b, -1, out, bracket, side, tally)
        tally = _scan_lanes(c, -1, out, bracket, side, tally)
        tally = _scan_lanes(d, -1, out, bracket, side, tally)
        i += 4 * lanes
    while i < size:
        # The last vector overlaps the one before, and the lanes seen already are masked off.
        first = min(i, size - lanes)
        tally = _scan_lanes(simd.load(values, first), -1 << (i - first), out, bracket, side, tally)
        i += lanes
    return tally[0], tally[1], tally[2], simd.largest(tally[3])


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
    if size < simd.lanes(values):
        size = 0
        for value in values:
            scratch[1, size] = value
            size += value == value
    elif count < size or size <= _SORTED_WHOLE:
        size = scan(values, scratch[1], limits, PRESENT, ahead, lowest)[0]
        current, ahead = scratch[1, :size], 0
    while size > _SORTED_WHOLE:
        out = scratch[side]
        low, high = _bracket(current, rank, narrow, out, limits)
        kept, below, _, _ = scan(current, out, (low, high), BETWEEN, ahead, lowest)
        if rank < below:
            kept = scan(current, out, (low, high), BELOW, 0, lowest)[0]
        elif rank >= below + kept:
            rank -= below + kept
            kept = scan(current, out, (low, high), ABOVE, 0, lowest)[0]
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
