"""Ties work to the host call that asked for it."""

import numpy as np
from numpy.typing import NDArray

from laggard.readers.spans import NO_TIME, Op
from laggard.readers.traces.events import Integers

# Gloo has no reduce-scatter of its own.
_GLOO_RUNS_AS = {Op.REDUCE_SCATTER: Op.ALL_REDUCE}


def match_ids(
    launch_ids: Integers, launch_start: Integers, work_ids: Integers, work_start: Integers
) -> Integers:
    """For each piece of work, the index of the launch with its correlation id, or -1.

    Where an id was used again, as after a restart, it is the latest launch before the work.
    """
    if not len(launch_ids):
        return np.full(len(work_ids), -1, np.int64)
    order = np.argsort(launch_ids, kind="stable")
    ordered = launch_ids[order]
    place = np.searchsorted(ordered, work_ids).clip(max=len(order) - 1)
    found = (ordered[place] == work_ids) & (work_ids != NO_TIME)
    shared = np.flatnonzero(found & np.append(ordered[1:] == ordered[:-1], False)[place])
    if len(shared):
        order = np.lexsort((launch_start, launch_ids))
        ids = np.append(ordered, work_ids[shared])
        merged = np.lexsort((np.append(launch_start[order], work_start[shared]), ids))
        is_launch = merged < len(order)
        rows, before = shared[merged[~is_launch] - len(order)], np.cumsum(is_launch)[~is_launch]
        place[rows] = np.maximum(place[rows], before - 1)
    return np.where(found, order[place], -1)


def pair_calls(
    call_start: Integers, call_op: NDArray[np.int8], span_start: Integers, span_op: NDArray[np.int8]
) -> Integers:
    """For each span on a backend's worker thread, the index of the call that queued it, or -1."""
    call_op = call_op.copy()
    for asked, run in _GLOO_RUNS_AS.items():
        if asked not in span_op:
            call_op[call_op == asked] = run
    paired = np.full(len(span_start), -1, np.int64)
    for op in np.unique(span_op):
        calls, spans = np.flatnonzero(call_op == op), np.flatnonzero(span_op == op)
        calls = calls[np.argsort(call_start[calls], kind="stable")]
        spans = spans[np.argsort(span_start[spans], kind="stable")]
        latest = np.searchsorted(call_start[calls], span_start[spans], side="right") - 1
        spans, latest = spans[latest >= 0], latest[latest >= 0]
        # Work is queued in order, so each span takes the latest call that later spans leave it.
        index = np.arange(len(spans))
        queued = np.minimum.accumulate((latest - index)[::-1])[::-1] + index
        # With too few calls to go round, one call ran several spans.
        paired[spans] = calls[queued if (queued >= 0).all() else latest]
    return paired
