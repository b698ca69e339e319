"""What telemetry and logs reported around one step, against a normal step."""

import polars as pl

from laggard.analysis.correlate import readings
from laggard.analysis.correlate.clues import NEARBY_NS
from laggard.analysis.correlate.hosts import about, match_hosts
from laggard.lake import StoredJob
from laggard.readers.telemetry.vocabulary import METRICS

Span = tuple[int, int]

_SAMPLES_HELD = 2_000_000
_OTHERS_SHOWN = 20
_CHANGE_OF_NOTE = 0.25
_OF_NODES = sorted(METRICS.keys() - {"storage_latency_ms", "inlet_temperature_c"})
_SERIES = list(readings.SERIES)
_TELEMETRY = pl.Schema(
    {"host": pl.String, "gpu": pl.Int32, "device": pl.String, "metric": pl.String}
    | dict.fromkeys(("value", "normal", "peer_median"), pl.Float64)
)
_EVENTS = pl.Schema(
    {"offset_ns": pl.Int64, "host": pl.String, "gpu": pl.Int32, "source": pl.String}
    | {"kind": pl.String, "code": pl.Int32, "message": pl.String}
)


def telemetry_around(
    job: StoredJob, places: pl.DataFrame, span: Span | None, normal: Span | None, rank: int | None
) -> pl.DataFrame:
    """All of one rank's readings, and those elsewhere that changed most. Counters become rates."""
    if span is None or not job.lake.cluster().files("telemetry"):
        return pl.DataFrame(schema=_TELEMETRY)
    own_place = places.filter(pl.col("rank").eq_missing(rank))
    places = pl.concat([places, _shared_equipment(job, places, span)], how="diagonal")
    now = _nearest(job, places, span)
    before = _nearest(job, places, normal) if normal else now.clear()
    value, usual = pl.col("value"), pl.col("normal")
    # One sample cannot speak for both steps.
    rows = now.join(before, on=_SERIES, how="left", nulls_equal=True).with_columns(
        normal=pl.when(pl.col("time_ns") != pl.col("time_ns_right")).then("value_right"),
        peer_median=value.quantile(0.5, "lower").over("metric"),
    )
    rows = rows.with_columns(
        change=((value - usual).abs() / pl.max_horizontal(value.abs(), usual.abs())).fill_nan(0)
    )
    own = about(rows, own_place)
    others = (
        rows.join(own, on=_SERIES, how="anti", nulls_equal=True)
        .filter((pl.col("change") >= _CHANGE_OF_NOTE) | (rank is None))
        .sort("change", *_SERIES, descending=[True] + [False] * 4, nulls_last=True)
        .head(_OTHERS_SHOWN)
    )
    shown = pl.concat([own, others]).sort(
        "change", descending=True, nulls_last=True, maintain_order=True
    )
    metric = pl.col("metric").str.replace(r"_total$", "_per_s")
    return shown.with_columns(metric).select(_TELEMETRY.names())


def _shared_equipment(job: StoredJob, places: pl.DataFrame, span: Span) -> pl.DataFrame:
    """Coolers, switches and storage servers: the other hosts that report no metric of a node."""
    first, last = span[0] - NEARBY_NS, span[1] + NEARBY_NS
    cluster = job.lake.cluster().between(first, last)
    hosts = cluster.sql(
        f"""
        SELECT host {readings.IN_SPAN} AND host IS NOT NULL GROUP BY host
        HAVING NOT bool_or(gpu IS NOT NULL OR metric IN (SELECT unnest($of_nodes)))
        """,
        {"first": first, "last": last, "of_nodes": _OF_NODES},
    )
    ours = match_hosts(places["host"].unique(), hosts["host"])
    return hosts.filter(~pl.col("host").is_in(list(ours)))


def _nearest(job: StoredJob, places: pl.DataFrame, span: Span) -> pl.DataFrame:
    """For each series, the reading closest to the middle of the span."""
    wide, middle = (span[0] - NEARBY_NS, span[1] + NEARBY_NS), sum(span) // 2
    bucket = (wide[1] - wide[0]) * 50 * places.height // _SAMPLES_HELD
    rows = about(readings.samples(job, places, wide, bucket), places)
    time_ns, since = pl.col("time_ns"), pl.col("since_ns")
    counter = pl.col("metric").str.ends_with("_total")
    rates = readings.increases(rows.filter(counter)).select(
        *_SERIES,
        "time_ns",
        value=pl.col("increase") * 1e9 / (time_ns - since),
        distance=pl.max_horizontal(since - middle, middle - time_ns),
    )
    gauges = rows.filter(~counter).with_columns(distance=(time_ns - middle).abs())
    both = pl.concat([gauges, rates]).sort("distance", "time_ns")
    return both.unique(_SERIES, keep="first").drop("distance").sort(_SERIES)


def events_around(job: StoredJob, places: pl.DataFrame, span: Span | None) -> pl.DataFrame:
    """Events on the job's hosts within a minute of the step, timed from its start."""
    if span is None or not job.lake.cluster().files("cluster_events"):
        return pl.DataFrame(schema=_EVENTS)
    rows = readings.events(job, places, (span[0] - NEARBY_NS, span[1] + NEARBY_NS))
    dated = rows.filter(~pl.col("time_assumed"))
    return dated.with_columns(offset_ns=pl.col("time_ns") - span[0]).select(_EVENTS.names())
