"""`laggard fleet`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.messages import CONDITION_MET
from laggard.cli.options import FormatOption, LakeOption, OutOption, SchedulerOption
from laggard.cli.output import emit


class FailOn(StrEnum):
    BROKEN = "broken"
    STRAGGLING = "straggling"
    HUNG = "hung"
    INCONCLUSIVE = "inconclusive"


def fleet(
    since: Annotated[
        str,
        typer.Option(
            metavar="WHEN", help="Start of the period: a time, how long ago (such as 24h), or all."
        ),
    ] = "7d",
    until: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN", help="End of the period: a time, or how long ago. Default: now."
        ),
    ] = None,
    top: Annotated[
        int, typer.Option(min=0, metavar="COUNT", help="How many jobs and hosts to show.")
    ] = 10,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write an HTML page, and pages for the worst jobs."),
    ] = None,
    metrics: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write Prometheus metrics.")
    ] = None,
    fail_on: Annotated[
        list[FailOn] | None,
        typer.Option(help="Exit with status 3 if any job is in this state; repeatable."),
    ] = None,
    lake: LakeOption = None,
    scheduler: SchedulerOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Report what stragglers cost across jobs, and what changed since the period before.

    Only new data is analysed, and it is safe to run this command several times at once. CSV,
    Parquet and Arrow output has one row for each job.

    Example:
      laggard fleet --since 7d
      laggard fleet --since 24h --html fleet.html --metrics laggard.prom
    """
    from laggard.api.fleet import fleet, write_fleet_metrics, write_fleet_page
    from laggard.report.text.fleet import fleet_text

    report = fleet(since=since, until=until, lake=lake, scheduler=scheduler)
    if metrics is not None:
        write_fleet_metrics(report, metrics)
    if html is not None:
        write_fleet_page(report, html, top=top, lake=lake)
    emit(report, format, out, text=partial(fleet_text, top=top), rows=lambda found: found.jobs)
    counts = report.period.verdicts | {"broken": len(report.broken_jobs)}
    if any(counts[kind] for kind in fail_on or ()):
        raise typer.Exit(CONDITION_MET)
