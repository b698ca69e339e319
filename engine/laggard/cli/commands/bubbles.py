"""`laggard bubbles`."""

from typing import Annotated

import typer

from laggard.cli.options import (
    Device,
    DeviceOption,
    FormatOption,
    Inputs,
    OutOption,
    StepsOption,
    Targets,
    parse_steps,
)
from laggard.cli.output import emit
from laggard.errors import UsageError


def bubbles(
    targets: Targets,
    inputs: Inputs,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY[,KEY]",
            help="Group idle time by stage, rank, step, phase or label, or give gap to "
            "list each idle gap. Default: stage in a pipeline, otherwise rank.",
        ),
    ] = None,
    steps: StepsOption = None,
    min_gap_us: Annotated[
        float,
        typer.Option(
            metavar="N", help="With --by gap, leave out gaps shorter than N microseconds."
        ),
    ] = 0,
    device: DeviceOption = Device.AUTO,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Show when GPUs are not computing, and what they are waiting for.

    Idle time is labelled collective, pipeline (a send or receive), checkpoint, gc, data_loading,
    optimizer or nothing. A pipeline's phases are warm_up, steady and drain.

    Example:
      laggard bubbles run-17 --by stage
      laggard bubbles run-17 --by stage,phase,label
      laggard bubbles run-17 --by gap --steps 120 --min-gap-us 500
    """
    from laggard.api.bubbles import bubble_gaps, bubbles

    keys = [key.strip() for text in by or [] for key in text.split(",")]
    chosen = parse_steps(steps)
    if not 0 <= min_gap_us < 1e15:
        raise UsageError("--min-gap-us must be a length of time, 0 or more")
    if keys == ["gap"]:
        job, shortest = inputs.resolve(targets), round(min_gap_us * 1000)
        emit(bubble_gaps(job, steps=chosen, shortest_ns=shortest, device=device), format, out)
    elif min_gap_us or "gap" in keys:
        raise UsageError("to list gaps, give --by gap and no other key")
    else:
        emit(bubbles(inputs.resolve(targets), by=keys, steps=chosen, device=device), format, out)
