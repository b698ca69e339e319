from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.messages import CONDITION_MET, tell_written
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


class FailOn(StrEnum):
    STRAGGLING = "straggling"
    HUNG = "hung"
    INCONCLUSIVE = "inconclusive"


def diagnose(
    targets: Targets,
    inputs: Inputs,
    min_loss: Annotated[
        float,
        typer.Option(
            min=0,
            max=0.99,
            metavar="FRACTION",
            help="Report only causes that cost at least this share of the time.",
        ),
    ] = 0.03,
    fail_on: Annotated[
        list[FailOn] | None, typer.Option(help="Exit with status 3 on this verdict; repeatable.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the HTML report.")
    ] = None,
    steps: StepsOption = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Only steps since this time, or in a recent period such as 2h."
        ),
    ] = None,
    device: DeviceOption = Device.AUTO,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Say whether a job is slow, since when, who is late, why, at what cost and what to do.

    Example:
      laggard diagnose data/gloo-slow-rank
      laggard diagnose run-17 --format json --fail-on straggling
      laggard diagnose run-17 --steps 1200-1500
    """
    from laggard.api.diagnose import diagnose
    from laggard.api.targets import narrowed
    from laggard.report.exports.finding_rows import finding_rows
    from laggard.report.text.diagnosis import diagnosis_text

    chosen = parse_steps(steps)
    job = narrowed(inputs.resolve(targets), chosen, since)
    diagnosis = diagnose(job, min_loss=min_loss, device=device.value)
    emit(diagnosis, format, out, text=diagnosis_text, rows=finding_rows)
    if html is not None:
        from laggard.api.report import write_report

        tell_written(write_report(job, html, min_loss=min_loss))
    if diagnosis.verdict in (fail_on or ()):
        raise typer.Exit(CONDITION_MET)
