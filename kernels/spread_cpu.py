"""Skew on the CPU."""

from typing import Any

from laggard.kernels import simd
from laggard.kernels.arguments import extremes, frozen
from laggard.kernels.compiler import kernel
from laggard.kernels.networks import network, new_tile, skew_short
from laggard.kernels.ordering import select_pair, selection_scratch
from laggard.kernels.scalars import record_skew
from laggard.kernels.threads import run_parallel, split_evenly

# Fewer samples than this are not worth a thread.
_SMALLEST_TASK = 200_000
_SHORT_ROW_BYTES = 320


def skew_rows(rows: Any, results: tuple[Any, ...]) -> None:
    """Fill (skew, median, max, argmax) for a matrix that is not empty."""
    ranks, limits = rows.shape[1], extremes(rows.dtype)

    def run(part: slice) -> None:
        samples, own = frozen(rows[part]), tuple(result[part] for result in results)
        if ranks * rows.itemsize <= _SHORT_ROW_BYTES:
            tile, tallies = new_tile(ranks, rows.dtype), new_tile(3, rows.dtype)
            skew_short(samples, network(ranks), tile, tallies, limits, own)
        else:
            _skew_long(samples, selection_scratch(ranks, rows.dtype), limits, own)

    run_parallel(run, split_evenly(len(rows), _SMALLEST_TASK // ranks))


@kernel(inline=True, allocates=False)
def _peak(row: Any, lowest: Any) -> tuple[Any, int, int]:
    """The largest sample, its first position (-1 if there is none), and the number of samples."""
    lanes, size = simd.lanes(row), len(row)
    best, count, i = simd.splat(row, lowest), 0, 0
    while i + 4 * lanes <= size:
        block = simd.splat(row, lowest)
        for j in range(4):
            vector = simd.load(row, i + j * lanes)
            block = simd.maximum(vector, block)
            count += simd.count_bits(simd.equal(vector, vector))
        best, i = simd.maximum(block, best), i + 4 * lanes
    while i + lanes <= size:
        vector = simd.load(row, i)
        best = simd.maximum(vector, best)
        count += simd.count_bits(simd.equal(vector, vector))
        i += lanes
    top = simd.largest(best)
    for j in range(i, size):
        top = row[j] if row[j] > top else top
        count += row[j] == row[j]
    base = 0
    while base + 4 * lanes <= size:
        # Maxima, with `lowest` for NaN, take one comparison for four vectors.
        best = simd.splat(row, lowest)
        for j in range(4):
            best = simd.maximum(simd.load(row, base + j * lanes), best)
        if simd.equal(best, top):
            break
        base += 4 * lanes
    for j in range(base, i, lanes):
        matches = simd.equal(simd.load(row, j), top)
        if matches:
            return top, j + simd.first_bit(matches), count
    for j in range(i, size):
        if row[j] == top:
            return top, j, count
    return top, -1, 0


@kernel(allocates=False)
def _skew_long(rows: Any, scratch: Any, limits: Any, results: Any) -> None:
    for index in range(len(rows)):
        peak, argmax, count = _peak(rows[index], limits[0])
        low = high = peak
        if count:
            low, high = select_pair(rows[index], count, (count - 1) >> 1, scratch, limits)
        record_skew(results, index, peak, argmax, low, low if count & 1 else high)
