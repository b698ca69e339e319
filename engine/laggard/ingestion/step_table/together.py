"""Checks that the ranks of a step table took their steps together, as those of one job do."""

from collections.abc import Iterable, Mapping

import polars as pl

from laggard.ingestion import one_run
from laggard.lake import Snapshot
from laggard.lake.attempts import Period
from laggard.lake.info import WALL_CLOCK_FROM_NS
from laggard.units import duration

_STEPS_COMPARED = 200


def check_ranks_meet(steps: Snapshot, stays: pl.DataFrame, files: Mapping[int, str]) -> None:
    """Refuses two ranks that ran the same steps but never at the same time.

    One host's clock may be wrong, so it takes either another pace or a gap that no time zone
    explains. `files` names a file of some of the ranks.
    """
    ranks = stays.group_by("rank").agg(
        pl.min("first_step"), pl.max("last_step"), pl.min("start_ns"), pl.max("end_ns")
    )
    ranks = ranks.filter(pl.col("end_ns") >= WALL_CLOCK_FROM_NS).sort("rank")
    if ranks.is_empty():
        return
    (early, *one), (late, *other) = (
        ranks.row(index or 0) for index in (ranks["end_ns"].arg_min(), ranks["start_ns"].arg_max())
    )
    gap = one_run.gap_ns(Period(*one), Period(*other))
    first, last = max(one[0], other[0]), min(one[1], other[1])
    if gap is None or gap <= 0 or first >= last:
        return
    # A rank that a restart added or dropped shares only redone steps with the others.
    rows = steps.read(
        "steps", steps=(first, min(last, first + _STEPS_COMPARED)), ranks=[early, late]
    )
    rows = rows.filter(pl.len().over("step") == 2).sort("step")
    if rows["step"].n_unique() < 2:
        return
    start = pl.col("start_ns")
    paces = rows.group_by("rank").agg(
        pace=(start.diff() / pl.col("step").diff()).median(),
        # Only a step that includes the waiting is as long on every rank.
        length=pl.col("step_ns").filter(pl.col("comm_ns").is_not_null()).median(),
    )
    cause = f"ranks {early} and {late} ran steps {first} to {last} {one_run.apart(gap)}"
    for name in ("pace", "length"):
        times = paces[name].drop_nulls().sort().to_list()
        if len(times) == 2 and times[1] > times[0] * (1 + one_run.SAME_PACE):
            cause += f", and at different speeds ({duration(times[0])} and {duration(times[1])})"
            break
    else:
        if gap <= one_run.BEYOND_ANY_TIME_ZONE_NS:
            return
    raise one_run.two_jobs((files.get(rank, "the lake") for rank in (early, late)), cause)


def check_one_place_at_a_time(stays: pl.DataFrame, stride: float, files: Iterable[str]) -> None:
    """Refuses ranks that were in two places at once, at steps that do not lead to each other.

    If the steps follow on, a clock was set back. If few ranks overlap, one host's clock is wrong.
    """
    dated = stays.filter(pl.col("end_ns") >= WALL_CLOCK_FROM_NS).drop_nulls("start_ns")
    rank, start, end = pl.col("rank"), pl.col("start_ns"), pl.col("end_ns")
    shared = pl.min_horizontal(end, end.shift()) - pl.max_horizontal(start, start.shift())
    shorter = pl.min_horizontal(end - start, (end - start).shift())
    skipped = pl.col("first_step") - pl.col("last_step").cum_max().shift().over("rank")
    pairs = dated.sort("rank", "first_step").with_columns(
        clash=(skipped > 2 * stride) & (2 * shared > shorter), other=pl.col("first_step").shift()
    )
    pairs = pairs.filter(rank.shift() == rank)
    clashes = pairs.filter("clash")
    # Two jobs of different sizes share only the ranks of the smaller one, which start at the first.
    if clashes.is_empty() or clashes["rank"][0] != dated["rank"].min():
        return
    if 2 * clashes["rank"].n_unique() > pairs["rank"].n_unique():
        first = clashes.row(0, named=True)
        steps = f"the steps from {first['other']} and those from {first['first_step']}"
        raise one_run.two_jobs(files, f"rank {first['rank']} runs {steps} at once")
