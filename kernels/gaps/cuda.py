"""Merging intervals on the GPU, once they are in order of group and start.

An interval opens a run if it starts after all earlier ones of its group have ended. That reach is
a prefix maximum, and the run's place a prefix sum. Each block takes one contiguous share and scans
it a tile at a time, starting from what earlier launches recorded about the shares before it.
"""

import functools
from typing import Any

import numpy as np
from numba import cuda

from laggard.kernels.cuda.block import (
    LOWEST_KEY,
    THREADS,
    arithmetic,
    block_max,
    device_function,
    global_function,
    running_sum,
)


@device_function
def _inherited(groups: Any, share: int, reaches: Any, shared: Any) -> Any:
    """The last group before this block's share, and that group's reach."""
    block = cuda.blockIdx.x
    group = groups[block * share - 1] if block else -1
    reach = LOWEST_KEY
    for earlier in range(cuda.threadIdx.x, block, cuda.blockDim.x):
        if groups[(earlier + 1) * share - 1] == group:
            reach = max(reach, reaches[earlier])
    return group, block_max(reach, shared)


@device_function
def _scan_reach(group: int, reach: int, tile_groups: Any, tile_reach: Any) -> None:
    """Leave each thread's group, and the prefix maximum within that group, in shared memory."""
    thread, distance = cuda.threadIdx.x, 1
    tile_groups[thread], tile_reach[thread] = group, reach
    cuda.syncthreads()
    while distance < cuda.blockDim.x:
        if thread >= distance and tile_groups[thread - distance] == group:
            reach = max(reach, tile_reach[thread - distance])
        cuda.syncthreads()
        tile_reach[thread] = reach
        cuda.syncthreads()
        distance *= 2


@functools.cache
def run_kernels(dtype: str) -> tuple[Any, Any, Any]:
    """Three kernels, launched in turn. Shares are whole tiles, but for the last."""
    to_key, from_key, _ = arithmetic(dtype)

    @global_function
    def find_reach(intervals: Any, share: int, reaches: Any) -> None:
        """The latest end in each share's last group."""
        shared = cuda.shared.array(THREADS, np.int64)
        _, end, groups = intervals
        first = cuda.blockIdx.x * share
        stop, reach = min(first + share, len(end)), LOWEST_KEY
        for i in range(first + cuda.threadIdx.x, stop, cuda.blockDim.x):
            if groups[i] == groups[stop - 1]:
                reach = max(reach, to_key(end[i]))
        reach = block_max(reach, shared)
        if cuda.threadIdx.x == 0:
            reaches[cuda.blockIdx.x] = reach

    @device_function
    def sweep(intervals: Any, share: int, reaches: Any, opened: int, runs: Any, write: bool) -> Any:
        """Add the runs that open in this block's share to `opened`, and if asked write them."""
        shared = cuda.shared.array(THREADS, np.int64)
        tile_groups = cuda.shared.array(THREADS, np.int64)
        tile_reach = cuda.shared.array(THREADS, np.int64)
        (start, end, groups), (run_start, run_end, run_group) = intervals, runs
        thread, threads, first = cuda.threadIdx.x, cuda.blockDim.x, cuda.blockIdx.x * share
        stop = min(first + share, len(start))
        last_group, last_reach = _inherited(groups, share, reaches, shared)
        for tile in range(first, stop, threads):
            i = min(tile + thread, stop - 1)  # Spare threads repeat the last, which opens nothing.
            group, reach = groups[i], to_key(end[i])
            reach = max(reach, last_reach) if group == last_group else reach
            _scan_reach(group, reach, tile_groups, tile_reach)
            if thread:
                last_group, last_reach = tile_groups[thread - 1], tile_reach[thread - 1]
            opens = np.int64(group != last_group or to_key(start[i]) > last_reach)
            through, total = running_sum(opens, shared)
            run = opened + through - 1
            if write and opens:
                run_start[run], run_group[run] = start[i], group
                if run:
                    run_end[run - 1] = from_key(last_reach)
            if write and tile + thread == len(start) - 1:
                run_end[run] = from_key(tile_reach[thread])
            opened += total
            last_group, last_reach = tile_groups[threads - 1], tile_reach[threads - 1]
            cuda.syncthreads()
        return opened

    @global_function
    def count_runs(intervals: Any, share: int, reaches: Any, counts: Any) -> None:
        opened = sweep(intervals, share, reaches, np.int64(0), intervals, False)
        if cuda.threadIdx.x == 0:
            counts[cuda.blockIdx.x] = opened

    @global_function
    def write_runs(intervals: Any, share: int, reaches: Any, places: Any, runs: Any) -> None:
        sweep(intervals, share, reaches, places[cuda.blockIdx.x], runs, True)

    return find_reach, count_runs, write_runs
