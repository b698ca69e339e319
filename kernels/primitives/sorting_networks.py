"""Short windows on the CPU, sorted side by side.

With few samples there is little to vectorise within one. Instead WIDTH windows stand as
the columns of a tile, and one sorting network orders them all, with no branch on the data.
Counts are held in the samples' dtype, so that their vectors have as many lanes.
"""

import functools
import math
from typing import Any

import numpy as np

from laggard.kernels.compiler import kernel
from laggard.kernels.primitives import simd
from laggard.kernels.primitives.scalars import between, locate
from laggard.kernels.primitives.substitutes import roll_by_sorting

WIDTH = 32


def new_tile(lines: int, dtype: Any, width: int = WIDTH) -> Any:
    """Aligned, since a vector stored across two cache lines is slow to load again."""
    size = lines * width * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(lines, width)


@functools.cache
def network(size: int, spacing: int = WIDTH) -> Any:
    """Batcher's merge exchange for `size` samples, as pairs of offsets `spacing` apart."""
    pairs = []
    top = 1 << (size - 1).bit_length() >> 1
    for bit in (top >> shift for shift in range(top.bit_length())):
        merged, side, distance = top, 0, bit
        while distance > 0:
            pairs += [(i, i + distance) for i in range(size - distance) if i & bit == side]
            merged, side, distance = merged // 2, bit, merged - bit
    return spacing * np.array(pairs, np.int64).reshape(-1, 2)


@kernel(allocates=False)
def _sort_columns(tile: Any, pairs: Any, counts: Any, highest: Any) -> None:
    """Sort each column with its NaNs last, and count the other samples."""
    for column in range(0, WIDTH, simd.lanes(tile)):
        count, one = simd.splat(tile, 0), simd.splat(tile, 1)
        for line in range(len(tile)):
            vector = simd.load(tile, line * WIDTH + column)
            count = simd.add(count, simd.blend(one, 0, simd.equal(vector, vector)))
            simd.store(tile, line * WIDTH + column, simd.minimum(vector, highest))
        simd.store(counts, column, count)
    for pair in range(len(pairs)):
        first, second = pairs[pair, 0], pairs[pair, 1]
        for column in range(0, WIDTH, simd.lanes(tile)):
            left, right = simd.load(tile, first + column), simd.load(tile, second + column)
            simd.store(tile, first + column, simd.minimum(left, right))
            simd.store(tile, second + column, simd.maximum(right, left))


def _roll_short_in_numpy(
    rows: Any, levels: Any, steps: Any, buffers: Any, out: Any, first_row: int
) -> Any:
    own = out[:, first_row : first_row + len(rows)]
    return roll_by_sorting(rows, len(buffers[1]), levels, slice(*steps), own)


@kernel(allocates=False, substitute=_roll_short_in_numpy)
def roll_short(rows: Any, levels: Any, steps: Any, buffers: Any, out: Any, first_row: int) -> None:
    """Fill out[quantile, first_row + row, step] from steps[0] up to steps[1]."""
    pairs, tile, counts, highest = buffers
    window = len(tile)
    for row in range(len(rows)):
        x = rows[row]
        for first in range(steps[0], steps[1], WIDTH):
            width = min(WIDTH, steps[1] - first)
            for age in range(window):
                if first >= age and width == WIDTH:
                    for column in range(0, WIDTH, simd.lanes(x)):
                        simd.store(tile[age], column, simd.load(x, first - age + column))
                else:
                    for column in range(WIDTH):
                        inside = age - first <= column < width
                        tile[age, column] = x[first + column - age] if inside else highest
            _sort_columns(tile, pairs, counts, highest)
            for column in range(min(width, window - 1 - first)):
                counts[column] -= window - 1 - first - column  # The padding before the first step.
            for q in range(len(levels)):
                results = out[q, first_row + row, first : first + width]
                for column in range(width):
                    rank, fraction = locate(max(int(counts[column]), 1), levels[q])
                    low = tile[np.uint64(rank), column]
                    high = tile[np.uint64(rank + (fraction > 0)), column]
                    results[column] = between(low, high, fraction) if counts[column] else math.nan
