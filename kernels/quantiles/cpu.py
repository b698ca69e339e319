"""Rolling quantiles on the CPU.

From one step to the next a quantile moves by at most one place among the window's samples. So
only a band of samples around it is kept sorted, and the rest are merely counted. Vector
comparisons find the steps that can change the result, and the others cost nothing more. When the
quantile leaves the band, a new one is selected from the window. The band's margins adapt: a wide
one is left less often, and a narrow one is cheaper to update. The worst case is O(sqrt(window))
a step. Sorted stretches would leave every band quickly, and need none.
"""

import math
from itertools import product
from typing import Any

import numpy as np

from laggard.kernels.compiler import kernel
from laggard.kernels.primitives import simd
from laggard.kernels.primitives.arguments import extremes, frozen
from laggard.kernels.primitives.ordering import SLACK, select_pair, selection_scratch, sort
from laggard.kernels.primitives.scalars import between, locate
from laggard.kernels.primitives.sorting_networks import network, new_tile, roll_short
from laggard.kernels.primitives.substitutes import roll_by_sorting
from laggard.kernels.threads import run_parallel, split_evenly, thread_count

_SMALLEST_TASK = 50_000
_SHORT_WINDOW_BYTES = 128
# Steps examined together, one for each bit of an integer.
_TILE = 64
# Where the band's samples start in its buffer. Its low edge fills the places before them, and its
# high edge follows them. Samples equal to an edge are counted, not stored, so ties cost nothing.
_FIRST = 16
# A band up to this size is rewritten whole, which beats a mispredicted early exit.
_SHORT_BAND = 48


def roll_rows(rows: Any, window: int, levels: Any, out: Any) -> None:
    """Fill out[quantile, row, step] for a matrix that is not empty."""
    steps, limits = rows.shape[1], extremes(rows.dtype)
    row_parts = split_evenly(len(rows), _SMALLEST_TASK // steps)
    step_parts = [slice(0, steps)]
    if len(rows) < 2 * thread_count():
        step_parts = split_evenly(steps, _SMALLEST_TASK)

    def by_network(task: tuple[slice, slice]) -> None:
        part, span = task
        tile, counts = new_tile(window, rows.dtype), new_tile(1, rows.dtype)[0]
        samples, ends = frozen(rows[part]), (span.start, span.stop)
        buffers = network(window), tile, counts, limits[1]
        roll_short(samples, frozen(levels), ends, buffers, out, part.start)

    def by_band(task: tuple[slice, slice]) -> None:
        part, span = task
        band = np.empty(_FIRST + window + SLACK, rows.dtype)
        buffers = band, selection_scratch(window, rows.dtype)
        samples = frozen(rows[part])
        for level, results in zip(levels.tolist(), out, strict=True):
            _roll(samples, window, level, span.start, span.stop, results[part], buffers, limits)

    # A network sorts each window afresh, but then serves every quantile.
    short = window * rows.itemsize <= _SHORT_WINDOW_BYTES * math.sqrt(min(len(levels), 4))
    run_parallel(by_network if short else by_band, product(row_parts, step_parts))


@kernel(inline=True, allocates=False)
def _insert(band: Any, size: int, value: Any) -> Any:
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
def _remove(band: Any, size: int, value: Any) -> Any:
    lanes, i = simd.lanes(band), _FIRST + size
    following = simd.load(band, i - lanes + 1)
    while True:
        i -= lanes
        current = simd.load(band, i)
        moved = simd.blend(current, following, simd.less(current, value))
        following = simd.load(band, i - lanes + 1)
        simd.store(band, i, moved)
        if (i <= _FIRST) | ((size > _SHORT_BAND) & (band[np.uint64(i - 1)] < value)):
            return _FIRST + size - i


@kernel(inline=True, allocates=False)
def _classify(x: Any, first: int, window: int, low: Any, high: Any) -> tuple[int, int, int]:
    """Bits for a tile's steps: those that may change the result, and of them the hops up and down.

    In a hop, one sample leaves on one side of the band and one enters on the other.
    """
    new_below = new_above = old_below = old_above = same = 0
    for i in range(0, _TILE, simd.lanes(x)):
        new, old = simd.load(x, first + i), simd.load(x, first + i - window)
        new_below |= simd.less(new, low) << i
        new_above |= simd.greater(new, high) << i
        old_below |= simd.less(old, low) << i
        old_above |= simd.greater(old, high) << i
        same |= simd.equal(new, old) << i
    quiet = (new_below & old_below) | (new_above & old_above) | same
    return ~quiet, old_below & new_above, old_above & new_below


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


@kernel(inline=True, allocates=False)
def _read(band: Any, lower: int, upper: int, fraction: float) -> Any:
    return between(band[np.uint64(_FIRST + lower)], band[np.uint64(_FIRST + upper)], fraction)


@kernel(inline=True, allocates=False)
def _update(band: Any, tally: Any, value: Any, change: int) -> tuple[Any, int]:
    """Let a sample enter (+1) or leave (-1). Returns the new tally and the work done."""
    low, high, below, at_low, size, at_high = tally
    work = 0
    if (value >= low) & (value <= high):
        if (value > low) & (value < high):
            work = 256 + (_insert(band, size, value) if change > 0 else _remove(band, size, value))
            size += change
        else:
            at_low += change * (value == low)
            at_high += change * (value != low)
    return (low, high, below + change * (value < low), at_low, size, at_high), work


@kernel(allocates=False)
def _follow_sorted(x: Any, window: int, level: float, first: int, end: int, out: Any) -> int:
    """While windows only rise or only fall, read their quantiles by position.

    Fills `out` from step `first` up to the last such step, which it returns; at least `first`.
    """
    last = max(0, first + 1 - window)
    rising = x[last] <= x[first]
    while last + 1 < end:
        this, following = x[np.uint64(last)], x[np.uint64(last + 1)]
        if not (this <= following if rising else this >= following):
            break
        last += 1
    step = first
    while step < last:
        count = min(step + 1, window)
        rank, fraction = locate(count, level)
        place, above = (step + 1 - count + rank, 1) if rising else (step - rank, -1)
        low, high = x[place:], x[place + above * (fraction > 0) :]
        # Once windows are whole, the quantile keeps its place in them.
        results = out[step : last if count == window else step + 1]
        for i in range(len(results)):
            results[i] = between(low[i], high[i], fraction)
        step += len(results)
    return step


def _roll_in_numpy(
    rows: Any, window: int, level: float, first: int, end: int, out: Any, *_: Any
) -> Any:
    return roll_by_sorting(rows, window, [level], slice(first, end), out[None])


@kernel(allocates=False, substitute=_roll_in_numpy)
def _roll(
    rows: Any, window: int, level: float, first: int, end: int, out: Any, buffers: Any, limits: Any
) -> None:
    """The state is many scalars, which stay in registers only if one loop holds them all."""
    band = buffers[0]
    # The rank of a steady quantile wanders by about the square root of window * q * (1 - q).
    down = up = least = 6 + int(1.3 * math.sqrt(window * level * (1 - level)))
    most = 16 + min(int(10 * math.sqrt(window)), window // 5)
    # What a new band costs, like `work` in places rewritten.
    price = 7 * window + 5000
    for index in range(len(rows)):
        x, results = rows[index], out[index]
        held = x[max(0, first - window) : first]
        count = 0
        for value in held:
            count += value == value
        rank, fraction = locate(count, level)
        tally = _new_band(held, count, rank - down, rank + 1 + up, buffers, limits)
        work = events = hops_up = hops_down = 0
        result, filled, tile, upcoming = math.nan, first, first, first
        while events or upcoming < end:
            low, high, below, at_low, size, at_high = tally
            if not events:
                tile, upcoming = upcoming, min(upcoming + _TILE, end)
                events, hops_up, hops_down = ~(-2 << (upcoming - tile - 1)), 0, 0
                if upcoming - tile == _TILE and tile >= window and tile > first:
                    events, hops_up, hops_down = _classify(x, tile, window, low, high)

            # Hops only move the quantile within the band. Take those before any other event.
            others = events & ~(hops_up | hops_down)
            hops, place = events & ~others & (others ^ (others - 1)), rank - below - at_low
            events ^= hops
            while hops:
                bit = simd.first_bit(hops)
                moved = place + 2 * (hops_up >> bit & 1) - 1
                if np.uint64(moved) >= np.uint64(max(size - 1, 0)):
                    break
                _fill(results, filled, tile + bit, end, result)
                place, filled, hops = moved, tile + bit, hops & (hops - 1)
                result = _read(band, place, place + 1, fraction)
            events |= hops
            tally = low, high, rank - at_low - place, at_low, size, at_high
            if not events:
                continue

            step = tile + simd.first_bit(events)
            events &= events - 1
            _fill(results, filled, step, end, result)
            filled, new = step, x[np.uint64(step)]
            change = int(new == new)
            if step >= window:
                old = x[np.uint64(step - window)]
                tally, cost = _update(band, tally, old, -1)
                work, change = work + cost, change - (old == old)
            tally, cost = _update(band, tally, new, 1)
            work += cost
            if change:
                count += change
                rank, fraction = locate(count, level)
            if count == 0:
                result = math.nan
                continue

            _, _, below, at_low, size, at_high = tally
            sank = rank < below
            rose = rank + (fraction > 0) >= below + at_low + size + at_high
            if sank | rose | (size > 2 * (down + up)) | (work > 256 * price):
                down, up = _margins(down, up, not sank, work < price + 30 * size, least, most)
                followed = _follow_sorted(x, window, level, step, end, results)
                if followed > step:
                    step = filled = followed
                    count = min(step + 1, window)
                    rank, fraction = locate(count, level)
                held = x[max(0, step + 1 - window) : step + 1]
                tally = _new_band(held, count, rank - down, rank + 1 + up, buffers, limits)
                _, _, below, at_low, size, _ = tally
                work, events, upcoming = 0, 0, step + 1
            place = rank - below - at_low
            lower, upper = min(max(place, -1), size), min(max(place + 1, -1), size)
            result = _read(band, lower, upper, fraction)
        _fill(results, filled, end, end, result)
