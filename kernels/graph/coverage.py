"""Which of several overlapping activities owns each moment of one rank's time."""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

Times = NDArray[np.int64]
Labels = NDArray[np.int8]


def paint(start: Times, end: Times, label: Labels, labels: int) -> tuple[Times, Labels]:
    """Flatten intervals into stretches, each with the highest label that covers it.

    Stretch i runs from `edges[i]` to `edges[i + 1]` and has label `owner[i]`; 0 means uncovered.
    """
    by_start, by_end = np.argsort(start, kind="stable"), np.argsort(end, kind="stable")
    return _sweep(start[by_start], label[by_start], end[by_end], label[by_end], labels)


def time_between(edges: Times, owner: Labels, labels: int, start: Times, end: Times) -> Times:
    """The time that each label owns inside each interval, as [interval, label]."""
    moments = np.concatenate([start, end])
    until = _owned_until(edges, owner, labels, moments, np.argsort(moments, kind="stable"))
    owned = until[len(start) :] - until[: len(start)]
    owned[:, 0] = end - start - owned[:, 1:].sum(axis=1)
    return owned


def stalls(
    edges: Times, free: NDArray[np.bool_], start: Times, end: Times, slack: float
) -> tuple[Times, Times, Times]:
    """The `free` stretches that a rank spent waiting for an operation: (operation, start, end).

    A stretch counts if, between it and the operation's end, the rank worked for at most `slack`
    times the stretch's length. A rank that worked for longer was not blocked by the operation.
    """
    return _stalls(edges, free, start, end, np.searchsorted(edges, end, side="left") - 1, slack)


@kernel(interpret=True)
def _sweep(
    start: Times, opening: Labels, end: Times, closing: Labels, labels: int
) -> tuple[Times, Labels]:
    count = len(start)
    edges = np.empty(2 * count, np.int64)
    owner = np.empty(2 * count, np.int8)
    open_now = np.zeros(labels, np.int64)
    opened = closed = stretches = current = 0
    while closed < count:
        now = end[closed] if opened == count else min(start[opened], end[closed])
        while opened < count and start[opened] == now:
            open_now[opening[opened]] += 1
            opened += 1
        while closed < count and end[closed] == now:
            open_now[closing[closed]] -= 1
            closed += 1
        top = labels - 1
        while top > 0 and open_now[top] == 0:
            top -= 1
        if top != current:
            edges[stretches], owner[stretches] = now, top
            stretches += 1
            current = top
    return edges[:stretches], owner[:stretches]


@kernel(interpret=True)
def _owned_until(edges: Times, owner: Labels, labels: int, moments: Times, order: Times) -> Times:
    """The time that each label owns before each moment. `order` sorts the moments."""
    owned, total = np.zeros((len(moments), labels), np.int64), np.zeros(labels, np.int64)
    stretch = 0
    for row in order:
        while stretch + 1 < len(edges) and edges[stretch + 1] <= moments[row]:
            total[owner[stretch]] += edges[stretch + 1] - edges[stretch]
            stretch += 1
        if len(edges) and edges[0] <= moments[row]:
            for label in range(labels):
                owned[row, label] = total[label]
            owned[row, owner[stretch]] += moments[row] - edges[stretch]
    return owned


@kernel(interpret=True)
def _stalls(
    edges: Times, free: NDArray[np.bool_], start: Times, end: Times, last: Times, slack: float
) -> tuple[Times, Times, Times]:
    found = [(np.int64(0), np.int64(0), np.int64(0)) for _ in range(0)]
    for operation in range(len(start)):
        busy, until, stretch = 0, end[operation], last[operation]
        budget = slack * (end[operation] - start[operation])
        while stretch >= 0 and until > start[operation] and busy <= budget:
            since = max(edges[stretch], start[operation])
            if not free[stretch]:
                busy += until - since
            elif busy <= slack * (until - since):
                found.append((np.int64(operation), since, until))
            until = since
            stretch -= 1
    columns = np.empty((3, len(found)), np.int64)
    for row in range(len(found)):
        columns[0, row], columns[1, row], columns[2, row] = found[row]
    return columns[0], columns[1], columns[2]
