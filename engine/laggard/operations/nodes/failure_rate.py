"""Time between failures, for the fleet and for each host."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from laggard.errors import UsageError
from laggard.operations.nodes.health import Health
from laggard.operations.nodes.job_evidence import JobEvidence
from laggard.result import Result


@dataclass(frozen=True, kw_only=True)
class Failures(Result):
    """A failure is a logged fault, or a host found slow enough to replace."""

    failures: int
    hosts: int
    hosts_that_failed: int
    observed_s: float
    # Between failures anywhere, which is what a job on every host would see.
    fleet_mtbf_s: float | None
    # Running time of one host for each failure.
    host_mtbf_s: float | None
    mean_repair_s: float | None
    # Columns host, failures, down_s and mtbf_s, for the hosts that failed.
    by_host: pl.DataFrame
    warnings: list[str]


def failure_rate(
    health: Health, diagnosed: Sequence[JobEvidence], fleet_size: int | None
) -> Failures:
    faults, moments, warnings = _on_one_calendar(health, diagnosed)
    observed_s = (max(moments, default=0) - min(moments, default=0)) / 1e9
    by_host = _by_host(faults, observed_s)
    hosts = len(health.nodes) if fleet_size is None else fleet_size
    if hosts < by_host.height:
        raise UsageError(f"the fleet cannot have {hosts} hosts: {by_host.height} have failed")
    if fleet_size is None and hosts == by_host.height > 0:
        warnings.append(
            "Only hosts that failed are known, so the failure rate of a single host is "
            "overstated; give --fleet-size with the number of hosts in the fleet."
        )
    count, up_s = faults.height, hosts * observed_s - float(by_host["down_s"].sum())
    measurable = count > 0 and observed_s > 0
    return Failures(
        failures=count,
        hosts=hosts,
        hosts_that_failed=by_host.height,
        observed_s=observed_s,
        fleet_mtbf_s=observed_s / count if measurable else None,
        host_mtbf_s=up_s / count if measurable else None,
        mean_repair_s=faults.select((pl.col("end_ns") - pl.col("time_ns")).mean() / 1e9).item(),
        by_host=by_host,
        warnings=warnings,
    )


def _on_one_calendar(
    health: Health, diagnosed: Sequence[JobEvidence]
) -> tuple[pl.DataFrame, list[int], list[str]]:
    """The failures and the bounds of the observation. Undated logs never mix with dated ones."""
    faults = pl.concat([health.faults, _flags(health)], how="diagonal")
    dated, undated = faults.filter("dated"), faults.filter(~pl.col("dated"))
    if undated.height > dated.height:
        faults, moments, others = undated, [], dated.height
    else:
        faults, others = dated, undated.height
        moments = [time for seen in diagnosed for time in (seen.start_ns, seen.end_ns)]
    moments += [*faults["time_ns"], *faults["end_ns"].drop_nulls()]
    warning = (
        "Only some logs have dates. Dated and undated failures cannot share a timeline, so some "
        f"failures are left out ({others:,}); ingest undated logs with --at."
    )
    return faults, moments, [warning] if others else []


def _flags(health: Health) -> pl.DataFrame:
    """A failure for each time a host was marked for replacement, until it was healthy again."""
    rows = []
    for node in health.nodes.values():
        mended = [change.time_ns for change in node.changes if change.state == "healthy"]
        for time_ns in node.flags_ns:
            after = bisect_left(mended, time_ns)
            rows.append((time_ns, mended[after] if after < len(mended) else None, True, node.host))
    return pl.DataFrame(rows, health.faults.drop("what").schema, orient="row")


def _by_host(faults: pl.DataFrame, observed_s: float) -> pl.DataFrame:
    start, end = pl.col("time_ns"), pl.coalesce("end_ns", "time_ns")
    # Faults overlap, and a host is down only once.
    down_ns = (end - pl.max_horizontal(start, end.cum_max().shift())).clip(0).sum()
    return (
        faults.sort("time_ns")
        .group_by("host")
        .agg(failures=pl.len().cast(pl.Int64), down_s=down_ns / 1e9)
        .with_columns(
            mtbf_s=pl.when(observed_s > 0).then(
                (observed_s - pl.col("down_s")) / pl.col("failures")
            )
        )
        .sort("failures", "host", descending=[True, False])
    )
