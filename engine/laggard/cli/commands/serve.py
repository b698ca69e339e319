"""`laggard serve`."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.options import (
    CaptureGibOption,
    CaptureOption,
    CapturesPerDayOption,
    HangAfterOption,
    Inputs,
    IntervalOption,
    SlowdownOption,
    UrlOption,
    WebhookOption,
)
from laggard.cli.output import emit
from laggard.errors import UsageError
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN, Alert


def serve(
    inputs: Inputs,
    root: Annotated[
        Path | None, typer.Argument(metavar="ROOT", help="A folder with a subfolder for each job.")
    ] = None,
    port: Annotated[
        int, typer.Option(metavar="N", help="The port to listen on; 0 takes any free port.")
    ] = 8517,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help="The address to listen on. One that other machines can reach needs "
            "$LAGGARD_TOKEN to be set.",
        ),
    ] = "127.0.0.1",
    url: UrlOption = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Another host name by which clients reach the server; repeatable."
        ),
    ] = None,
    interval: IntervalOption = "5s",
    slowdown: SlowdownOption = DEFAULT_SLOWDOWN,
    hang_after: HangAfterOption = None,
    webhook: WebhookOption = None,
    capture: CaptureOption = False,
    captures_per_day: CapturesPerDayOption = 4,
    capture_gib: CaptureGibOption = 10,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where to save how far each job has been read, so that a restart can "
            "resume. Default: in the lake, if it is a local folder.",
        ),
    ] = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Serve a generated fleet from a temporary folder.")
    ] = False,
) -> None:
    """Follow every job under a folder, alert on each, and serve pages, JSON and metrics.

    Example:
      laggard serve /shared/steps --url https://laggard.example.com
      laggard serve --demo
    """
    from laggard.readers.durations import parse_duration
    from laggard.server.demo import demo_fleet
    from laggard.server.run import Server, require_tornado, serve, serve_until_signalled

    inputs.refuse_one_job_options()
    if demo == (root is not None):
        raise UsageError("give either ROOT, the folder that holds the jobs' folders, or --demo")
    # Generating the demo's fleet takes a while, so check before it.
    require_tornado()

    def start(held: ExitStack) -> Server:
        folder, lake = (root, inputs.lake) if root else held.enter_context(demo_fleet())
        return serve(
            folder,
            port=port,
            host=host,
            url=url,
            allow_hosts=allow_host or (),
            interval_s=parse_duration(interval) / 1e9,
            slowdown=slowdown,
            hang_after_s=parse_duration(hang_after) / 1e9 if hang_after else None,
            # Nobody should be paged about generated jobs.
            webhook=None if demo else webhook,
            capture=capture,
            captures_per_day=captures_per_day,
            capture_bytes=round(capture_gib * 2**30),
            state=state,
            lake=lake,
            options=inputs.options,
            scheduler=inputs.scheduler,
            on_alert=_print,
        )

    serve_until_signalled(start)


def _print(alert: Alert) -> None:
    from laggard.report.text.alert import alert_text

    # A reader of our output that has gone must not stop the alerts.
    with suppress(OSError):
        emit(alert, text=alert_text)
