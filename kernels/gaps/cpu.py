"""Bubbles on the CPU: how the work is cut up between threads.

Intervals in order, or nearly, are merged in one pass. Others are sifted if they overlap enough,
then split into stretches of time small enough to sort in the cache.
"""

from typing import Any

import numpy as np

from laggard.kernels.gaps import sieve
from laggard.kernels.gaps.grids import count_cells, make_grid, scatter
from laggard.kernels.gaps.intervals import Bubbles, Intervals, refuse_inverted
from laggard.kernels.gaps.merging import (
    INVERTED,
    TOO_UNORDERED,
    join_segments,
    merge_segments,
    segment_scratch,
    sweep,
    write_gaps,
)
from laggard.kernels.primitives.arguments import frozen
from laggard.kernels.threads import run_parallel, split_evenly, thread_count

_SMALLEST_TASK = 100_000
_STRETCH = 12_000
_SAMPLE = 2048
# With fewer intervals than this running at once, most of them border a gap.
_WORTH_SIFTING = 1.3

Pair = tuple[Any, Any]


def find_gaps(intervals: Intervals) -> Bubbles:
    if intervals.groups is None:
        runs, count = _merge_all(intervals)
        if intervals.bounds is None:
            return _gaps_between(runs, count)
        edges, counts = np.array([0, count]), np.array([count])
    else:
        runs, edges, counts = _merge_groups(intervals)
    dtype, most = intervals.start.dtype, int(counts.sum()) + len(counts)
    gaps = np.empty(most, dtype), np.empty(most, dtype), np.empty(most, np.int64)
    first, last = intervals.bounds or (gaps[0][:0], gaps[0][:0])
    bounds = frozen(first), frozen(last)
    size = write_gaps(runs, edges, counts, intervals.bounds is not None, bounds, gaps)
    return Bubbles(*(column[:size] for column in gaps))


def _gaps_between(runs: Pair, count: int) -> Bubbles:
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
    return runs, _merge_shuffled(intervals, runs, parts)


def _merge_shuffled(intervals: Intervals, runs: Pair, parts: list[slice]) -> int:
    start, end = frozen(intervals.start), frozen(intervals.end)
    low, high, overlap = _estimate_range_and_overlap(start, end)
    if overlap < _WORTH_SIFTING:
        return _sort_and_merge(
            intervals, [(start[part], end[part]) for part in parts], runs, low, high
        )
    # About two cells to each start, unless intervals are so long that coarser ones will do.
    grid, cells = make_grid(low, high, max(2, int(len(start) * min(3, 12 / overlap))))
    bitmap = sieve.new_bitmap(cells)
    run_parallel(
        lambda part: sieve.mark(start[part], end[part], grid, bitmap, sieve.new_batch()), parts
    )

    def sift(part: slice) -> Pair:
        kept = np.empty_like(start[part]), np.empty_like(end[part])
        count = sieve.sift(start[part], end[part], grid, bitmap, sieve.new_batch(), kept)
        return frozen(kept[0][:count]), frozen(kept[1][:count])

    count = _sort_and_merge(intervals, run_parallel(sift, parts), runs, low, high)
    return sieve.close_false_gaps(runs, count, grid, bitmap)


def _estimate_range_and_overlap(start: Any, end: Any) -> tuple[Any, Any, float]:
    """From a sample: a range that outliers do not stretch, and how many intervals run at once."""
    picks = np.arange(_SAMPLE) * 2_654_435_761 % len(start)
    with np.errstate(all="ignore"):
        lengths = end[picks].astype(np.float64) - start[picks]
        sample = np.sort(start[picks][np.isfinite(lengths)])
        if len(sample) < _SAMPLE // 4 or len(start) < _STRETCH:
            return start.dtype.type(0), start.dtype.type(0), 0
        low, high = sample[2], sample[-3]
        typical = np.sort(lengths[np.isfinite(lengths)])[:-4].mean()
        return low, high, np.nan_to_num(typical * len(start) / (np.float64(high) - low))


def _sort_and_merge(
    intervals: Intervals, parts: list[Pair], runs: Pair, low: Any, high: Any
) -> int:
    size = sum(len(start) for start, _ in parts)
    grid, cells = make_grid(low, high, min(max(2, size // _STRETCH), 1024))
    edges = _sort_into_cells([start for start, _ in parts], grid, cells, parts, runs)
    counts = _checked(_merge_segments(runs, edges, runs), intervals)
    return join_segments(runs, edges, counts, True)


def _merge_groups(intervals: Intervals) -> tuple[Pair, Any, Any]:
    groups, source = frozen(intervals.groups), (frozen(intervals.start), frozen(intervals.end))
    if intervals.in_group_order:
        edges = np.searchsorted(groups, np.arange(intervals.group_count + 1))
    else:
        by_group = np.empty_like(source[0]), np.empty_like(source[1])
        cells = intervals.group_count
        grid, _ = make_grid(0, cells - 1, cells)
        parts = _one_part_per_thread(len(groups), max(cells, _SMALLEST_TASK))
        pieces = [(source[0][part], source[1][part]) for part in parts]
        edges = _sort_into_cells([groups[part] for part in parts], grid, cells, pieces, by_group)
        source = by_group
    runs = np.empty_like(source[0]), np.empty_like(source[1])
    return runs, edges, _checked(_merge_segments(source, edges, runs), intervals)


def _sort_into_cells(
    keys: list[Any], grid: Any, cells: int, parts: list[Pair], target: Pair
) -> Any:
    """Counting sort of the parts by cell, keeping the order within each. Returns the edges."""
    counts, indexes = np.empty((len(parts), cells), np.int64), range(len(parts))
    run_parallel(lambda i: count_cells(keys[i], grid, counts[i]), indexes)
    edges = np.concatenate([[0], counts.sum(axis=0).cumsum()])
    places = edges[:-1] + counts.cumsum(axis=0) - counts
    run_parallel(lambda i: scatter(keys[i], grid, places[i], parts[i], target), indexes)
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
