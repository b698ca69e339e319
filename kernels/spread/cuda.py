"""Skew and the best runs on the GPU.

For skew, a block per row narrows the range of keys that holds the median with histograms in shared
memory, one bin per thread, until each candidate can have a thread, which finds its rank by
counting. Every pass reads the row coalesced, and all but the first find it in the cache.
"""

import functools
import math
from typing import Any

import numpy as np
from numba import cuda

from laggard.kernels.cuda.block import (
    HIGHEST_KEY,
    LOWEST_KEY,
    THREADS,
    arithmetic,
    block_max,
    block_min,
    device_function,
    global_function,
    midpoint,
    running_sum,
)


@functools.cache
def skew_kernel(dtype: str) -> Any:
    to_key, from_key, difference = arithmetic(dtype)
    whole = dtype == "int64"

    @device_function
    def survey(row: Any, shared: Any) -> Any:
        """The number of samples, the lowest and highest key, and the highest's first position."""
        count, low, high, where = 0, HIGHEST_KEY, LOWEST_KEY, len(row)
        for i in range(cuda.threadIdx.x, len(row), cuda.blockDim.x):
            if row[i] == row[i]:
                key = to_key(row[i])
                if count == 0 or key > high:
                    high, where = key, i
                count, low = count + 1, min(low, key)
        top = block_max(high, shared)
        where = block_min(where if high == top else len(row), shared)
        return running_sum(count, shared)[1], block_min(low, shared), top, where

    @device_function
    def narrow(row: Any, low: int, high: int, rank: int, bins: Any, shared: Any) -> Any:
        """The bin of [low, high] that holds `rank`: its keys, the rank within it, and its count."""
        thread, threads = cuda.threadIdx.x, cuda.blockDim.x
        shift = 62
        while shift and (high >> (shift - 1)) - (low >> (shift - 1)) < threads:
            shift -= 1
        bins[thread] = 0
        cuda.syncthreads()
        for i in range(thread, len(row), threads):
            key = to_key(row[i])
            if row[i] == row[i] and low <= key <= high:
                cuda.atomic.add(bins, (key >> shift) - (low >> shift), 1)
        cuda.syncthreads()
        own = np.int64(bins[thread])
        before = running_sum(own, shared)[0] - own
        if before <= rank < before + own:
            shared[0], shared[1], shared[2] = thread, before, own
        cuda.syncthreads()
        first, before, count = ((low >> shift) + shared[0]) << shift, shared[1], shared[2]
        cuda.syncthreads()
        return max(low, first), min(high, first | ((1 << shift) - 1)), rank - before, count

    @device_function
    def rank_few(row: Any, low: int, high: int, rank: int, bins: Any, shared: Any) -> Any:
        """The key of `rank` among those in [low, high], which are no more than the threads."""
        thread = cuda.threadIdx.x
        if thread == 0:
            bins[0] = 0
        cuda.syncthreads()
        for i in range(thread, len(row), cuda.blockDim.x):
            key = to_key(row[i])
            if row[i] == row[i] and low <= key <= high:
                shared[cuda.atomic.add(bins, 0, 1)] = key
        cuda.syncthreads()
        candidate = LOWEST_KEY
        if thread < bins[0]:
            smaller = 0
            for i in range(bins[0]):
                smaller += shared[i] < shared[thread]
            if smaller <= rank:
                candidate = shared[thread]
        cuda.syncthreads()
        return block_max(candidate, shared)

    @device_function
    def following(row: Any, found: int, rank: int, shared: Any) -> Any:
        """The key of `rank + 1`, given that of `rank`."""
        reached, above = 0, HIGHEST_KEY
        for i in range(cuda.threadIdx.x, len(row), cuda.blockDim.x):
            if row[i] == row[i]:
                key = to_key(row[i])
                reached += key <= found
                above = min(above, key) if key > found else above
        above = block_min(above, shared)
        return found if running_sum(reached, shared)[1] > rank + 1 else above

    @global_function
    def skew(rows: Any, excess: Any, median: Any, top: Any, argmax: Any) -> None:
        shared = cuda.shared.array(THREADS, np.int64)
        bins = cuda.shared.array(THREADS, np.int32)
        for index in range(cuda.blockIdx.x, len(rows), cuda.gridDim.x):
            row = rows[index]
            count, low, high, where = survey(row, shared)
            if count == 0:
                if cuda.threadIdx.x == 0:
                    excess[index] = median[index] = top[index] = math.nan
                    argmax[index] = -1
                continue
            middle = (count - 1) // 2
            rank, candidates = middle, count
            while low < high and candidates > cuda.blockDim.x:
                low, high, rank, candidates = narrow(row, low, high, rank, bins, shared)
            if low < high:
                low = rank_few(row, low, high, rank, bins, shared)
            high = low if count % 2 else following(row, low, middle, shared)
            if cuda.threadIdx.x == 0:
                peak, lower, upper = row[where], from_key(low), from_key(high)
                top[index], argmax[index], median[index] = peak, where, midpoint(lower, upper)
                if whole:
                    excess[index] = (difference(peak, lower) + difference(peak, upper)) / 2
                else:
                    excess[index] = peak - median[index]

    return skew


@global_function
def best_runs_kernel(values: Any, vectors: Any, best: Any, first: Any, last: Any) -> None:
    """The twin of `runs.best_runs`: a thread per column, so that each row is read coalesced."""
    baseline, allowance, cap = vectors
    for column in range(cuda.grid(1), values.shape[1], cuda.gridsize(1)):
        allowed, most = allowance[column], cap[column]
        top, running, since, top_first, top_last = 0.0, 0.0, 0, 0, 0
        for row in range(len(values)):
            excess = values[row, column] - baseline[row]
            # Not min and max, which treat NaN otherwise on the GPU.
            held = -allowed if -allowed > excess else excess
            gain = (most if most < held else held) - allowed
            if running <= 0:
                running, since = 0.0, row
            running += gain if excess == excess else 0.0
            if running > top:
                top, top_first, top_last = running, since, row
        best[column], first[column], last[column] = top, top_first, top_last
