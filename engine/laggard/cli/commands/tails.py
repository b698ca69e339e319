"""`laggard tails`."""

from typing import Annotated

import typer

from laggard.cli.options import (
    Device,
    DeviceOption,
    FormatOption,
    Inputs,
    OutOption,
    RanksOption,
    StepsOption,
    Targets,
    parse_ranks,
    parse_steps,
)
from laggard.cli.output import emit


def tails(
    targets: Targets,
    inputs: Inputs,
    metric: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="Which time to summarise: step, work, wait, comm, compute, dataload, "
            "gc or checkpoint.",
        ),
    ] = "step",
    window: Annotated[
        int, typer.Option(min=1, metavar="N", help="Steps in the rolling window.")
    ] = 100,
    series: Annotated[
        bool,
        typer.Option("--series", help="Give a row for every rank and step instead of a summary."),
    ] = False,
    ranks: RanksOption = None,
    steps: StepsOption = None,
    device: DeviceOption = Device.AUTO,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Show the rolling p50, p95, p99 and variance of step times, and when they changed.

    Example:
      laggard tails run-17
      laggard tails run-17 --metric work --window 1000
      laggard tails run-17 --series --ranks 41 --out rank-41.csv
    """
    from laggard.api.tails import tail_series, tails
    from laggard.report.text.tails import tails_text

    who, when, job = parse_ranks(ranks), parse_steps(steps), inputs.resolve(targets)
    if series:
        rows = tail_series(job, metric=metric, window=window, ranks=who, steps=when, device=device)
        emit(rows, format, out)
    else:
        summary = tails(job, metric=metric, window=window, ranks=who, steps=when, device=device)
        emit(summary, format, out, text=tails_text, rows=lambda result: result.ranks)
