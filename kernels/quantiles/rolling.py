"""Exact rolling quantiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from laggard.errors import UsageError
from laggard.kernels.devices import run_on
from laggard.kernels.primitives.arguments import (
    Array,
    as_rows,
    as_window,
    fractional,
    library_of,
    on_its_device,
)
from laggard.kernels.quantiles.cpu import roll_rows
from laggard.kernels.speeds import rolling_passes


@on_its_device
def rolling_quantiles(
    x: Array,
    window: int,
    quantiles: float | Sequence[float] = (0.5, 0.95, 0.99),
    *,
    device: str = "auto",
) -> Array:
    """Quantiles of the last `window` samples along the last axis, shaped [quantile, *x.shape].

    Windows are shorter at the start. NaN is skipped, and a window with no samples gives NaN.
    Results are interpolated as by `numpy.quantile`, in float32 for float32 and else in float64.
    A single number for `quantiles` gives the shape of `x`.
    """
    rows, shape = as_rows(x, "x")
    window = min(as_window(window), rows.shape[1])
    levels = _as_levels(quantiles)
    out = library_of(rows).empty((len(levels), *rows.shape), fractional(rows.dtype))

    def cpu() -> None:
        if out.size:
            roll_rows(rows, window, levels, out)

    def cuda() -> None:
        from laggard.kernels.cuda import launch

        if out.size:
            launch.roll_rows(rows, window, levels, out)

    work: Any = {"passes": rolling_passes(window, len(levels)), "returned_bytes": out.nbytes}
    run_on(device, "rolling_quantiles", rows, cpu=cpu, cuda=cuda, **work)
    return out.reshape(np.shape(quantiles) + shape)


def _as_levels(quantiles: Any) -> Any:
    try:
        levels = np.asarray(quantiles, np.float64)
    except (TypeError, ValueError):
        levels = np.array(np.nan)
    if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise UsageError(f"quantiles must be numbers from 0 to 1, such as 0.99, not {quantiles!r}")
    return levels.ravel()
