"""What a job's GPUs reported of themselves while it held them: utilisation and energy."""

from dataclasses import dataclass

import polars as pl

from laggard.analysis.correlate import readings
from laggard.analysis.correlate.hosts import about, match_hosts, rank_places
from laggard.analysis.correlate.periods import SECOND_NS, Intervals
from laggard.analysis.goodput.gaps import merged
from laggard.lake import StoredJob

_METRICS = "^(gpu_utilization_percent|power_w|energy_j_total)$"
# A reading stands until the next one, but not across a gap in the record.
_LONGEST_HOLD_NS = 300 * SECOND_NS
_SAMPLES_HELD = 3_000_000


@dataclass(frozen=True)
class Reported:
    utilization: float | None = None
    joules: float | None = None
    # The GPU time for which power was recorded.
    metered_ns: float = 0.0


def reported(job: StoredJob, held: pl.DataFrame) -> Reported:
    """`held` has start_ns, end_ns and perhaps hosts, one row for each allocation."""
    if held.is_empty() or not job.lake.cluster().files("telemetry"):
        return Reported()
    places = rank_places(job).drop_nulls("host")
    if places.is_empty():
        return Reported()
    places, tenures = _tenures(places, held)
    first, last = held.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    bucket = (last - first) * 3 * places.height // _SAMPLES_HELD
    span = (first - _LONGEST_HOLD_NS, last + _LONGEST_HOLD_NS)
    rows = about(readings.samples(job, places, span, bucket, _METRICS), places).drop_nulls("gpu")
    rows = _stretches(rows, max(_LONGEST_HOLD_NS, 2 * bucket))
    series = (
        pl.concat(
            _inside(rows.filter(pl.col("host").is_in(hosts)), when) for hosts, when in tenures
        )
        .group_by(readings.SERIES)
        .agg(pl.col("inside").sum(), area=(pl.col("inside") * pl.col("value")).sum())
        .filter(pl.col("inside") > 0)
        # Each GPU counts once: by the series that covers most, and by its counter in a tie.
        .sort("inside", pl.col("metric") == "energy_j_total")
    )
    is_utilization = pl.col("metric") == "gpu_utilization_percent"
    busy, power = (
        series.filter(kind).unique(["host", "gpu"], keep="last")
        for kind in (is_utilization, ~is_utilization)
    )
    busy_ns, metered_ns = float(busy["inside"].sum()), float(power["inside"].sum())
    return Reported(
        utilization=float(busy["area"].sum()) / busy_ns / 100 if busy_ns else None,
        joules=float(power["area"].sum()) / SECOND_NS if metered_ns else None,
        metered_ns=metered_ns,
    )


def _tenures(
    places: pl.DataFrame, held: pl.DataFrame
) -> tuple[pl.DataFrame, list[tuple[list[str], Intervals]]]:
    """Adds replaced hosts to `places`, and says when the job held each set of hosts."""
    ours = places["host"].unique()
    if "hosts" not in held or held["hosts"].has_nulls():
        return places, [(ours.to_list(), merged(held))]
    stays = held.select("start_ns", "end_ns", host="hosts").explode("host").drop_nulls()
    names = match_hosts(ours, stays["host"].unique())
    if set(names.values()) != set(ours):
        return places, [(ours.to_list(), merged(held))]
    stays = stays.with_columns(pl.col("host").replace(names)).sort("start_ns")
    # A host of the last attempt that has no rank was not replaced; it just was not recorded.
    gone = stays.group_by("host").agg(pl.max("end_ns"))
    gone = gone.filter(
        pl.col("end_ns") <= held["start_ns"].max(), ~pl.col("host").is_in(ours.implode())
    )
    former = gone.select("host").join(places.select("gpu").unique(), how="cross")
    by_host = stays.group_by("host").agg("start_ns", "end_ns")
    groups = by_host.group_by("start_ns", "end_ns").agg("host").iter_rows()
    return pl.concat([places, former], how="diagonal"), [
        (hosts, merged(pl.DataFrame({"start_ns": starts, "end_ns": ends})))
        for starts, ends, hosts in groups
    ]


def _inside(rows: pl.DataFrame, held: Intervals) -> pl.DataFrame:
    overlap = held.overlap(rows["from_ns"].to_numpy(), rows["to_ns"].to_numpy())
    return rows.with_columns(inside=pl.Series(overlap).cast(pl.Float64))


def _stretches(rows: pl.DataFrame, longest_ns: int) -> pl.DataFrame:
    """Each reading with the time that it stands for. Energy counts become watts."""
    time_ns, counter = pl.col("time_ns"), pl.col("metric") == "energy_j_total"
    gap = time_ns.shift(-1) - time_ns
    usual = gap.median().cast(pl.Int64).clip(0, longest_ns)
    hold = pl.when(gap <= longest_ns).then(gap).otherwise(usual).fill_null(0).over(readings.SERIES)
    gauges = rows.filter(~counter).select(
        *readings.SERIES, "value", from_ns=time_ns, to_ns=time_ns + hold
    )
    counts = readings.increases(rows.filter(counter)).select(
        *readings.SERIES,
        value=pl.col("increase") * SECOND_NS / (time_ns - pl.col("since_ns")),
        from_ns="since_ns",
        to_ns=time_ns,
    )
    return pl.concat([gauges, counts])
