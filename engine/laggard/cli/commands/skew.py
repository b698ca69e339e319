"""`laggard skew`."""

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


def skew(
    targets: Targets,
    inputs: Inputs,
    metric: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="Which time to compare: step, work, wait, comm, compute, dataload, gc or "
            "checkpoint.",
        ),
    ] = "work",
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the N rows of greatest skew.")
    ] = None,
    ranks: RanksOption = None,
    steps: StepsOption = None,
    device: DeviceOption = Device.AUTO,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Show how much longer each step's slowest rank took than the median rank.

    In a pipeline, ranks are compared within their stage. Some rank is the slowest of every step,
    even in a healthy job: `diagnose` tells whether one stands out.

    Example:
      laggard skew run-17 --top 10
      laggard skew run-17 --out skew.parquet
    """
    from laggard.api.skew import skew, skew_series

    who, when, job = parse_ranks(ranks), parse_steps(steps), inputs.resolve(targets)
    if top:
        emit(skew(job, metric=metric, top=top, ranks=who, steps=when, device=device), format, out)
    else:
        emit(skew_series(job, metric=metric, ranks=who, steps=when, device=device), format, out)
