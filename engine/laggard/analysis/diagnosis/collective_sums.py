"""Sums over an Inspector job's collectives, small enough to analyse in memory."""

import polars as pl

from laggard.lake import StoredJob

# Each stream, which is one kind of operation on one communicator, is cut into this many parts.
SLICES = 32

# Lateness needs only two members' records, so it can be told even when most were dropped.
_SLICES = f"""
WITH numbered AS NOT MATERIALIZED (
    SELECT rank, comm, op, duration_ns::DOUBLE AS duration_ns, sn, timing FROM inspector_records
), operations AS (
    SELECT comm, op, sn, count(*) AS members, sum(duration_ns) AS total_ns,
        min(duration_ns) AS shortest_ns
    FROM numbered WHERE op IN ('all_reduce', 'all_gather', 'reduce_scatter', 'all_to_all')
    GROUP BY comm, op, sn
    HAVING count(*) > 1 AND count(DISTINCT timing) <= 1
        AND max(timing) IS DISTINCT FROM 'collective_cpu'
), streams AS (
    SELECT comm, op, min(sn) AS first_sn, max(sn) - min(sn) + 1 AS numbers
    FROM numbered GROUP BY comm, op
), compared AS (
    SELECT rank, comm, op, (sn - first_sn) * {SLICES} // numbers AS slice, duration_ns,
        (total_ns - duration_ns) / (members - 1) - duration_ns AS late_ns,
        duration_ns - shortest_ns AS wait_ns
    FROM numbered JOIN streams USING (comm, op) LEFT JOIN operations USING (comm, op, sn)
)
SELECT rank, comm, op, slice, count(*) AS calls, sum(duration_ns) AS duration_ns,
    count(late_ns) AS samples, coalesce(sum(late_ns), 0) AS late_ns,
    coalesce(sum(late_ns * late_ns), 0) AS late_squares, coalesce(sum(wait_ns), 0) AS wait_ns
FROM compared GROUP BY rank, comm, op, slice
"""
# A counter's advance shows how many collectives ran, recorded or not. Sends share theirs with
# receives, so those are counted instead.
_RATES = """
WITH own AS (
    SELECT comm, op, max(comm_size) AS size, avg(duration_ns) AS duration_ns,
        CASE WHEN op IN ('send', 'recv') THEN count(*) - 1 ELSE max(sn) - min(sn) END AS advance,
        max(coalesce(start_ns, written_ns)) - min(coalesce(start_ns, written_ns)) AS period_ns
    FROM inspector_records GROUP BY comm, op, comm_rank
)
SELECT comm, op, max(size) AS size, max(advance) + 1 AS calls, max(duration_ns) AS duration_ns,
    median(advance / period_ns) FILTER (period_ns > advance * duration_ns / 2 AND advance > 0)
        AS per_ns
FROM own GROUP BY comm, op
"""


def summarise(job: StoredJob) -> tuple[pl.DataFrame, bool]:
    """Sums by rank, stream and slice, with the stream's calls per nanosecond; and whether those
    rates are known. If not, they are the highest possible: the job did nothing but communicate."""
    rates = job.sql(_RATES)
    calls, per_ns = pl.col("calls").cast(pl.Float64), pl.col("per_ns")
    timed = per_ns.is_not_null().any()
    # Streams without a rate of their own are taken to span the period that the others do.
    busiest = (calls * pl.col("duration_ns")).sum().over("comm").max()
    period = pl.when(timed).then((calls / per_ns).max()).otherwise(busiest)
    filled = rates.select("comm", "op", "size", per_ns.fill_null(calls / period.clip(1.0)))
    return job.sql(_SLICES).join(filled, on=["comm", "op"]), bool(rates.select(timed).item())
