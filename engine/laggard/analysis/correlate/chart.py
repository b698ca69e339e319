"""A culprit's telemetry over the job, beside its peers'."""

import polars as pl

from laggard.analysis.correlate import readings, signals
from laggard.analysis.correlate.clues import NEARBY_NS, Suspects
from laggard.analysis.correlate.hosts import rank_places
from laggard.analysis.diagnosis.results import Finding
from laggard.analysis.views import attempts_of
from laggard.lake import StoredJob

_POINTS = 150
_SCHEMA = pl.Schema(
    {"time_ns": pl.Int64, "metric": pl.String, "unit": pl.String}
    | dict.fromkeys(("culprit", "peer_median", "peer_low", "peer_high"), pl.Float64)
)
_CHARTED = (
    signals.CLOCK,
    signals.HEAT,
    signals.COOLING,
    signals.POWER,
    signals.UTILIZATION,
    *(signal for signal in signals.SIGNALS if signal.detail and signal is not signals.OVERHEATING),
)


def culprit_telemetry(job: StoredJob, finding: Finding) -> pl.DataFrame:
    """Rows by metric and time, on the reference clock. Empty without culprits or telemetry.

    The peers' low and high are their 10th and 90th percentiles. The signals behind the finding's
    detail come first.
    """
    empty = pl.DataFrame(schema=_SCHEMA)
    job = attempts_of(job, finding)[0]
    start, end = job.info.start_ns, job.info.end_ns
    if not finding.ranks or not start or not end or not job.lake.cluster().files("telemetry"):
        return empty
    places = rank_places(job).drop_nulls("host")
    blamed = pl.col("rank").is_in(finding.ranks)
    suspects = Suspects(places.filter(blamed), places.filter(~blamed), True)
    charted = [signal for signal in _CHARTED if signal.detail in (None, finding.detail)]
    span, bucket = (start - NEARBY_NS, end + NEARBY_NS), max((end - start) // _POINTS, 1)
    samples = readings.samples(job, places, span, bucket, signals.pattern(charted))
    charted.sort(key=lambda signal: signal.detail is None)
    curves = (_curve(signal, samples, suspects) for signal in charted)
    return pl.concat([empty, *(curve.select(_SCHEMA.names()) for curve in curves if curve.height)])


def _curve(signal: signals.Signal, samples: pl.DataFrame, suspects: Suspects) -> pl.DataFrame:
    rows = signals.read(signal, samples)
    own = suspects.among(rows)
    if own.is_empty():
        return own
    # Of several culprits, devices or counters, the one that looks worst.
    series = list(readings.SERIES)
    worst = own.group_by(series).agg(pl.col("level").mean()).sort("level", *series).tail(1)
    own = own.join(worst, on=series, how="semi", nulls_equal=True).sort("time_ns")
    host, gpu, _, metric, _ = worst.row(0)
    peers = suspects.peers_of(rows.filter(metric=metric), host, gpu).sort("time_ns")
    # Hosts are scraped at different moments, so each peer's sample joins the culprit's nearest.
    moments = own.select("time_ns", at="time_ns")
    shown = pl.col("shown")
    band = (
        peers.join_asof(moments, on="time_ns", strategy="nearest", tolerance=NEARBY_NS)
        .group_by(time_ns="at")
        .agg(
            peer_median=shown.median(), peer_low=shown.quantile(0.1), peer_high=shown.quantile(0.9)
        )
    )
    return own.join(band, on="time_ns", how="left", maintain_order="left").with_columns(
        metric=pl.lit(signal.name), unit=pl.lit(signal.unit), culprit=shown
    )
