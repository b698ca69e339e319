"""Skew on the CPU."""

import math
from typing import Any

import numpy as np

from laggard.kernels.compiler import kernel
from laggard.kernels.primitives import simd, tiles
from laggard.kernels.primitives.arguments import extremes, frozen
from laggard.kernels.primitives.ordering import (
    BETWEEN,
    NOTHING,
    SLACK,
    scan,
    select_pair,
    selection_scratch,
)
from laggard.kernels.primitives.scalars import difference, record_skew
from laggard.kernels.primitives.substitutes import skew_by_sorting
from laggard.kernels.spread.short_rows import skew_of_short_rows
from laggard.kernels.threads import run_parallel, split_evenly

# Fewer samples than this are not worth a thread.
_SMALLEST_TASK = 200_000
# The longest row that is sorted whole. Wider vectors sort more rows at once.
_SHORT_ROW = 4 * tiles.VECTOR_BYTES
# A float beyond this does not fit in an int64.
_LARGEST_CONVERTIBLE = 9e18


def skew_rows(rows: Any, results: tuple[Any, ...]) -> None:
    """Fill (skew, median, max, argmax) for a matrix that is not empty."""
    ranks, limits = rows.shape[1], extremes(rows.dtype)

    def run(part: slice) -> None:
        samples, own = frozen(rows[part]), tuple(result[part] for result in results)
        if ranks <= _SHORT_ROW:
            skew_of_short_rows(samples, own)
        else:
            near, scratch = (
                np.empty(ranks + SLACK, rows.dtype),
                selection_scratch(ranks, rows.dtype),
            )
            _skew_long(samples, near, scratch, limits, own)

    run_parallel(run, split_evenly(len(rows), _SMALLEST_TASK // ranks))


@kernel(inline=True, allocates=False)
def _find(row: Any, value: Any) -> Any:
    """The first position of a value that is in the row."""
    lanes, i = simd.lanes(row), 0
    while i + 4 * lanes <= len(row):
        matches = 0
        for j in range(4):
            matches |= simd.equal(simd.load(row, i + j * lanes), value)
        if matches:
            break
        i += 4 * lanes
    while True:
        first = min(i, len(row) - lanes)
        matches = simd.equal(simd.load(row, first), value)
        if matches:
            return first + simd.first_bit(matches)
        i += lanes


@kernel(allocates=False, substitute=skew_by_sorting)
def _skew_long(rows: Any, near: Any, scratch: Any, limits: Any, results: Any) -> None:
    """In a steady job each row's median lies near the last one's.

    So the pass that finds the max also copies the samples within `reach` of that, and if the new
    median is among them the rest are never read again. Misses make it try ever more rarely.
    """
    ranks, convert = rows.shape[1], rows.dtype.type
    wanted = 4.5 * math.sqrt(ranks)  # Between steady rows the median moves sqrt(ranks / 2) places.
    centre, reach, next_try, pause = 0.0, 0.0, 1, 0
    for index in range(len(rows)):
        row = candidates = rows[index]
        trying = index >= next_try and abs(centre) + reach < _LARGEST_CONVERTIBLE
        if trying:
            bracket = convert(centre - reach), convert(centre + reach)
            kept, below, count, peak = scan(row, near, bracket, BETWEEN, ranks, limits[0])
        else:
            kept, below, count, peak = scan(row, near, limits, NOTHING, ranks, limits[0])
        if count == 0:
            record_skew(results, index, peak, -1, peak, peak)
            continue
        size, rank = count, (count - 1) >> 1
        hit = trying and below <= rank and count >> 1 < below + kept
        if hit:
            candidates, size, rank = near[:kept], kept, rank - below
        low, high = select_pair(candidates, size, rank, scratch, limits)
        record_skew(results, index, peak, _find(row, peak), low, low if count & 1 else high)

        centre = np.float64(low)
        if trying and kept:
            reach *= min(wanted / kept, 4.0)
        elif trying or not 0 < reach < _LARGEST_CONVERTIBLE:
            reach = difference(peak, low) * wanted / ranks / 3
        if trying:
            pause = pause // 2 if hit and kept < 4 * wanted else min(2 * pause + 1, 64)
            next_try = index + 1 + pause // 2
