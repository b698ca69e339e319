"""How long collectives run beside each stretch of a rank's work, in a replayed graph.

The graph's first nodes are work and the next are messages. Both are sorted by rank, then by time.
"""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel

Floats = NDArray[np.float64]
Indices = NDArray[np.int32]
Integers = NDArray[np.int64]


@kernel(interpret=True)
def posted_times(
    order: Indices,
    first_edge: Indices,
    source: Indices,
    lag: Floats,
    finish: Floats,
    first_message: int,
    first_join: int,
) -> Floats:
    """When each message's own rank was ready for it, and so began to wait for the others."""
    posted = np.zeros(first_join - first_message)
    for position in range(len(order)):
        node = order[position]
        if first_message <= node < first_join:
            ready = -np.inf
            for edge in range(first_edge[position], first_edge[position + 1]):
                before = order[source[edge]]
                if before < first_join:
                    ready = max(ready, finish[before] + lag[edge])
            posted[node - first_message] = ready if ready > -np.inf else finish[node]
    return posted


@kernel(interpret=True)
def covered_times(
    work_rank: Integers, start: Floats, end: Floats, rank: Integers, posted: Floats, ended: Floats
) -> Floats:
    """For each stretch of work, the time in which any of its rank's messages runs.

    Messages come nearly in order, and are put in order in place.
    """
    for index in range(1, len(rank)):
        at = index
        while at and rank[at - 1] == rank[at] and posted[at - 1] > posted[at]:
            posted[at - 1], posted[at] = posted[at], posted[at - 1]
            ended[at - 1], ended[at] = ended[at], ended[at - 1]
            at -= 1
    covered = np.zeros(len(start))
    message, current, busy_until = 0, -1, 0.0
    for work in range(len(start)):
        if work_rank[work] != current:
            current, busy_until = work_rank[work], -np.inf
            while message < len(rank) and rank[message] < current:
                message += 1
        covered[work] = max(min(busy_until, end[work]) - start[work], 0.0)
        while message < len(rank) and rank[message] == current and posted[message] < end[work]:
            since = max(posted[message], busy_until, start[work])
            covered[work] += max(min(ended[message], end[work]) - since, 0.0)
            busy_until = max(busy_until, ended[message])
            message += 1
    return covered
