"""The checked input of `bubbles`, and its result, for either device."""

import math
from typing import Any, NamedTuple

import numpy as np

from laggard.errors import UsageError
from laggard.kernels.primitives.arguments import Array, as_samples, extremes, library_of, on_gpu


class Bubbles(NamedTuple):
    """One entry per gap, in order of group and then time."""

    start: Array
    end: Array
    group: Array


class Intervals(NamedTuple):
    """Flat arrays of one dtype. Groups run from 0 to `group_count - 1`; None means all are 0."""

    start: Array
    end: Array
    groups: Array | None
    group_count: int
    in_group_order: bool
    bounds: tuple[Array, Array] | None
    # The caller's number for each group, if groups had to be renumbered.
    labels: Array | None = None


def as_intervals(start: Array, end: Array, groups: Array | None, bounds: Any) -> Intervals:
    start, end = as_samples(start, "start"), as_samples(end, "end")
    if start.shape != end.shape or start.ndim == 0:
        raise UsageError(f"start and end need one shape, not {start.shape} and {end.shape}")
    if on_gpu(start) != on_gpu(end) or (groups is not None and on_gpu(start) != on_gpu(groups)):
        raise UsageError("start, end and groups must be all on the GPU or all on the host")
    xp, rows = library_of(start), start.shape[:-1]
    edges = [] if bounds is None else _as_bounds(bounds, rows)
    dtype = _common_dtype(start, end, edges)
    count, ordered, labels = math.prod(rows), True, None
    if groups is not None:
        groups = _as_groups(groups, start)
        groups, count, ordered, labels = _number_groups(groups, edges)
    elif rows:
        groups = xp.repeat(xp.arange(count, dtype=np.int64), start.shape[-1])
    if any(edge.ndim and len(edge) != count for edge in edges):
        raise UsageError(f"bounds must be two numbers, or two arrays of {count}, one per group")
    spread = [xp.asarray(np.broadcast_to(edge, count).astype(dtype)) for edge in edges]
    start, end = (times.astype(dtype, copy=False).ravel() for times in (start, end))
    span = (spread[0], spread[1]) if spread else None
    return Intervals(start, end, groups, count, ordered, span, labels)


def refuse_inverted(intervals: Intervals) -> None:
    """Raise if an interval ends before it starts."""
    inverted = intervals.end < intervals.start
    if inverted.any():
        index = int(inverted.argmax())
        start, end = intervals.start[index], intervals.end[index]
        raise UsageError(f"interval {index} ends at {end}, before it starts at {start}")


def _as_bounds(bounds: Any, rows: tuple[int, ...]) -> list[Any]:
    """Two host arrays, each a scalar or a vector."""
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise UsageError("bounds must be a pair: (first, last)")
    edges = [as_samples(edge.get() if on_gpu(edge) else edge, "bounds") for edge in bounds]
    edges = [edge.ravel() if rows and edge.shape == rows else edge for edge in edges]
    if any(edge.ndim > 1 for edge in edges) or len({e.size for e in edges if e.ndim}) > 1:
        raise UsageError("bounds must be two numbers, or two arrays with one entry per group")
    for edge in edges:
        lowest, highest = extremes(edge.dtype)
        if not ((edge > lowest) & (edge < highest)).all():
            raise UsageError("bounds must be finite")
    if (edges[0] > edges[1]).any():
        raise UsageError("bounds must be (first, last), with first no later than last")
    return edges


def _common_dtype(start: Array, end: Array, bounds: list[Any]) -> Any:
    """The dtype of the intervals, unless it would round the bounds."""
    dtype = np.result_type(start.dtype, end.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        fits = all((edge.astype(dtype) == edge).all() for edge in bounds)
    if not start.size and bounds:
        return np.result_type(*bounds)
    return dtype if fits else np.dtype(np.float64)


def _as_groups(groups: Array, start: Array) -> Array:
    groups = as_samples(groups, "groups")
    if start.ndim > 1:
        raise UsageError("each row of start is a group already, so groups cannot be given")
    if groups.shape != start.shape or (groups.size and groups.dtype != np.int64):
        raise UsageError("groups must hold one integer for each interval")
    return groups.astype(np.int64, copy=False)


def _number_groups(groups: Array, bounds: list[Any]) -> tuple[Array, int, bool, Array | None]:
    """Groups numbered from 0, how many there are, whether they are in order, and their labels."""
    ordered = bool((groups[1:] >= groups[:-1]).all())
    extent = groups[[0, -1]] if ordered and groups.size else groups
    low, high = (int(extent.min()), int(extent.max())) if groups.size else (0, -1)
    if count := max((edge.size for edge in bounds if edge.ndim), default=0):
        if low < 0 or high >= count:
            raise UsageError(f"bounds cover groups 0 to {count - 1}, not {low} to {high}")
        return groups, count, ordered, None
    # With two numbers for bounds, a group that was never named must not appear as idle.
    if low >= 0 and high < len(groups) + 1024 and not bounds:
        return groups, high + 1, ordered, None
    labels, groups = library_of(groups).unique(groups, return_inverse=True)
    return groups.astype(np.int64, copy=False), len(labels), ordered, labels
