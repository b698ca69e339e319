"""`laggard capture`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from laggard.cli.output import emit
from laggard.report.exports.formats import Format


def capture(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder that a running job records in.")
    ],
    steps: Annotated[int, typer.Option(metavar="N", help="How many steps to profile.")] = 4,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="When to give up waiting for the ranks.")
    ] = "30m",
    format: Annotated[Literal["table", "json"], typer.Option(help="How to print it.")] = "table",
) -> None:
    """Have every rank of a running job profile the same next steps, with Python stacks.

    It returns once the profiles are in DIR, where laggard diagnose finds them.

    Example:
      laggard capture /shared/runs/run-17 --steps 4
    """
    from laggard.api.capture import capture
    from laggard.readers.durations import parse_duration
    from laggard.report.text.alert import capture_text

    done = capture(folder, steps=steps, timeout_s=parse_duration(timeout) / 1e9)
    emit(done, Format(format), text=capture_text)
