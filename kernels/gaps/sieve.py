"""Drops intervals that cannot border a gap, so that far fewer need sorting.

A bitmap marks the cells of a grid that lie strictly inside some interval. An interval that touches
only marked cells is dropped. The rest have every true gap, and false ones where the dropped were:
exactly those that begin in a marked cell. A mark that is missed only keeps more intervals, so
threads share one bitmap without locks.
"""

from typing import Any

import numpy as np

from laggard.kernels.compiler import kernel
from laggard.kernels.gaps.grids import signed_cell
from laggard.kernels.primitives import simd

# The cells that one word holds from any bit of its first byte.
_SPAN = 56
# Cells are worked out for a batch in vectors. The scattered accesses then follow back to back, so
# that many cache misses are in flight at once.
_BATCH = 256
_LINE = 8


def new_bitmap(cells: int) -> Any:
    return np.zeros(cells // 8 + 16, np.uint8)


def new_batch() -> Any:
    return np.zeros((2, _BATCH), np.int64)


@kernel(inline=True, allocates=False)
def _bits(first: int, count: int) -> int:
    """`count` cells from `first`, or as many as fit, in the word at the byte of `first`."""
    return ~(-1 << min(max(count, 0), _SPAN)) << (first & 7)


@kernel(inline=True, allocates=False)
def _set(bitmap: Any, byte: int, bits: int) -> None:
    simd.store_word(bitmap, byte, simd.load_word(bitmap, byte) | bits)


@kernel(inline=True, allocates=False)
def _pad(masks: Any, size: int) -> None:
    for i in range(size, _BATCH):
        masks[i] = 0


@kernel(inline=True, allocates=False)
def _fetch_next_batch(starts: Any, ends: Any, i: int) -> None:
    simd.prefetch(starts, i + _BATCH)
    simd.prefetch(ends, i + _BATCH)


@kernel(allocates=False)
def mark(start: Any, end: Any, grid: Any, bitmap: Any, batch: Any) -> None:
    places, masks = batch[0], batch[1]
    spare_words = len(start)  # Bounds the time spent on long intervals.
    for base in range(0, len(start), _BATCH):
        starts, ends, long = start[base : base + _BATCH], end[base : base + _BATCH], False
        for i in range(len(starts)):
            first = signed_cell(starts[i], grid) + 1
            count = signed_cell(ends[i], grid) - first if starts[i] == starts[i] else 0
            places[i], masks[i] = np.uint64(first) >> 3, _bits(first, count)
            long |= count > _SPAN
        _pad(masks, len(starts))
        for line in range(0, _BATCH, _LINE):
            _fetch_next_batch(starts, ends, line)
            for i in range(line, line + _LINE):
                _set(bitmap, places[np.uint64(i)], masks[np.uint64(i)])
        for i in range(len(starts) if long else 0):
            if simd.count_bits(masks[i]) == _SPAN:
                first = signed_cell(starts[i], grid) + 1 + _SPAN
                stop = signed_cell(ends[i], grid)
                while first < stop and spare_words:
                    _set(bitmap, first >> 3, _bits(first, stop - first))
                    first, spare_words = first + _SPAN, spare_words - 1


@kernel(allocates=False)
def sift(start: Any, end: Any, grid: Any, bitmap: Any, batch: Any, out: Any) -> int:
    """Copy the intervals that touch an unmarked cell, are long or are inverted, and count them."""
    places, masks = batch[0], batch[1]
    kept = 0
    for base in range(0, len(start), _BATCH):
        starts, ends = start[base : base + _BATCH], end[base : base + _BATCH]
        for i in range(len(starts)):
            first = signed_cell(starts[i], grid)
            count = signed_cell(ends[i], grid) - first + 1
            always = (count > _SPAN) | (ends[i] < starts[i])
            # The first cell is never inside an interval, so never marked.
            places[i], masks[i] = (
                0 if always else np.int64(np.uint64(first) >> 3),
                1 if always else _bits(first, count),
            )
        _pad(masks, len(starts))
        for line in range(0, _BATCH, _LINE):
            _fetch_next_batch(starts, ends, line)
            for i in range(line, line + _LINE):
                masks[np.uint64(i)] &= ~simd.load_word(bitmap, places[np.uint64(i)])
        for word in range(0, _BATCH, 64):
            dropped = 0
            for i in range(0, 64, simd.lanes(masks)):
                dropped |= simd.equal(simd.load(masks, word + i), 0) << i
            wanted = ~dropped
            while wanted:
                at = np.uint64(word + simd.first_bit(wanted))
                out[0][np.uint64(kept)], out[1][np.uint64(kept)] = starts[at], ends[at]
                kept, wanted = kept + 1, wanted & (wanted - 1)
    return kept


@kernel(allocates=False)
def close_false_gaps(runs: Any, count: int, grid: Any, bitmap: Any) -> int:
    """Join the runs of the kept intervals across false gaps, in place. Returns the new count."""
    starts, ends = runs
    last = 0
    for i in range(count - 1):
        cell = signed_cell(ends[i], grid)
        ends[last], starts[last + 1] = ends[i], starts[i + 1]
        last += ~simd.load_word(bitmap, cell >> 3) >> (cell & 7) & 1
    if count:
        ends[last] = ends[count - 1]
    return min(count, last + 1)
