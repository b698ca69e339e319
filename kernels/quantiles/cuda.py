"""Rolling quantiles on the GPU: a block per span of a row.

The block sorts its span once and builds a wavelet matrix over the samples' ranks. Each thread then
finds any order statistic of any window in log2(span) steps, independently of its neighbours and
whatever the data. Missing samples get an extra top bit, so the first level counts and drops them.

The workspace is (keys, tags, directory): the span's sorted keys, two rows that the levels
alternate between, and for each level and 32 positions, their bits and the number of ones before.
It is in shared memory for spans up to SHARED_SPAN, and in global memory beyond.
"""

import functools
import math
from typing import Any

import numpy as np
from numba import cuda

from laggard.kernels.cuda.block import (
    HIGHEST_KEY,
    THREADS,
    arithmetic,
    device_function,
    global_function,
    interpolate,
    rounded_product,
    running_sum,
    weight,
)

SHARED_SPAN = 2048


def directory_shape(span: int) -> tuple[int, int]:
    return span.bit_length(), span // 32 + 1


_LEVELS, _WORDS = directory_shape(SHARED_SPAN)


@device_function
def _sort(keys: Any, tags: Any, span: int) -> None:
    """Bitonic sort by key, then tag."""
    size = 2
    while size <= span:
        stride = size // 2
        while stride:
            for pair in range(cuda.threadIdx.x, span // 2, cuda.blockDim.x):
                i = 2 * pair - (pair & (stride - 1))
                j = i + stride
                falling = keys[i] > keys[j] or (keys[i] == keys[j] and tags[i] > tags[j])
                if falling == (i & size == 0):
                    keys[i], keys[j] = keys[j], keys[i]
                    tags[i], tags[j] = tags[j], tags[i]
            cuda.syncthreads()
            stride //= 2
        size *= 2


@device_function
def _ones_before(directory: Any, bit: int, position: int) -> Any:
    entry = directory[bit, position >> 5]
    return (entry >> 32) + np.int64(cuda.popc(entry & ((1 << (position & 31)) - 1)))


@device_function
def _build_level(
    source: Any, target: Any, directory: Any, bit: int, span: int, shared: Any
) -> None:
    """Record one bit of every rank, and move the ranks with a zero in front of those with a one."""
    thread, words, ones = cuda.threadIdx.x, span // 32, 0
    for first in range(0, words, cuda.blockDim.x):
        word, bits = first + thread, 0
        if word < words:
            for turn in range(32):
                place = (turn + thread) & 31  # Each thread starts on another memory bank.
                bits |= (np.int64(source[32 * word + place]) >> bit & 1) << place
        own = np.int64(cuda.popc(bits))
        through, total = running_sum(own, shared)
        if word < words:
            directory[bit, word] = (ones + through - own) << 32 | bits
        ones += total
    if thread == 0:
        directory[bit, words] = ones << 32
    cuda.syncthreads()
    for i in range(thread, span, cuda.blockDim.x):
        before = _ones_before(directory, bit, i)
        target[span - ones + before if source[i] >> bit & 1 else i - before] = source[i]
    cuda.syncthreads()


@device_function
def _descend(directory: Any, top_bit: int, span: int, first: int, stop: int, order: int) -> int:
    """The rank in the span of the sample that comes `order`-th in [first, stop)."""
    rank = 0
    for bit in range(top_bit - 1, -1, -1):
        ones_first, ones_stop = (
            _ones_before(directory, bit, first),
            _ones_before(directory, bit, stop),
        )
        zeros = (stop - ones_stop) - (first - ones_first)
        if order < zeros:
            first, stop = first - ones_first, stop - ones_stop
        else:
            all_zeros = span - _ones_before(directory, bit, span)
            first, stop = all_zeros + ones_first, all_zeros + ones_stop
            order, rank = order - zeros, rank | 1 << bit
    return rank


@functools.cache
def rolling_kernels(dtype: str) -> tuple[Any, Any]:
    """The kernels with a shared and a global workspace.

    They fill out[quantile, row, step] for the last steps of `rows`. Earlier steps are history.
    """
    to_key, from_key, difference = arithmetic(dtype)

    @device_function
    def index_span(x: Any, origin: int, span: int, workspace: Any, shared: Any) -> int:
        """Build the matrix for x[origin : origin + span]. Returns the bit that marks missing."""
        keys, tags, directory = workspace
        for i in range(cuda.threadIdx.x, span, cuda.blockDim.x):
            keys[i], tags[0, i] = HIGHEST_KEY, span + i
            if 0 <= origin + i < len(x) and x[origin + i] == x[origin + i]:
                keys[i], tags[0, i] = to_key(x[origin + i]), i
        cuda.syncthreads()
        _sort(keys, tags[0], span)
        for i in range(cuda.threadIdx.x, span, cuda.blockDim.x):
            tags[1, tags[0, i] & (span - 1)] = i | (tags[0, i] & span)
        cuda.syncthreads()
        top_bit = np.int64(cuda.popc(span - 1))
        for level in range(top_bit + 1):
            source, target = tags[(level + 1) % 2], tags[level % 2]
            _build_level(source, target, directory, top_bit - level, span, shared)
        return int(top_bit)

    @device_function
    def quantile(workspace: Any, top_bit: int, first: int, stop: int, level: float) -> Any:
        keys, _, directory = workspace
        first -= _ones_before(directory, top_bit, first)
        stop -= _ones_before(directory, top_bit, stop)
        if first == stop:
            return math.nan
        position = rounded_product(np.float64(stop - first - 1), level)
        order, span = int(position), 1 << top_bit
        fraction = position - order
        lower = upper = from_key(keys[_descend(directory, top_bit, span, first, stop, order)])
        if fraction > 0:
            upper = from_key(keys[_descend(directory, top_bit, span, first, stop, order + 1)])
        offset = rounded_product(difference(upper, lower), weight(fraction))
        return interpolate(lower, upper, fraction, offset)

    @device_function
    def roll(rows: Any, window: int, levels: Any, span: int, out: Any, workspace: Any) -> None:
        shared = cuda.shared.array(THREADS, np.int64)
        steps, per_span = out.shape[2], span - window + 1
        spans, history = (steps + per_span - 1) // per_span, rows.shape[1] - steps
        for task in range(cuda.blockIdx.x, len(rows) * spans, cuda.gridDim.x):
            row, first = task // spans, task % spans * per_span
            origin = history + first - (window - 1)
            top_bit = index_span(rows[row], origin, span, workspace, shared)
            for i in range(cuda.threadIdx.x, min(per_span, steps - first), cuda.blockDim.x):
                for q in range(len(levels)):
                    out[q, row, first + i] = quantile(workspace, top_bit, i, i + window, levels[q])
            cuda.syncthreads()

    @global_function
    def roll_in_shared(rows: Any, window: int, levels: Any, span: int, out: Any) -> None:
        keys = cuda.shared.array(SHARED_SPAN, np.int64)
        tags = cuda.shared.array((2, SHARED_SPAN), np.int32)
        directory = cuda.shared.array((_LEVELS, _WORDS), np.int64)
        roll(rows, window, levels, span, out, (keys, tags, directory))

    @global_function
    def roll_in_global(
        rows: Any,
        window: int,
        levels: Any,
        span: int,
        out: Any,
        keys: Any,
        tags: Any,
        directory: Any,
    ) -> None:
        block = cuda.blockIdx.x
        roll(rows, window, levels, span, out, (keys[block], tags[block], directory[block]))

    return roll_in_shared, roll_in_global
