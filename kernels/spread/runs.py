"""Scans [step, rank] matrices for ranks that stay above, or jump above, a baseline."""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


@kernel(interpret=True)
def best_runs(
    values: Floats, baseline: Floats, allowance: Floats, cap: Floats
) -> tuple[Floats, Integers, Integers]:
    """For each column, the run of rows with the largest sum of its excess less `allowance`.

    The excess over the row's baseline is held between `-allowance` and `cap`, so that no spike
    makes a run and no dip breaks one. NaN adds nothing. Returns (sum, first row, last row).
    """
    rows, columns = values.shape
    best, running = np.zeros(columns), np.zeros(columns)
    first, last = np.zeros(columns, np.int64), np.zeros(columns, np.int64)
    since = np.zeros(columns, np.int64)
    for row in range(rows):
        level = baseline[row]
        for column in range(columns):
            excess = values[row, column] - level
            gain = min(max(excess, -allowance[column]), cap[column]) - allowance[column]
            before = running[column]
            began = row if before <= 0 else since[column]
            total = max(before, 0.0) + (gain if excess == excess else 0.0)
            better = total > best[column]
            running[column], since[column] = total, began
            best[column] = total if better else best[column]
            first[column] = began if better else first[column]
            last[column] = row if better else last[column]
    return best, first, last


@kernel(interpret=True)
def cells_above(values: Floats, limit: Floats) -> tuple[Integers, Integers]:
    """The rows and columns of the values above their row's limit."""
    rows, columns = values.shape
    counts = np.zeros(rows, np.int64)
    for row in range(rows):
        count = 0
        for column in range(columns):
            count += values[row, column] > limit[row]
        counts[row] = count
    found = np.empty((2, counts.sum()), np.int64)
    filled = 0
    for row in range(rows):
        for column in range(columns if counts[row] else 0):
            if values[row, column] > limit[row]:
                found[0, filled], found[1, filled] = row, column
                filled += 1
    return found[0], found[1]
