"""How the spans of a thread nest. Threads are numbered from zero."""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

Integers = NDArray[np.int64]
Threads = NDArray[np.int32]

# Roles in `outermost`: a span that may be chosen, one that rules out whatever lies inside or
# around it, and one that rules out only what lies around it.
CANDIDATE, EXCLUSIVE, DIVIDER = 1, 2, 3
_LATEST = 2**63 - 1


def outer_first(rows: Integers, start: Integers, duration: Integers) -> Integers:
    """`rows` by start; among equal starts the longer first, then in their given order."""
    rows = rows[np.argsort(start[rows], kind="stable")]
    starts = start[rows]
    same = np.flatnonzero(starts[1:] == starts[:-1])
    if len(same):
        is_tied = np.zeros(len(rows), np.bool_)
        is_tied[same] = is_tied[same + 1] = True
        tied = rows[is_tied]
        rows[is_tied] = tied[np.lexsort((-duration[tied], start[tied]))]
    return rows


def enclosing(
    candidates: Integers, queries: Integers, thread: Threads, start: Integers, duration: Integers
) -> Integers:
    """For each query row, the innermost candidate row of its thread around its middle, or -1."""
    result = np.full(len(queries), -1, np.int64)
    if len(candidates) and len(queries):
        middle = start[queries] + duration[queries] // 2
        _enclosing(
            outer_first(candidates, start, duration),
            queries,
            middle,
            np.argsort(middle, kind="stable"),
            thread,
            start,
            duration,
            np.full(int(thread.max()) + 1, -1, np.int64),
            np.empty(len(candidates), np.int64),
            result,
        )
    return result


@kernel(allocates=False, interpret=True)
def _enclosing(
    candidates: Integers,
    queries: Integers,
    middle: Integers,
    order: Integers,
    thread: Threads,
    start: Integers,
    duration: Integers,
    top: Integers,
    below: Integers,
    result: Integers,
) -> None:
    opened = 0
    for query in order:
        while opened < len(candidates) and start[candidates[opened]] <= middle[query]:
            lane = thread[candidates[opened]]
            below[opened], top[lane] = top[lane], opened
            opened += 1
        lane = thread[queries[query]]
        while top[lane] >= 0:
            row = candidates[top[lane]]
            if start[row] + duration[row] >= middle[query]:
                result[query] = row
                break
            top[lane] = below[top[lane]]


def outermost(
    role: NDArray[np.int8], thread: Threads, start: Integers, duration: Integers
) -> Integers:
    """The rows of candidates that no other span rules out and no chosen one contains."""
    rows = outer_first(np.flatnonzero(role), start, duration)
    chosen = np.zeros(len(rows), np.bool_)
    if len(rows):
        edge = np.empty(int(thread.max()) + 1, np.int64)
        _outermost(rows, role, thread, start, duration, edge, chosen)
    return rows[chosen]


@kernel(allocates=False, interpret=True)
def _outermost(
    rows: Integers,
    role: NDArray[np.int8],
    thread: Threads,
    start: Integers,
    duration: Integers,
    edge: Integers,
    chosen: NDArray[np.bool_],
) -> None:
    for lane in range(len(edge)):
        edge[lane] = _LATEST
    for index in range(len(rows) - 1, -1, -1):
        row = rows[index]
        if role[row] == CANDIDATE:
            chosen[index] = start[row] + duration[row] <= edge[thread[row]]
        else:
            edge[thread[row]] = start[row]
    for lane in range(len(edge)):
        edge[lane] = -_LATEST
    for index in range(len(rows)):
        row = rows[index]
        chosen[index] = chosen[index] and start[row] >= edge[thread[row]]
        if chosen[index] or role[row] == EXCLUSIVE:
            edge[thread[row]] = max(edge[thread[row]], start[row] + duration[row])


def pair_edges(thread: Threads, opens: NDArray[np.bool_]) -> tuple[Integers, Integers]:
    """Match begin and end events, given in time order, as brackets are: the indexes of each."""
    partner = np.full(len(thread), -1, np.int64)
    if len(thread):
        top = np.full(int(thread.max()) + 1, -1, np.int64)
        _pair_edges(thread, opens, top, np.empty(len(thread), np.int64), partner)
    begins = np.flatnonzero(partner >= 0)
    return begins, partner[begins]


@kernel(allocates=False, interpret=True)
def _pair_edges(
    thread: Threads, opens: NDArray[np.bool_], top: Integers, below: Integers, partner: Integers
) -> None:
    for edge in range(len(thread)):
        lane = thread[edge]
        if opens[edge]:
            below[edge], top[lane] = top[lane], edge
        elif top[lane] >= 0:
            partner[top[lane]] = edge
            top[lane] = below[top[lane]]
