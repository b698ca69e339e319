"""CPU kernels that merge intervals into runs: disjoint intervals in order of time."""

import math
from typing import Any

import numpy as np

from laggard.kernels.compiler import kernel
from laggard.kernels.gaps.grids import count_cells, make_grid, scatter
from laggard.kernels.primitives import simd

# What `sweep` returns in place of a count.
TOO_UNORDERED, INVERTED = -1, -2

# The most intervals that `sweep` is left to put in order by itself.
_CROWDED = 24
# Up to this many intervals, a cell for each stays in the cache.
_CACHED = 1 << 16
_COARSE_CELLS = 512
# Ordered intervals are swept in blocks that have a bit each in one word.
_BLOCK = 64
_LINE, _AHEAD = 8, 512


@kernel(inline=True, allocates=False)
def _merge_behind(starts: Any, ends: Any, last: int, start: Any, end: Any) -> tuple[int, int]:
    """Merge an interval that starts before run `last`. Returns the new last and the runs passed."""
    first = last
    while first > 0 and ends[first - 1] >= start:
        first -= 1
    stop = first
    while stop <= last and starts[stop] <= end:
        start, end = min(start, starts[stop]), max(end, ends[stop])
        stop += 1
    shift = first + 1 - stop
    i, step = (last, -1) if shift > 0 else (stop, 1)
    while shift and stop <= i <= last:
        starts[i + shift], ends[i + shift] = starts[i], ends[i]
        i += step
    starts[first], ends[first] = start, end
    return last + shift, last - first


@kernel(inline=True, allocates=False)
def _block_in_order(start: Any, end: Any, base: int, opened: Any) -> bool:
    """Whether the intervals from `base` are all proper, and start in order from `opened` on."""
    lanes = simd.lanes(start)
    proper = every = (1 << lanes) - 1
    for offset in range(0, _BLOCK, lanes):
        begins = simd.load(start, base + offset)
        proper &= simd.less(begins, simd.load(end, base + offset))
        proper &= simd.at_most(begins, simd.load(start, base + offset + 1))
    return bool(proper == every and start[np.uint64(base)] >= opened)


@kernel(inline=True, allocates=False)
def _sweep_block(
    start: Any, end: Any, base: int, run_start: Any, run_end: Any, last: int, reach: Any
) -> tuple[int, Any]:
    """Returns the new last run and its end. Unused run ends hold the reach before each interval."""
    held = last
    for line in range(0, _BLOCK, _LINE):
        simd.prefetch(start, base + line + _AHEAD)
        simd.prefetch(end, base + line + _AHEAD)
        for i in range(line, line + _LINE):
            run_end[np.uint64(held + i)] = reach
            reach = max(reach, end[np.uint64(base + i)])
    for i in range(0, _BLOCK, simd.lanes(start)):
        begins, reached = simd.load(start, base + i), simd.load(run_end, held + i)
        gaps = simd.greater(begins, reached)
        simd.store(run_end, last, simd.compress(reached, gaps))
        simd.store(run_start, last + 1, simd.compress(begins, gaps))
        last += simd.count_bits(gaps)
    return last, reach


@kernel(allocates=False)
def sweep(start: Any, end: Any, run_start: Any, run_end: Any, patient: bool) -> int:
    """Merge intervals into runs and count them. The runs may overwrite the intervals.

    Intervals nearly in order, as from interleaved streams, are merged where they belong. Unless
    `patient`, it gives up when that costs more than sorting would.
    """
    first = 0
    while first < len(start) and not end[first] > start[first]:
        if end[first] < start[first]:
            return INVERTED
        first += 1
    if first == len(start):
        return 0
    last, passed, opened, reach = 0, 0, start[first], end[first]
    run_start[0] = opened
    for base in range(first + 1, len(start), _BLOCK):
        if base + _BLOCK < len(start) and _block_in_order(start, end, base, opened):
            last, reach = _sweep_block(start, end, base, run_start, run_end, last, reach)
            opened = run_start[np.uint64(last)]
            continue
        for i in range(base, min(base + _BLOCK, len(start))):
            begins, ends = start[np.uint64(i)], end[np.uint64(i)]
            if not ends > begins:
                if ends < begins:
                    return INVERTED
                continue
            run_end[np.uint64(last)] = reach
            if begins < opened:
                last, distance = _merge_behind(run_start, run_end, last, begins, ends)
                opened, reach = run_start[last], run_end[last]
                passed += distance
                if passed > 6 * i + 200 and not patient:
                    return TOO_UNORDERED
                continue
            # No branch on the gap, which is unpredictable: the next slot is written either way.
            run_start[np.uint64(last + 1)] = begins
            last += begins > reach
            opened = run_start[np.uint64(last)]
            reach = max(reach, ends)
    run_end[last] = reach
    return last + 1


@kernel(inline=True, allocates=False)
def _finite_range(values: Any) -> tuple[Any, Any]:
    low = high = values.dtype.type(0)
    for value in values:
        if abs(np.float64(value)) < math.inf:
            low = high = value
            break
    for i in range(len(values)):
        value = values[i] if values[i] - values[i] == 0 else low
        low, high = min(low, value), max(high, value)
    return low, high


@kernel(allocates=False)
def _sort_roughly(start: Any, end: Any, spare: Any, ordered: Any, table: Any, stack: Any) -> None:
    """Copy intervals to `ordered`, each near its place by start. `spare` may be the input.

    Intervals are spread over about as many cells, and crowded cells are spread again.
    """
    first, stop, waiting = 0, len(start), 0
    while True:
        size = stop - first
        keys = start[first:stop]
        low, high = _finite_range(keys)
        grid, cells = make_grid(low, high, 2 * size if size <= _CACHED else _COARSE_CELLS)
        places = table[:cells]
        count_cells(keys, grid, places)
        place = first
        for cell in range(len(places)):
            count, places[cell] = places[cell], place
            if _CROWDED < count < size:
                stack[waiting], stack[waiting + 1] = place, place + count
                waiting += 2
            place += count
        scatter(keys, grid, places, (keys, end[first:stop]), ordered)
        if not waiting:
            return
        waiting -= 2
        first, stop = stack[waiting], stack[waiting + 1]
        start, end = spare
        for i in range(first, stop):
            spare[0][i], spare[1][i] = ordered[0][i], ordered[1][i]


def segment_scratch(size: int, dtype: Any) -> tuple[Any, ...]:
    """What `merge_segments` needs for segments up to `size`. Untouched unless one needs sorting."""
    table, stack = np.empty(2 * min(size, _CACHED), np.int64), np.empty(size // 8 + 2, np.int64)
    return np.empty(size, dtype), np.empty(size, dtype), table, stack


@kernel(allocates=False)
def merge_segments(
    source: Any, edges: Any, runs: Any, counts: Any, shuffled: bool, scratch: Any
) -> None:
    """Merge each segment of `source` into runs that start at the same edge, and count them.

    If `shuffled`, segments are sorted without first trying a sweep, and `runs` may be `source`.
    """
    sorted_start, sorted_end, table, stack = scratch
    for segment in range(len(counts)):
        first, stop = edges[segment], edges[segment + 1]
        start, end = source[0][first:stop], source[1][first:stop]
        out = runs[0][first:stop], runs[1][first:stop]
        count = TOO_UNORDERED
        if not shuffled or stop - first <= _CROWDED:
            count = sweep(start, end, out[0], out[1], False)
        if count == TOO_UNORDERED:
            _sort_roughly(start, end, out, (sorted_start, sorted_end), table, stack)
            start, end = sorted_start[: stop - first], sorted_end[: stop - first]
            count = sweep(start, end, out[0], out[1], True)
        counts[segment] = count


@kernel(allocates=False)
def join_segments(runs: Any, edges: Any, counts: Any, patient: bool) -> int:
    """Merge the runs of consecutive segments into one list at the front. Returns its length."""
    starts, ends = runs
    last, passed = -1, 0
    for segment in range(len(counts)):
        i, stop = edges[segment], edges[segment] + counts[segment]
        while i < stop and last >= 0 and starts[i] <= ends[last]:
            last, distance = _merge_behind(starts, ends, last, starts[i], ends[i])
            passed += distance
            if passed > i + 10_000 and not patient:
                return TOO_UNORDERED
            i += 1
        if i > last + 1:
            for offset in range(stop - i):
                source, target = np.uint64(i + offset), np.uint64(last + 1 + offset)
                starts[target], ends[target] = starts[source], ends[source]
        last += stop - i
    return last + 1


@kernel(allocates=False)
def write_gaps(runs: Any, edges: Any, counts: Any, bounded: bool, bounds: Any, gaps: Any) -> int:
    """Write (start, end, segment) for the gaps between each segment's runs. Returns how many."""
    (starts, ends), (gap_start, gap_end, gap_group) = runs, gaps
    size = 0
    for group in range(len(counts)):
        first, stop = edges[group], edges[group] + counts[group]
        if bounded:
            idle_from, limit = bounds[0][group], bounds[1][group]
        elif stop > first:
            idle_from, limit = starts[first], ends[stop - 1]
        else:
            continue
        for i in range(first, stop + 1):
            idle_until = min(starts[i], limit) if i < stop else limit
            if idle_until > idle_from:
                gap_start[size], gap_end[size], gap_group[size] = idle_from, idle_until, group
                size += 1
            if i < stop:
                idle_from = max(idle_from, ends[i])
    return size
