"""`laggard watch`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from laggard.cli.messages import CONDITION_MET, tell
from laggard.cli.options import (
    CaptureGibOption,
    CaptureOption,
    CapturesPerDayOption,
    HangAfterOption,
    Inputs,
    IntervalOption,
    SlowdownOption,
    WebhookOption,
)
from laggard.cli.output import destination, emit
from laggard.errors import UsageError
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN, TROUBLE
from laggard.report.exports.formats import Format


def watch(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="The folder where one job writes step tables or traces."
        ),
    ],
    inputs: Inputs,
    once: Annotated[bool, typer.Option("--once", help="Read what is new, then exit.")] = False,
    interval: IntervalOption = "5s",
    slowdown: SlowdownOption = DEFAULT_SLOWDOWN,
    hang_after: HangAfterOption = None,
    webhook: WebhookOption = None,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Where to save how far the job has been read, so that a restart can "
            "resume. Default: under ~/.local/state.",
        ),
    ] = None,
    fail_on: Annotated[
        Literal["trouble", "hung"] | None,
        typer.Option(
            help="Exit with status 3 as soon as the job has any problem (trouble), or only "
            "if it hangs or fails (hung)."
        ),
    ] = None,
    capture: CaptureOption = False,
    captures_per_day: CapturesPerDayOption = 4,
    capture_gib: CaptureGibOption = 10,
    format: Annotated[
        Literal["table", "jsonl", "json"],
        typer.Option(help="The output format. json prints one array, and needs --once."),
    ] = "table",
) -> None:
    """Follow a running job, and alert when it straggles, slows, hangs, fails or recovers.

    It alerts once for each change of state. If you restart it, it resumes where it stopped.

    Example:
      laggard watch /shared/steps/run-17
      laggard watch /shared/steps/run-17 --once --fail-on trouble
      laggard watch /shared/runs/run-17 --capture
    """
    from laggard.api.watch import watch
    from laggard.readers.durations import parse_duration
    from laggard.report.exports.documents import json_document
    from laggard.report.text.alert import alert_text

    if format == "json" and not once:
        raise UsageError("--format json needs --once; use jsonl for a stream")
    stop_on = {"trouble": TROUBLE, "hung": ("hung", "failed"), None: ()}[fail_on]
    polls = watch(
        folder,
        once=once,
        interval_s=parse_duration(interval) / 1e9,
        slowdown=slowdown,
        hang_after_s=parse_duration(hang_after) / 1e9 if hang_after else None,
        webhook=webhook,
        state=state,
        job=inputs.job,
        lake=inputs.lake,
        hosts=inputs.hosts,
        options=inputs.options,
        scheduler=inputs.scheduler,
        stop_on=stop_on,
        capture=capture,
        captures_per_day=captures_per_day,
        capture_bytes=round(capture_gib * 2**30),
    )
    for number, poll in enumerate(polls):
        if format == "json":
            with destination(None) as stream:
                stream.write(json_document([alert.to_dict() for alert in poll.alerts]))
        for alert in poll.alerts if format != "json" else ():
            emit(alert, Format(format), text=alert_text)
        if number == 0 and not poll.alerts:
            states = ", ".join(
                f"{state} according to its {source}" for source, state in poll.states.items()
            )
            tell(f"no change: {states}" if states else "no steps or traces to judge yet")
    if any(state in stop_on for state in poll.states.values()):
        raise typer.Exit(CONDITION_MET)
