"""The kernels, operators and copies whose time differs between two runs."""

from dataclasses import dataclass

import polars as pl

from laggard.lake import StoredJob
from laggard.result import Result

_MOST_LISTED = 10
# A change is listed if it is this share of a step, on average or on a single rank,
_SHARE_OF_STEP = 0.005
_SHARE_ON_ONE_RANK = 0.02
# this share of the operator's own time, which differs a little between any two machines,
_SHARE_OF_OPERATOR = 0.03
# and this many standard errors.
_BEYOND_NOISE = 4

# A step in which an operator did not run counts as zero.
_PER_STEP = """
WITH calls AS (
    SELECT rank, step, name, sum(calls) AS calls, sum(total_ns)::DOUBLE AS ns
    FROM (FROM kernels UNION ALL BY NAME FROM copies)
    SEMI JOIN (FROM steps WHERE work_ns IS NOT NULL AND step >= $first) USING (rank, step)
    GROUP BY ALL
), recorded AS (
    SELECT rank, count(DISTINCT step) AS steps FROM calls GROUP BY ALL
)
SELECT
    name,
    rank,
    sum(ns) / steps AS ns,
    sum(calls)::DOUBLE / steps AS calls,
    greatest(sum(ns * ns) / steps - pow(sum(ns) / steps, 2), 0) / greatest(steps - 1, 1) AS variance
FROM calls JOIN recorded USING (rank)
GROUP BY name, rank, steps
"""
_MEASURES = ("ns", "calls", "variance")


@dataclass(frozen=True, kw_only=True)
class OperatorChange(Result):
    """One operator's time and calls in a step, as the mean of all ranks."""

    name: str
    before_s: float
    after_s: float
    change_s: float
    # Its time after over its time before; None if it did not run before.
    ratio: float | None
    before_calls: float
    after_calls: float
    # The rank on which it changed most, and by how much; None if the runs share no rank.
    rank: int | None
    rank_change_s: float | None


def records_operators(job: StoredJob) -> bool:
    return bool(job.files("kernels"))


def operator_changes(
    before: StoredJob, after: StoredJob, first_steps: tuple[int, int], step_ns: float
) -> list[OperatorChange]:
    """Largest change first. Each job counts from its own step in `first_steps` on."""
    jobs = zip((before, after), first_steps, strict=True)
    old, new = (job.sql(_PER_STEP, {"first": first}) for job, first in jobs)
    if old.is_empty() or new.is_empty():
        return []
    shared = pl.col("rank").is_in(sorted(set(old["rank"]) & set(new["rank"])))
    by_rank = _changes(old.filter(shared), new.filter(shared), ["name", "rank"])
    most = by_rank.sort(pl.col("change").abs(), "rank").group_by("name").last()
    most = most.select(
        "name", "rank", on_rank="change", stands_out=_matters(_SHARE_ON_ONE_RANK * step_ns)
    )
    listed = (
        _changes(_mean_of_ranks(old), _mean_of_ranks(new), ["name"])
        .join(most, on="name", how="left")
        .filter(_matters(_SHARE_OF_STEP * step_ns) | pl.col("stands_out").fill_null(False))
        .sort(-pl.col("change").abs(), "name")
    )
    return [
        OperatorChange(
            name=row["name"],
            before_s=row["ns"] / 1e9,
            after_s=row["ns_after"] / 1e9,
            change_s=row["change"] / 1e9,
            ratio=row["ns_after"] / row["ns"] if row["ns"] else None,
            before_calls=row["calls"],
            after_calls=row["calls_after"],
            rank=row["rank"],
            rank_change_s=None if row["rank"] is None else row["on_rank"] / 1e9,
        )
        for row in listed.head(_MOST_LISTED).iter_rows(named=True)
    ]


def _mean_of_ranks(rows: pl.DataFrame) -> pl.DataFrame:
    """Ranks tend to vary together, so their mean is taken to be as noisy as one of them."""
    return rows.group_by("name").agg(pl.col(_MEASURES).sum() / rows["rank"].n_unique())


def _changes(old: pl.DataFrame, new: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    both = old.join(new, on=key, how="full", coalesce=True, suffix="_after").fill_null(0)
    return both.with_columns(change=pl.col("ns_after") - pl.col("ns"))


def _matters(least_ns: float) -> pl.Expr:
    error = (pl.col("variance") + pl.col("variance_after")).sqrt()
    least = pl.max_horizontal(least_ns, _SHARE_OF_OPERATOR * pl.col("ns"), _BEYOND_NOISE * error)
    return pl.col("change").abs() > least
