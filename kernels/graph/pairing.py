"""Matches operations across ranks by their times, where counting cannot."""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

Integers = NDArray[np.int64]


@kernel(interpret=True)
def group_by_end(
    family: Integers, rank: Integers, start: Integers, end: Integers, reach: Integers, slack: int
) -> Integers:
    """Number the runs of operations that overlap and end together, one per rank in a run.

    Rows are sorted by family, then end. A row may end `reach` after the first of its run, and may
    miss overlapping it by `slack`.
    """
    group = np.empty(len(rank), np.int64)
    latest_group = np.full(rank.max() + 1 if len(rank) else 0, -1, np.int64)
    current, first = -1, 0
    for row in range(len(rank)):
        joins = (
            row > 0
            and family[row] == family[first]
            and latest_group[rank[row]] != current
            and start[row] < end[first] + slack
            and end[row] - end[first] <= min(reach[row], reach[first])
        )
        if not joins:
            current, first = current + 1, row
        group[row] = latest_group[rank[row]] = current
    return group


@kernel(interpret=True)
def pair_receives(
    receive_end: Integers,
    lowest: Integers,
    latest: Integers,
    send_start: Integers,
    send_end: Integers,
    ends_together: bool,
) -> Integers:
    """For receives in the order they ended, the send that each took, or -1.

    `lowest[r, n]` to `latest[r, n]` are the sends of receive r's possible sender n that began in
    time, in the order they began. Each send is taken once.
    """
    taken = np.zeros(len(send_start), np.bool_)
    partner = np.full(len(receive_end), -1, np.int64)
    for receive in range(len(receive_end)):
        best, nearest = -1, np.inf
        for sender in range(lowest.shape[1]):
            # More sends than this are not in flight at once, and it keeps the search linear.
            oldest = max(lowest[receive, sender], latest[receive, sender] - 64)
            for send in range(oldest, latest[receive, sender] + 1):
                moment = send_end[send] if ends_together else send_start[send]
                if not taken[send] and abs(receive_end[receive] - moment) < nearest:
                    best, nearest = send, abs(receive_end[receive] - moment)
        if best >= 0:
            partner[receive], taken[best] = best, True
    return partner
