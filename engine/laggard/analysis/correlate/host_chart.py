"""One host's telemetry and logged events over a stretch of time."""

from dataclasses import dataclass

import polars as pl

from laggard.analysis.correlate import readings, signals
from laggard.analysis.correlate.hosts import with_our_hosts
from laggard.lake.cluster import Cluster

_POINTS = 240
_MOST_CHARTS, _MOST_LINES, _MOST_EVENTS = 12, 16, 50
# These are always drawn, and other signals only if they reach a level that could matter.
_VITALS = (signals.CLOCK, signals.HEAT, signals.POWER, signals.UTILIZATION, signals.COOLING)
_FAULTS = tuple(s for s in signals.SIGNALS if s.detail and s is not signals.OVERHEATING)


@dataclass(frozen=True)
class HostChart:
    name: str
    unit: str
    # Columns line (a GPU, a device or a metric), time_ns and value.
    points: pl.DataFrame


def host_charts(cluster: Cluster, host: str, span: tuple[int, int]) -> list[HostChart]:
    if not cluster.between(*span).files("telemetry"):
        return []
    charted = (*_VITALS, *_FAULTS)
    bucket_ns = (span[1] - span[0]) // _POINTS
    rows = readings.thinned(cluster, [host], span, bucket_ns, signals.pattern(charted))
    rows = with_our_hosts(rows, pl.Series([host]))
    first, last = rows.select(pl.min("time_ns"), last=pl.max("time_ns")).row(0)
    if first is not None and 0 < 8 * (last - first + 2 * bucket_ns) < span[1] - span[0]:
        # A few minutes of samples in a day would be a point or two.
        return host_charts(cluster, host, (first - bucket_ns, last + bucket_ns))
    samples = rows.select(*readings.SERIES, "time_ns", "value").sort(*readings.SERIES, "time_ns")
    read = ((signal, signals.read(signal, samples)) for signal in charted)
    return [
        HostChart(signal.name, signal.unit, _lines(rows))
        for signal, rows in read
        if rows.height and (signal in _VITALS or (rows["level"] >= signal.floor).any())
    ][:_MOST_CHARTS]


def host_events(cluster: Cluster, host: str) -> pl.DataFrame:
    """The latest rows of `cluster_events` about it, newest first."""
    rows = with_our_hosts(cluster.read("cluster_events"), pl.Series([host]))
    return rows.sort("time_ns", descending=True).head(_MOST_EVENTS)


def _lines(rows: pl.DataFrame) -> pl.DataFrame:
    line = pl.concat_str(pl.format("GPU {}", "gpu"), "device", separator=" ", ignore_nulls=True)
    if rows["metric"].n_unique() > 1:
        line = pl.concat_str(line, "metric", separator=" ")
    rows = rows.with_columns(line=line.str.strip_chars())
    worst = rows.group_by("line").agg(pl.max("level")).sort("level", "line").tail(_MOST_LINES)
    shown = rows.join(worst, on="line", how="semi").sort("gpu", "line", "time_ns")
    return shown.select("line", "time_ns", value=pl.col("shown").cast(pl.Float64))
