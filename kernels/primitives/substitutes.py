"""What NumPy does for small inputs in place of kernels that use vectors, with the same results."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from laggard.kernels.primitives import formulas
from laggard.kernels.primitives.arguments import extremes

_MOST_SORTED = 2**21


def skew_by_sorting(rows: Any, *scratch_and_results: Any) -> None:
    skew, median, top, argmax = scratch_and_results[-1]
    ordered, each = np.sort(rows, axis=1), np.arange(len(rows))
    count = (rows == rows).sum(axis=1)
    low, high, peak = (ordered[each, place] for place in ((count - 1) // 2, count // 2, count - 1))
    total = np.float64(low) + np.float64(high)
    median[:] = np.where(np.isfinite(total), total / 2, np.float64(low) / 2 + np.float64(high) / 2)
    top[:], argmax[:] = peak, np.where(count, (rows == peak[:, None]).argmax(axis=1), -1)
    if rows.dtype == np.int64:
        difference = formulas.integer_difference
        skew[:] = (difference(peak, low) + difference(peak, high)) / 2
    else:
        skew[:] = peak - median


def roll_by_sorting(rows: Any, window: int, levels: Any, steps: slice, out: Any) -> Any:
    """Fill out[quantile, row, steps], unless the windows hold too many samples to sort them all."""
    if rows.size * window > _MOST_SORTED:
        return NotImplemented
    present, highest = rows == rows, extremes(rows.dtype)[1]

    def windows(values: Any, padding: Any) -> Any:
        padded = np.pad(values, ((0, 0), (window - 1, 0)), constant_values=padding)
        return sliding_window_view(padded, window, axis=1)[:, steps]

    ordered = np.sort(windows(np.where(present, rows, highest), highest))
    count = windows(present, False).sum(axis=2, keepdims=True)
    difference = (
        formulas.integer_difference if rows.dtype == np.int64 else formulas.float_difference
    )
    for level, results in zip(levels, out, strict=True):
        fraction, rank = np.modf(np.maximum(count - 1, 0) * level)
        low = np.take_along_axis(ordered, rank.astype(np.int64), 2)
        high = np.take_along_axis(ordered, rank.astype(np.int64) + (fraction > 0), 2)
        offset = difference(high, low) * np.where(fraction < 0.5, fraction, fraction - 1)
        finite = np.where(fraction < 0.5, low, high) + offset
        infinite = np.where(fraction == 0, low, low * (1 - fraction) + high * fraction)
        value = np.where(np.isfinite(offset), finite, infinite)
        results[:, steps] = np.where(count, value, np.nan)[..., 0]
    return None
