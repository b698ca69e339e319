"""Checks on the times of spans."""

import numpy as np
from numpy.typing import NDArray

from laggard import limits
from laggard.units import counted

# Unix time in 2001; any smaller count has another zero.
_EARLIEST_WALL_CLOCK_NS = 10**18
_HOUR_NS = 3600 * 10**9
_LONGEST_SPAN_IN_RECORDINGS = 100


def is_wall_clock(start_ns: NDArray[np.int64]) -> bool:
    return len(start_ns) > 0 and int(start_ns.max()) >= _EARLIEST_WALL_CLOCK_NS


def neutralise_impossible(
    start_ns: NDArray[np.int64], duration_ns: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Give spans with an impossible time no length and a harmless start; return their rows."""
    if not len(start_ns):
        return np.empty(0, np.int64)
    stray = np.zeros(len(start_ns), np.bool_)
    if int(start_ns.max()) - int(start_ns.min()) > limits.MAX_DURATION_NS:
        middle = int(np.partition(start_ns, len(start_ns) // 2)[len(start_ns) // 2])
        reach = limits.MAX_DURATION_NS
        stray = (start_ns < middle - reach) | (start_ns > middle + reach)
        start_ns[stray] = middle
    recording = int(start_ns.max()) - int(start_ns.min())
    longest = min(limits.MAX_DURATION_NS, max(_HOUR_NS, _LONGEST_SPAN_IN_RECORDINGS * recording))
    rows = np.flatnonzero(stray | (duration_ns < 0) | (duration_ns > longest))
    duration_ns[rows] = 0
    return rows


def impossible_warning(count: int) -> str:
    return (
        f"the analysis leaves out {counted(count, 'span')} with a missing, negative or absurd "
        "time; the lake keeps such spans with no length"
    )
