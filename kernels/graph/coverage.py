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
    return _time_between(
        edges,
        owner,
        labels,
        start,
        end,
        np.searchsorted(edges, start, side="right") - 1,
        np.searchsorted(edges, end, side="right") - 1,
    )


def stalls(
    edges: Times, free: NDArray[np.bool_], start: Times, end: Times, slack: float
) -> tuple[Times, Times, Times]:
    """The `free` stretches that a rank spent waiting for an operation: (operation, start, end).

    A stretch counts if, between it and the operation's end, the rank worked for at most `slack`
    times the stretch's length. A rank that worked for longer was not blocked by the operation.
    """
    return _stalls(edges, free, start, end, np.searchsorted(edges, end, side="left") - 1, slack)


@kernel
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


@kernel
def _time_between(
    edges: Times, owner: Labels, labels: int, start: Times, end: Times, first: Times, last: Times
) -> Times:
    before = np.zeros((len(edges), labels), np.int64)
    for stretch in range(1, len(edges)):
        for label in range(labels):
            before[stretch, label] = before[stretch - 1, label]
        before[stretch, owner[stretch - 1]] += edges[stretch] - edges[stretch - 1]
    owned = np.zeros((len(start), labels), np.int64)
    for row in range(len(start)):
        for sign, stretch, moment in ((1, last[row], end[row]), (-1, first[row], start[row])):
            if stretch >= 0:
                for label in range(labels):
                    owned[row, label] += sign * before[stretch, label]
                owned[row, owner[stretch]] += sign * (moment - edges[stretch])
        owned[row, 0] = end[row] - start[row]
        for label in range(1, labels):
            owned[row, 0] -= owned[row, label]
    return owned


@kernel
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
