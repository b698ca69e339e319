"""Equal cells over a range of times, for sorting by counting and for maps of what is covered.

A grid is (low, high, shift, scale). A later time never gets an earlier cell, and the outermost
cells take whatever lies beyond the range.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from laggard.kernels.compiler import kernel
from laggard.kernels.primitives import simd
from laggard.kernels.primitives.scalars import difference


@kernel(allocates=False)
def make_grid(low: Any, high: Any, cells: int) -> tuple[Any, int]:
    """A grid of at most `cells` cells (2 or more) over a finite range, and how many it has."""
    width, shift = difference(high, low), 0
    while width >= cells and shift < 63:
        width, shift = width / 2, shift + 1
    half = np.float64(high) / 2 - np.float64(low) / 2
    grid = low, high, shift, min((cells - 1) / half, 1e308)
    return grid, signed_cell(high, grid) + 1


def cell_of(time: Any, grid: Any) -> Any:
    """The cell as a uint64; NaN gets the first. Kernels only."""
    raise NotImplementedError


def _integer_cell(time: Any, grid: Any) -> Any:
    low, high, shift, _ = grid
    return np.uint64(min(max(time, low), high) - low) >> np.uint64(shift)


def _float_cell(time: Any, grid: Any) -> Any:
    low, high, _, scale = grid
    within = min(time, high) if time > low else low
    # Halves, since the whole range may be wider than the largest float.
    return np.uint64(np.int64((np.float64(within) / 2 - np.float64(low) / 2) * scale))


@overload(cell_of, strict=False, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _cell_of(time: Any, grid: Any) -> Any:
    return _integer_cell if isinstance(time, types.Integer) else _float_cell


@kernel(inline=True, allocates=False)
def signed_cell(time: Any, grid: Any) -> Any:
    """For arithmetic, in which Numba would turn a uint64 and an int64 into a float."""
    return np.int64(cell_of(time, grid))


@kernel(allocates=False)
def count_cells(keys: Any, grid: Any, counts: Any) -> None:
    for cell in range(len(counts)):
        counts[cell] = 0
    for i in range(len(keys)):
        counts[cell_of(keys[i], grid)] += 1


@kernel(allocates=False)
def scatter(keys: Any, grid: Any, places: Any, source: Any, target: Any) -> None:
    """Copy each (start, end) to the next place of its key's cell, advancing `places`."""
    (start, end), (new_start, new_end) = source, target
    for i in range(len(keys)):
        cell = cell_of(keys[i], grid)
        place = np.uint64(places[cell])
        places[cell] += 1
        new_start[place], new_end[place] = start[i], end[i]
        if len(keys) > 8 * len(places):
            # Hundreds of write streams are more than the hardware prefetcher follows.
            simd.prefetch(new_start, place + np.uint64(8))
            simd.prefetch(new_end, place + np.uint64(8))
