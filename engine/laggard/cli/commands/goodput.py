"""`laggard goodput`."""

from typing import Annotated

import typer

from laggard.cli.options import FormatOption, Inputs, OutOption, Targets
from laggard.cli.output import emit


def goodput(
    targets: Targets,
    inputs: Inputs,
    price: Annotated[
        float | None, typer.Option(metavar="AMOUNT", help="Price of one GPU-hour, to show costs.")
    ] = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Show where the job's GPU-hours went.

    Start-up and restarts need the scheduler's record of the job, and utilisation and energy need
    GPU telemetry; add them with `laggard ingest`.

    Example:
      laggard goodput run-17
      laggard goodput run-17 --price 2.50 --format json
    """
    from laggard.api.goodput import goodput
    from laggard.report.text.goodput import goodput_rows, goodput_text

    result = goodput(inputs.resolve(targets), price=price)
    emit(result, format, out, text=goodput_text, rows=goodput_rows)
