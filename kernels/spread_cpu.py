"""Skew on the CPU."""

import math
from typing import Any

import numpy as np

from laggard.kernels import simd
from laggard.kernels.arguments import extremes, frozen
from laggard.kernels.compiler import kernel
from laggard.kernels.ordering import select_pair, selection_scratch
from laggard.kernels.scalars import difference, midpoint
from laggard.kernels.threads import run_parallel, split_evenly

# Fewer samples than this are not worth a thread.
_SMALLEST_TASK = 200_000


def skew_rows(rows: Any, results: tuple[Any, ...]) -> None:
    """Fill (skew, median, max, argmax) for a matrix that is not empty."""
    ranks, limits = rows.shape[1], extremes(rows.dtype)
    whole = rows.dtype == np.int64

    def run(part: slice) -> None:
        scratch = selection_scratch(ranks, rows.dtype)
        _skew(frozen(rows[part]), whole, scratch, limits, *(result[part] for result in results))

    run_parallel(run, split_evenly(len(rows), _SMALLEST_TASK // ranks))


@kernel(inline=True, allocates=False)
def _peak(row: Any, lowest: Any) -> tuple[Any, int, int]:
    """The largest sample, its first position (-1 if there is none), and the number of samples."""
    lanes, size = simd.lanes(row), len(row)
    best, count, i = simd.splat(row, lowest), 0, 0
    while i + lanes <= size:
        vector = simd.load(row, i)
        best = simd.maximum(vector, best)
        count += simd.count_bits(simd.equal(vector, vector))
        i += lanes
    top = simd.largest(best)
    for j in range(i, size):
        top = row[j] if row[j] > top else top
        count += row[j] == row[j]
    # Matches are gathered 64 at a time, so that a short row has no branch to mispredict.
    for base in range(0, size, 64):
        matches, stop = 0, min(base + 64, i)
        for j in range(base, stop, lanes):
            matches |= simd.equal(simd.load(row, j), top) << (j - base)
        for j in range(stop, min(base + 64, size)):
            matches |= np.int64(row[j] == top) << (j - base)
        if matches:
            return top, base + simd.first_bit(matches), count
    return top, -1, 0


@kernel(allocates=False)
def _skew(
    rows: Any, whole: bool, scratch: Any, limits: Any, skew: Any, median: Any, top: Any, where: Any
) -> None:
    for index in range(len(rows)):
        row = rows[index]
        peak, where[index], count = _peak(row, limits[0])
        if count == 0:
            skew[index] = median[index] = top[index] = math.nan
            continue
        low, high = select_pair(row, count, (count - 1) >> 1, scratch, limits)
        if count & 1:
            high = low
        top[index], median[index] = peak, midpoint(low, high)
        if whole:
            # The median of large integers is rounded, but their distances need not be.
            skew[index] = (difference(peak, low) + difference(peak, high)) / 2
        else:
            skew[index] = peak - median[index]
