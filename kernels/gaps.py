"""Bubbles: the gaps in a union of intervals."""

from typing import NamedTuple

import numpy as np

from laggard.kernels.arguments import Array


class Bubbles(NamedTuple):
    """One entry per gap, in order of group and then time."""

    start: Array
    end: Array
    group: Array


def bubbles(
    start: Array,
    end: Array,
    groups: Array | None = None,
    *,
    bounds: tuple[Array, Array] | None = None,
    device: str = "auto",
) -> Bubbles:
    """The stretches that no interval [start, end) covers. Intervals may overlap, in any order.

    `groups` gives each interval an integer, and each group has gaps of its own. `bounds` is
    (first, last), two numbers or two arrays indexed by group: gaps are cut to them, and idle time
    at either edge counts, as does all of a group with no intervals. Without bounds, gaps lie
    between a group's first and last interval. Empty intervals and those with a NaN are skipped;
    one that ends before it starts is an error.
    """
    start, end = np.asarray(start), np.asarray(end)
    groups = np.zeros(len(start), np.int64) if groups is None else np.asarray(groups, np.int64)
    if bounds is not None:
        size = max(np.size(bounds[0]), np.size(bounds[1]), groups.max(initial=0) + 1)
        first, last = (np.broadcast_to(edge, size) for edge in bounds)
        far = np.full(size, 2**63 - 1)
        start, end = np.concatenate([start, -far, last]), np.concatenate([end, first, far])
        groups = np.concatenate([groups, np.arange(size), np.arange(size)])
    kept = end > start
    start, end, groups = start[kept], end[kept], groups[kept]
    start, end = start[np.lexsort((start, groups))], end[np.lexsort((end, groups))]
    groups = np.sort(groups)
    gap = (start[1:] > end[:-1]) & (groups[1:] == groups[:-1])
    return Bubbles(end[:-1][gap], start[1:][gap], groups[1:][gap])
