"""`laggard capture`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from laggard.cli.output import emit
from laggard.report.exports.formats import Format


def capture(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="The running job's folder, as given to laggard run --out."
        ),
    ],
    steps: Annotated[int, typer.Option(metavar="N", help="How many steps to profile.")] = 4,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to wait for the ranks' profiles.")
    ] = "30m",
    format: Annotated[Literal["table", "json"], typer.Option(help="The output format.")] = "table",
) -> None:
    """Profile the next few steps of a running job on every rank, with Python stacks.

    It returns once the profiles are in DIR, where laggard diagnose finds them.

    Example:
      laggard capture /shared/runs/run-17 --steps 4
    """
    from laggard.api.capture import capture
    from laggard.readers.durations import parse_duration
    from laggard.report.text.alert import capture_text

    done = capture(folder, steps=steps, timeout_s=parse_duration(timeout) / 1e9)
    emit(done, Format(format), text=capture_text)
