"""Deals sequences into bins of nearly equal cost."""

import heapq

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel


@kernel
def deal_to_lightest(cost: NDArray[np.float64], bins: int, batch: int) -> NDArray[np.int64]:
    """Each item's bin. Every `batch` items start with empty bins, and come costliest first."""
    chosen = np.empty(len(cost), np.int64)
    for first in range(0, len(cost), batch):
        loads = [(0.0, number) for number in range(bins)]
        for item in range(first, min(first + batch, len(cost))):
            load, number = loads[0]
            chosen[item] = number
            heapq.heapreplace(loads, (load + cost[item], number))
    return chosen
