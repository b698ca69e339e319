"""Bubbles on the CPU: how the work is cut up between threads.

Intervals in order, or nearly, are merged in one pass. Others are first dealt into stretches of
time small enough to sort in the cache.
"""

from typing import Any

import numpy as np

from laggard.kernels.arguments import frozen
from laggard.kernels.intervals import Bubbles, Intervals, refuse_inverted
from laggard.kernels.merging import (
    INVERTED,
    TOO_UNORDERED,
    count_cells,
    join_segments,
    merge_segments,
    scatter,
    segment_scratch,
    sweep,
    write_gaps,
)
from laggard.kernels.threads import run_parallel, split_evenly, thread_count

_SMALLEST_TASK = 100_000
_STRETCH = 24_000

Pair = tuple[Any, Any]


def find_gaps(intervals: Intervals) -> Bubbles:
    if intervals.groups is None:
        runs, count = _merge_all(intervals)
        if intervals.bounds is None:
            return _between(runs, count)
        edges, counts = np.array([0, count]), np.array([count])
    else:
        runs, edges, counts = _merge_groups(intervals)
    dtype, most = intervals.start.dtype, int(counts.sum()) + len(counts)
    gaps = np.empty(most, dtype), np.empty(most, dtype), np.empty(most, np.int64)
    first, last = intervals.bounds or (gaps[0][:0], gaps[0][:0])
    bounds = frozen(first), frozen(last)
    size = write_gaps(runs, edges, counts, intervals.bounds is not None, bounds, gaps)
    return Bubbles(*(column[:size] for column in gaps))


def _between(runs: Pair, count: int) -> Bubbles:
    for column in runs:
        column.resize(count, refcheck=False)  # Gives the rest back without a copy.
    return Bubbles(runs[1][:-1], runs[0][1:], np.zeros(max(count - 1, 0), np.int64))


def _merge_all(intervals: Intervals) -> tuple[Pair, int]:
    start, end = frozen(intervals.start), frozen(intervals.end)
    runs = np.empty_like(start), np.empty_like(end)
    parts = _one_part_per_thread(len(start))

    def merge(part: slice) -> int:
        return sweep(start[part], end[part], runs[0][part], runs[1][part], False)

    counts = _checked(np.array(run_parallel(merge, parts)), intervals)
    if TOO_UNORDERED not in counts:
        count = join_segments(runs, np.array([part.start for part in parts]), counts, False)
        if count != TOO_UNORDERED:
            return runs, count
    edges = _deal(start, *_stretches(start), (start, end), runs)
    counts = _checked(_merge_segments(runs, edges, runs), intervals)
    return runs, join_segments(runs, edges, counts, True)


def _stretches(start: Any) -> tuple[Any, float, int]:
    """The origin, scale and number of cells that spread most starts, whatever a few outliers do."""
    sample = np.sort(start[:: max(1, len(start) // 1009)])
    sample = sample[np.isfinite(sample)]
    cells = min(len(start) // _STRETCH, 2048)
    if cells < 2 or len(sample) < 500:
        return start[0], 0.0, 1
    low, high = sample[2], sample[-3]
    width = high.item() - low.item()
    return low, cells / width if width else 0.0, cells


def _merge_groups(intervals: Intervals) -> tuple[Pair, Any, Any]:
    groups, source = frozen(intervals.groups), (frozen(intervals.start), frozen(intervals.end))
    if intervals.in_group_order:
        edges = np.searchsorted(groups, np.arange(intervals.group_count + 1))
    else:
        dealt = np.empty_like(source[0]), np.empty_like(source[1])
        edges = _deal(groups, np.int64(0), 1.0, intervals.group_count, source, dealt)
        source = dealt
    runs = np.empty_like(source[0]), np.empty_like(source[1])
    return runs, edges, _checked(_merge_segments(source, edges, runs), intervals)


def _deal(keys: Any, origin: Any, scale: float, cells: int, source: Pair, target: Pair) -> Any:
    """Counting sort by cell, which keeps the order within each. Returns the cells' edges."""
    parts = _one_part_per_thread(len(keys), max(cells, _SMALLEST_TASK))
    counts = np.empty((len(parts), cells), np.int64)
    indexes = range(len(parts))
    run_parallel(lambda i: count_cells(keys[parts[i]], origin, scale, counts[i]), indexes)
    edges = np.concatenate([[0], counts.sum(axis=0).cumsum()])
    places = edges[:-1] + counts.cumsum(axis=0) - counts

    def move(i: int) -> None:
        part = parts[i]
        scatter(keys[part], origin, scale, places[i], (source[0][part], source[1][part]), target)

    run_parallel(move, indexes)
    return edges


def _merge_segments(source: Pair, edges: Any, runs: Pair) -> Any:
    counts = np.zeros(len(edges) - 1, np.int64)
    shuffled, source = source is runs, (frozen(source[0]), frozen(source[1]))
    # Tasks hold whole segments, and about as many intervals each.
    cuts = np.searchsorted(edges, [part.start for part in split_evenly(edges[-1], _SMALLEST_TASK)])

    def merge(ends: tuple[int, int]) -> None:
        own = edges[ends[0] : ends[1] + 1]
        scratch = segment_scratch(np.diff(own).max(initial=0), runs[0].dtype)
        merge_segments(source, own, runs, counts[slice(*ends)], shuffled, scratch)

    run_parallel(merge, zip(cuts, [*cuts[1:], len(counts)], strict=True))
    return counts


def _one_part_per_thread(size: int, smallest: int = _SMALLEST_TASK) -> list[slice]:
    return split_evenly(size, max(smallest, size // thread_count()))


def _checked(counts: Any, intervals: Intervals) -> Any:
    if INVERTED in counts:
        refuse_inverted(intervals)
    return counts
