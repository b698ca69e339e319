"""Skew: how far the largest sample of each row lies above its median."""

from typing import NamedTuple

import numpy as np

from laggard.errors import UsageError
from laggard.kernels.devices import run_on
from laggard.kernels.primitives.arguments import (
    Array,
    as_rows,
    library_of,
    on_its_device,
    skew_dtypes,
)
from laggard.kernels.spread.cpu import skew_rows


class Skew(NamedTuple):
    """Arrays shaped like the input without its last axis."""

    skew: Array
    median: Array
    max: Array
    argmax: Array


@on_its_device
def skew(x: Array, *, device: str = "auto") -> Skew:
    """Max minus median along the last axis, with the first position of the max.

    NaN is skipped, and a row with no samples gives NaN and argmax -1. `max` has the dtype of `x`.
    For int64, `median` and `skew` are float64, and `skew` is taken before any rounding.
    """
    rows, shape = as_rows(x, "x")
    if shape[-1] == 0 and len(rows) and rows.dtype == np.int64:
        raise UsageError("x has no samples along its last axis, and int64 has no NaN to say so")
    results = tuple(library_of(rows).empty(len(rows), dtype) for dtype in skew_dtypes(rows.dtype))
    if not rows.size and len(rows):
        for result, missing in zip(results, (np.nan, np.nan, np.nan, -1), strict=True):
            result.fill(missing)

    def cpu() -> None:
        if rows.size:
            skew_rows(rows, results)

    def cuda() -> None:
        from laggard.kernels.cuda import launch

        if rows.size:
            launch.skew_rows(rows, results)

    run_on(device, "skew", rows, cpu=cpu, cuda=cuda, passes=["skew"])
    return Skew(*(result.reshape(shape[:-1])[()] for result in results))
