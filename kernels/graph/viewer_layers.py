"""Splits intervals into layers in which they nest, as trace viewers require of one thread."""

import numpy as np

from laggard.kernels.compiler import kernel
from laggard.kernels.primitives.arguments import Array


@kernel(interpret=True)
def nested_layers(track: Array, start: Array, end: Array, may_nest: Array) -> Array:
    """The first layer of its track in which each interval crosses no other's edge.

    Intervals come sorted by track, by start, and then longest first. One that may not nest goes
    where nothing is open.
    """
    count = len(start)
    layer = np.empty(count, np.int64)
    parent = np.empty(count, np.int64)
    innermost = np.empty(count + 1, np.int64)
    used = 0
    for i in range(count):
        if i and track[i] != track[i - 1]:
            used = 0
        innermost[used] = -1
        for candidate in range(used + 1):
            open_one = innermost[candidate]
            while open_one >= 0 and end[open_one] <= start[i]:
                open_one = parent[open_one]
            innermost[candidate] = open_one
            if open_one < 0 or (may_nest[i] and end[i] <= end[open_one]):
                layer[i], parent[i], innermost[candidate] = candidate, open_one, i
                used = max(used, candidate + 1)
                break
    return layer
