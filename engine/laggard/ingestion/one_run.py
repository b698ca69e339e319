"""The tests by which files that cannot be of one run are refused.

- A rank is in one place at a time, and a job has one size at a time.
- The ranks of a job take each step together.
- The recordings of a run are made while it runs.

Clocks can be wrong, by a time zone or by more, so a difference in time alone must be large.
"""

from collections.abc import Iterable

import polars as pl

from laggard.errors import InputError
from laggard.lake.attempts import Period
from laggard.lake.info import WALL_CLOCK_FROM_NS
from laggard.units import duration

# The time zones that are furthest apart differ by 26 hours.
BEYOND_ANY_TIME_ZONE_NS = 27 * 3600 * 10**9
# Ranks that wait for each other keep the same pace to well within this share.
SAME_PACE = 0.1


def two_jobs(files: Iterable[str], cause: str, *, may_be_a_restart: bool = False) -> InputError:
    advice = "Give each job's files their own folder or --job, or ingest subfolders with --each"
    if may_be_a_restart:
        advice += "; if one is a restart, ingest it afterwards under the same --job"
    return InputError(" and ".join(dict.fromkeys(files)), f"two jobs are mixed: {cause}. {advice}")


def gap_ns(one: Period, other: Period) -> int | None:
    """The time between two periods, negative if they overlap. None without a wall clock."""
    ends = [period.end_ns or 0 for period in (one, other)]
    if min(ends) < WALL_CLOCK_FROM_NS:
        return None
    return max(period.start_ns or period.end_ns or 0 for period in (one, other)) - min(ends)


def check_near_in_time(gap: int | None, files: Iterable[str]) -> None:
    if gap is not None and gap > BEYOND_ANY_TIME_ZONE_NS:
        raise two_jobs(files, f"they were recorded {apart(gap)}")


def apart(gap: float) -> str:
    days = abs(gap) / (86_400 * 10**9)
    return f"{days:.0f} days apart" if days >= 2 else f"{duration(abs(gap))} apart"


def sizes_differ(one: pl.DataFrame, other: pl.DataFrame) -> tuple[int, int] | None:
    """The sizes of the jobs in two sets of `attempts` rows, if they cannot be the same.

    A recording that does not state its job's size may lack the highest ranks.
    """
    stated, least = zip(
        *(rows.select(pl.max("world_size"), pl.max("rank") + 1).row(0) for rows in (one, other)),
        strict=True,
    )
    sizes = (stated[0] or least[0], stated[1] or least[1])
    return sizes if any(size is not None and size < max(sizes) for size in stated) else None
