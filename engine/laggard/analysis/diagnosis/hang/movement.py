"""Signs that flight recorder dumps were taken from a job that was still moving."""

from laggard.lake import StoredJob
from laggard.units import duration, ranks_named

# Writing a dump can take this long.
_LEAST_QUIET_NS = 5 * 10**8
# A dump may hold a pause for start-up or saving, which must not excuse a hang.
_MOST_QUIET_NS = 30 * 10**9
# Some file systems keep whole seconds. A file that is dated earlier still is on another clock.
_ROUNDING_NS = 10**9

_RANKS = """
SELECT rank, bool_or(pending) AS busy, max(dumped_ns) - max(created_ns) AS quiet_ns,
    quantile_disc(gap_ns, 0.99) AS usual_gap_ns,
    min(timeout_ms) FILTER (timeout_ms > 0) AS timeout_ms,
    coalesce(bool_or(state = 'completed') AND bool_or(state = 'retired'), false) AS just_completed
FROM (
    SELECT *, created_ns - lag(created_ns) OVER (PARTITION BY rank ORDER BY record) AS gap_ns
    FROM flight_records WHERE created_ns > 0
)
GROUP BY rank ORDER BY rank
"""


def sign_of_movement(job: StoredJob) -> str | None:
    ranks = job.sql(_RANKS).rows(named=True)
    # The watchdog retires an operation within a tenth of a second of its end.
    moving = [row["rank"] for row in ranks if row["just_completed"]]
    if len(moving) > 1 and 2 * len(moving) > len(ranks):
        return f"{ranks_named(moving)} had only just completed an operation"
    busy = [row for row in ranks if row["busy"]]
    if busy and all(_within_its_pace(**row) for row in busy):
        longest = duration(max(1, *(row["quiet_ns"] for row in busy)))
        return f"every waiting rank had queued an operation within {longest} of writing its dump"
    return None


def _within_its_pace(
    quiet_ns: int | None, usual_gap_ns: int | None, timeout_ms: int | None, **_: object
) -> bool:
    """Copying a file makes it newer, so a date can show movement but never a hang."""
    limit = min(max(2 * (usual_gap_ns or 0), _LEAST_QUIET_NS), _MOST_QUIET_NS)
    if timeout_ms:
        limit = min(limit, timeout_ms * 10**6 // 2)
    return quiet_ns is not None and -_ROUNDING_NS <= quiet_ns < limit
