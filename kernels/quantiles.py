"""Exact rolling quantiles."""

from collections.abc import Sequence

import numpy as np

from laggard.kernels.arguments import Array, as_rows, as_window, fractional


def rolling_quantiles(
    x: Array,
    window: int,
    quantiles: float | Sequence[float] = (0.5, 0.95, 0.99),
    *,
    device: str = "auto",
) -> Array:
    """Quantiles of the last `window` samples along the last axis, shaped [quantile, *x.shape]."""
    import bisect

    rows, shape = as_rows(x, "x")
    window = as_window(window)
    levels = np.atleast_1d(quantiles).tolist()
    out = np.full((len(levels), *rows.shape), np.nan, fractional(rows.dtype))
    for r, row in enumerate(rows.tolist()):
        held: list[float] = []
        for t, value in enumerate(row):
            if value == value:
                bisect.insort(held, value)
            if t >= window and row[t - window] == row[t - window]:
                del held[bisect.bisect_left(held, row[t - window])]
            for i, q in enumerate(levels if held else []):
                at = (len(held) - 1) * q
                low, high = held[int(at)], held[min(int(at) + 1, len(held) - 1)]
                out[i, r, t] = low + (high - low) * (at - int(at))
    return out.reshape(*np.shape(quantiles), *shape)
