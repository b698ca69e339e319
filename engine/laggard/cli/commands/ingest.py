import logging
from typing import Annotated

import typer

from laggard.cli.messages import FAILED
from laggard.cli.options import (
    FormatOption,
    HangAfterOption,
    Inputs,
    OutOption,
    SlowdownOption,
    UrlOption,
    WebhookOption,
)
from laggard.cli.output import emit
from laggard.errors import UsageError
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN


def ingest(
    inputs: Inputs,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="PATH...", help="Files, folders or s3:// URLs.")
    ] = None,
    each: Annotated[
        bool, typer.Option("--each", help="Ingest and diagnose each subfolder as a job.")
    ] = False,
    webhook: WebhookOption = None,
    url: UrlOption = None,
    slowdown: SlowdownOption = DEFAULT_SLOWDOWN,
    hang_after: HangAfterOption = None,
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="Pull telemetry from this Prometheus server.")
    ] = None,
    since: Annotated[
        str,
        typer.Option(
            metavar="WHEN",
            help="Pull telemetry from this time on, or for a recent period such as 2h.",
        ),
    ] = "1h",
    until: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Pull telemetry up to this time. Default: now."),
    ] = None,
    match: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SELECTOR", help="Also pull the series that this selector matches; repeatable."
        ),
    ] = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Put traces, step tables, logs and telemetry in the lake.

    With --each and a webhook, it also checks each job once and alerts as `laggard serve` would.

    Example:
      laggard ingest traces/run-17 --job run-17
      laggard ingest /shared/steps --each
      laggard ingest --prometheus http://localhost:9090 --since 2h
    """
    from laggard.api.ingest import ingest, ingest_prometheus
    from laggard.report.text.ingest import ingest_text
    from laggard.report.text.progress import progress_bar

    if each:
        if not paths or len(paths) > 1 or prometheus:
            raise UsageError("--each takes one folder, which holds a subfolder for each job")
        from laggard.readers.durations import parse_duration
        from laggard.server.single_pass import ingest_each

        inputs.refuse_one_job_options()
        jobs = ingest_each(
            paths[0],
            webhook=webhook,
            url=url,
            slowdown=slowdown,
            hang_after_s=parse_duration(hang_after) / 1e9 if hang_after else None,
            lake=inputs.lake,
            options=inputs.options,
            scheduler=inputs.scheduler,
        )
        emit(jobs, format, out)
        if jobs["error"].count():
            raise typer.Exit(FAILED)
        return
    if paths and prometheus is None:
        with progress_bar() as progress:
            done = ingest(
                paths,
                job=inputs.job,
                lake=inputs.lake,
                hosts=inputs.hosts,
                options=inputs.options,
                scheduler=inputs.scheduler,
                progress=progress,
            )
    elif prometheus is not None and not paths:
        done = ingest_prometheus(
            prometheus,
            since=since,
            until=until,
            match=match or (),
            options=inputs.options,
            lake=inputs.lake,
        )
    else:
        raise UsageError("give either files and folders, or --prometheus URL")
    for warning in done.warnings:
        logging.getLogger("laggard").warning(warning)
    emit(done, format, out, text=ingest_text)
