"""A job's telemetry and events, with its own host names and on its reference clock."""

from collections.abc import Iterable

import polars as pl

from laggard.analysis.correlate.hosts import HOST_KEY_SQL, gpus_by_address, host_key, with_our_hosts
from laggard.lake import StoredJob
from laggard.lake.cluster import Cluster

SERIES = ("host", "gpu", "device", "metric")

IN_SPAN = """
FROM telemetry
WHERE day BETWEEN make_timestamp_ns($first)::DATE AND make_timestamp_ns($last)::DATE
  AND time_ns BETWEEN $first AND $last
"""
_ON_HOSTS = f"{IN_SPAN} AND {HOST_KEY_SQL} IN (SELECT unnest($hosts))"
# Thinning each series to its last sample in every bucket bounds memory and keeps counters exact.
#
# The DCGM exporter has no Xid series for a GPU until its first Xid. So another metric of the same
# scrapes stands in, with a code of 0, wherever that series has not begun.
_SAMPLES = f"""
WITH first_xids AS (
    SELECT host, gpu, min(time_ns) AS first_ns
    {_ON_HOSTS} AND metric = 'xid_last_code' AND list_contains($whole::VARCHAR[], 'xid_last_code')
    GROUP BY ALL
), stand_in AS (
    SELECT metric FROM first_xids JOIN (SELECT * {_ON_HOSTS}) USING (host, gpu)
    GROUP BY host, gpu, metric
    HAVING bool_or(time_ns = first_ns) AND bool_or(time_ns < first_ns)
    ORDER BY metric LIMIT 1
), chosen AS (
    SELECT host, gpu, device, 'xid_last_code' AS metric, time_ns, 0 AS value, server_clock
    FROM (SELECT * {_ON_HOSTS}) JOIN stand_in USING (metric) LEFT JOIN first_xids USING (host, gpu)
    WHERE first_ns IS NULL OR time_ns < first_ns
    UNION ALL
    SELECT host, gpu, device, metric, time_ns, value, server_clock
    {_ON_HOSTS} AND metric IN (SELECT unnest($whole::VARCHAR[]))
    UNION ALL
    SELECT host, gpu, NULL, metric, time_ns, avg(value), server_clock
    {_ON_HOSTS} AND metric IN (SELECT unnest($by_core::VARCHAR[])) GROUP BY ALL
)
SELECT host, gpu, device, metric, server_clock,
       max(time_ns) AS time_ns, arg_max(value, time_ns) AS value
FROM chosen
GROUP BY host, gpu, device, metric, server_clock, (time_ns - $first) // $bucket
"""


def samples(
    job: StoredJob, places: pl.DataFrame, span: tuple[int, int], bucket_ns: int, metrics: str = ""
) -> pl.DataFrame:
    """Columns `SERIES`, time_ns and value in that order, for the metrics that match a pattern.

    A host's cores are averaged.
    """
    clocks = _clocks(places)
    rows = thinned(job.lake.cluster(), clocks["host"], _widened(span, clocks), bucket_ns, metrics)
    # A server's clock is taken to agree with most hosts.
    usual = int(clocks["offset"].quantile(0.5, "lower") or 0)
    offset = pl.when("server_clock").then(usual).otherwise("offset")
    rows = _on_job(job, rows, places).with_columns(pl.col("time_ns") - offset)
    rows = rows.filter(pl.col("time_ns").is_between(*span))
    return rows.select(*SERIES, "time_ns", "value").sort(*SERIES, "time_ns")


def thinned(
    cluster: Cluster, hosts: Iterable[str], span: tuple[int, int], bucket_ns: int, metrics: str
) -> pl.DataFrame:
    """The last sample of each series in each bucket, with names and times as they were stored."""
    first, last = span
    cluster, period = cluster.between(first, last), {"first": first, "last": last}
    # Matching the few names costs far less than matching every row.
    names = cluster.sql(f"SELECT DISTINCT metric {IN_SPAN}", period)["metric"]
    names = names.filter(names.str.contains(metrics))
    chosen = {
        "hosts": sorted({host_key(host) for host in hosts}) or [""],
        "whole": [name for name in names if not name.startswith("cpu_")],
        "by_core": [name for name in names if name.startswith("cpu_")],
    }
    return cluster.sql(_SAMPLES, period | chosen | {"bucket": max(bucket_ns, 1)})


def events(job: StoredJob, places: pl.DataFrame, span: tuple[int, int]) -> pl.DataFrame:
    """The `cluster_events` of the job's hosts in a span, and the undated ones of its own logs."""
    first, last = _widened(span, _clocks(places))
    rows = job.lake.cluster().sql(
        """
        FROM cluster_events
        WHERE if(time_assumed, job = $job AND source = 'nccl',
                 time_ns <= $last AND coalesce(last_ns, time_ns) >= $first)
        """,
        {"job": job.id, "first": first, "last": last},
    )
    rows = _on_job(job, rows, places).with_columns(pl.col("time_ns", "last_ns") - pl.col("offset"))
    within = (pl.col("time_ns") <= span[1]) & (pl.coalesce("last_ns", "time_ns") >= span[0])
    return rows.filter(within | pl.col("time_assumed")).sort("time_ns", "host")


def increases(rows: pl.DataFrame) -> pl.DataFrame:
    """Turns sorted counter samples into `increase` since `since_ns`. A reset restarts from zero."""
    value = pl.col("value")
    same = pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift()) for name in SERIES)
    # Two collectors of one counter lag each other, so a slight dip is no reset.
    rise = pl.when(value < value.shift() * 0.9).then(value).otherwise(value.diff().clip(0))
    return rows.with_columns(since_ns=pl.col("time_ns").shift(), increase=rise).filter(
        same, pl.col("time_ns") > pl.col("since_ns")
    )


def _clocks(places: pl.DataFrame) -> pl.DataFrame:
    offset = pl.col("clock_offset_ns").median().fill_null(0).cast(pl.Int64)
    return places.drop_nulls("host").group_by("host").agg(offset=offset)


def _widened(span: tuple[int, int], clocks: pl.DataFrame) -> tuple[int, int]:
    offsets = [0, *clocks["offset"]]
    return max(span[0] + min(offsets), 0), max(span[1] + max(offsets), 0)


def _on_job(job: StoredJob, rows: pl.DataFrame, places: pl.DataFrame) -> pl.DataFrame:
    """Adds each host's clock `offset`, and the GPU of rows that name only its PCI address."""
    rows = with_our_hosts(rows, places["host"]).join(_clocks(places), on="host")
    address = pl.col("device").str.extract(r"^([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2})")
    if rows.select(address.is_null().all()).item():
        return rows
    known = gpus_by_address(job, places).select("host", address="device", addressed="gpu")
    rows = rows.with_columns(address=address).join(known, on=["host", "address"], how="left")
    return rows.with_columns(gpu=pl.coalesce("gpu", "addressed")).drop("address", "addressed")
