"""Rolling quantiles on the CPU.

From one step to the next a quantile moves by at most one place among the window's samples. So
only a band of samples around it is kept sorted, and the rest are merely counted. Vector
comparisons find the steps that can change the result, and the others cost nothing more. When the
quantile leaves the band, a new one is selected from the window. The band's margins adapt: a wide
one is left less often, and a narrow one is cheaper to update. The worst case is O(sqrt(window))
a step.
"""

import math
from typing import Any

import numpy as np

from laggard.kernels import simd
from laggard.kernels.arguments import extremes, frozen
from laggard.kernels.compiler import kernel
from laggard.kernels.ordering import SLACK, select_pair, selection_scratch, sort
from laggard.kernels.scalars import difference, interpolate, weight
from laggard.kernels.threads import run_parallel, split_evenly, thread_count

_SMALLEST_TASK = 50_000
# Steps examined together, one for each bit of an integer.
_TILE = 64
# Where the band's samples start in its buffer. Its low edge fills the places before them, and its
# high edge follows them. Samples equal to an edge are counted, not stored, so ties cost nothing.
_FIRST = SLACK
# A band up to this size is rewritten whole, which beats a mispredicted early exit.
_SHORT_BAND = 48


def roll_rows(rows: Any, window: int, levels: Any, out: Any) -> None:
    """Fill out[quantile, row, step] for a matrix that is not empty."""
    steps, limits = rows.shape[1], extremes(rows.dtype)
    row_parts = split_evenly(len(rows), _SMALLEST_TASK // steps)
    step_parts = [slice(0, steps)]
    if len(rows) < 2 * thread_count():
        step_parts = split_evenly(steps, _SMALLEST_TASK)

    def run(task: tuple[slice, slice]) -> None:
        part, span = task
        band = np.empty(window + 3 * SLACK, rows.dtype)
        buffers = band, selection_scratch(window, rows.dtype)
        samples = frozen(rows[part])
        for level, results in zip(levels.tolist(), out, strict=True):
            _roll(samples, window, level, span.start, span.stop, results[part], buffers, limits)

    run_parallel(run, [(part, span) for part in row_parts for span in step_parts])


@kernel(inline=True, allocates=False)
def _insert(band: Any, size: int, value: Any) -> int:
    """Add a value that lies between the band's edges. Returns how many places were rewritten."""
    lanes, i = simd.lanes(band), _FIRST + size + 1
    band[np.uint64(i)] = band[np.uint64(i - 1)]
    while True:
        i -= lanes
        capped = simd.minimum(simd.load(band, i), value)
        simd.store(band, i, simd.maximum(simd.load(band, i - 1), capped))
        if (i <= _FIRST) | ((size > _SHORT_BAND) & (band[np.uint64(i - 1)] <= value)):
            return _FIRST + size - i


@kernel(inline=True, allocates=False)
def _remove(band: Any, size: int, value: Any) -> int:
    lanes, i = simd.lanes(band), _FIRST + size
    edge = band[np.uint64(i)]
    following = simd.load(band, i - lanes + 1)
    while True:
        i -= lanes
        current = simd.load(band, i)
        # Blending `current` with `following` compiles to a masked store, ten times slower on AMD.
        moved = simd.minimum(simd.blend(current, edge, simd.less(current, value)), following)
        following = simd.load(band, i - lanes + 1)
        simd.store(band, i, moved)
        if (i <= _FIRST) | ((size > _SHORT_BAND) & (band[np.uint64(i - 1)] < value)):
            return _FIRST + size - i


@kernel(inline=True, allocates=False)
def _eventful(x: Any, first: int, window: int, low: Any, high: Any) -> int:
    """A bit for each step of a tile, clear if what enters and what leaves cancel out."""
    quiet = 0
    for i in range(0, _TILE, simd.lanes(x)):
        new, old = simd.load(x, first + i), simd.load(x, first + i - window)
        below = simd.less(new, low) & simd.less(old, low)
        above = simd.greater(new, high) & simd.greater(old, high)
        quiet |= (below | above | simd.equal(new, old)) << i
    return ~quiet


@kernel(inline=True, allocates=False)
def _fill(out: Any, first: int, stop: int, end: int, value: float) -> None:
    """Set out[first:stop]. Later places, up to `end`, may be overwritten too."""
    lanes = simd.lanes(out)
    if stop + lanes > end:
        for i in range(first, stop):
            out[i] = value
        return
    while True:
        simd.store(out, first, value)
        first += lanes
        if first >= stop:
            return


@kernel(allocates=False)
def _new_band(held: Any, count: int, first: int, last: int, buffers: Any, limits: Any) -> Any:
    """Sort the samples between two ranks of a window into the band. A side past the end is open.

    Returns the edges, then how many samples are below, at the low edge, inside and at the high.
    """
    band, scratch = buffers
    low, high = limits
    if first > 0:
        low = select_pair(held, count, first, scratch, limits)[0]
    if last < count - 1:
        high = select_pair(held, count, last, scratch, limits)[0]
    lanes, inner = simd.lanes(band), band[_FIRST:]
    below = at_low = size = at_high = 0
    whole_vectors = len(held) & -lanes
    for i in range(0, whole_vectors, lanes):
        vector = simd.load(held, i)
        inside = simd.greater(vector, low) & simd.less(vector, high)
        simd.store(inner, size, simd.compress(vector, inside))
        size += simd.count_bits(inside)
        below += simd.count_bits(simd.less(vector, low))
        at_low += simd.count_bits(simd.equal(vector, low))
        at_high += simd.count_bits(simd.equal(vector, high))
    for value in held[whole_vectors:]:
        inner[size] = value
        size += (value > low) & (value < high)
        below += value < low
        at_low += value == low
        at_high += value == high
    sort(inner, size, high)
    for i in range(0, _FIRST, lanes):
        simd.store(band, i, low)
    return low, high, below, at_low, size, at_high if high > low else 0


@kernel(inline=True, allocates=False)
def _margins(down: int, up: int, rose: bool, cheap: bool, least: int, most: int) -> tuple[int, int]:
    """Widen the side just left if updating the band cost less than making it. Otherwise narrow."""
    if not cheap:
        return max(least, down * 3 // 4), max(least, up * 3 // 4)
    if rose:
        return max(least, down * 7 // 8), min(most, 2 * up)
    return min(most, 2 * down), max(least, up * 7 // 8)


@kernel(allocates=False)
def _roll(
    rows: Any, window: int, level: float, first: int, end: int, out: Any, buffers: Any, limits: Any
) -> None:
    band = buffers[0]
    # The rank of a steady quantile wanders by about the square root of window * q * (1 - q).
    down = up = least = 8 + int(2 * math.sqrt(window * level * (1 - level)))
    most = 16 + min(int(24 * math.sqrt(window)), window // 5)
    for index in range(len(rows)):
        x, results = rows[index], out[index]
        held = x[max(0, first - window) : first]
        count = 0
        for value in held:
            count += value == value
        rank = int((count - 1) * level)
        state = _new_band(held, count, rank - down, rank + 1 + up, buffers, limits)
        low, high, below, at_low, size, at_high = state
        work, result, filled, tile, events, upcoming = 0, math.nan, first, first, 0, first
        while events or upcoming < end:
            if not events:
                tile, upcoming = upcoming, min(upcoming + _TILE, end)
                if upcoming - tile == _TILE and tile >= window and tile > first:
                    events = _eventful(x, tile, window, low, high)
                else:
                    events = ~(-2 << (upcoming - tile - 1))
                continue
            step = tile + simd.first_bit(events)
            events &= events - 1
            _fill(results, filled, step, end, result)
            filled = step

            if step >= window:
                value = x[np.uint64(step - window)]
                count -= value == value
                below -= value < low
                at_low -= value == low
                at_high -= (value == high) & (value > low)
                if min(value > low, value < high):
                    work += 256 + _remove(band, size, value)
                    size -= 1
            value = x[np.uint64(step)]
            count += value == value
            below += value < low
            at_low += value == low
            at_high += (value == high) & (value > low)
            if min(value > low, value < high):
                work += 256 + _insert(band, size, value)
                size += 1
            if count == 0:
                result = math.nan
                continue

            position = (count - 1) * level
            rank = int(position)
            fraction = position - rank
            sank = rank < below
            rose = rank + (fraction > 0) >= below + at_low + size + at_high
            # `work` and `price` are in places rewritten, about a tenth of a cycle each.
            price = 20 * count + 100 * size + 10_000
            if sank | rose | (size > 2 * (down + up)) | (work > 64 * price):
                down, up = _margins(down, up, not sank, work < price, least, most)
                held = x[max(0, step + 1 - window) : step + 1]
                state = _new_band(held, count, rank - down, rank + 1 + up, buffers, limits)
                low, high, below, at_low, size, at_high = state
                work, events, upcoming = 0, 0, step + 1
            place = rank - below - at_low
            lower = band[np.uint64(_FIRST + min(max(place, -1), size))]
            upper = band[np.uint64(_FIRST + min(max(place + 1, -1), size))]
            offset = difference(upper, lower) * weight(fraction)
            result = interpolate(lower, upper, fraction, offset)
        _fill(results, filled, end, end, result)
