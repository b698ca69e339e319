from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.messages import CONDITION_MET
from laggard.cli.options import Device, DeviceOption, FormatOption, Inputs, OutOption, Targets
from laggard.cli.output import emit
from laggard.errors import UsageError


class FailOn(StrEnum):
    STRAGGLING = "straggling"
    HUNG = "hung"
    INCONCLUSIVE = "inconclusive"


def _refuse_gpu() -> None:
    from laggard.kernels.devices import missing_gpu

    reason = missing_gpu() or "diagnose has no GPU kernels; tails, skew and bubbles do"
    raise UsageError(f"cannot run on cuda: {reason}")


def diagnose(
    targets: Targets,
    inputs: Inputs,
    min_loss: Annotated[
        float,
        typer.Option(
            min=0, max=0.99, metavar="FRACTION", help="Report causes that cost this much."
        ),
    ] = 0.03,
    fail_on: Annotated[
        list[FailOn] | None, typer.Option(help="Exit with status 3 on this verdict; repeatable.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the HTML report.")
    ] = None,
    device: DeviceOption = Device.AUTO,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Say whether a job is slow, since when, who is late, why, at what cost and what to do.

    Example:
      laggard diagnose data/gloo-slow-rank
      laggard diagnose run-17 --format json --fail-on straggling
    """
    from laggard.api.diagnose import diagnose
    from laggard.report.exports.finding_rows import finding_rows
    from laggard.report.text.diagnosis import diagnosis_text

    if device is Device.CUDA:
        _refuse_gpu()
    job = inputs.resolve(targets)
    diagnosis = diagnose(job, min_loss=min_loss)
    emit(diagnosis, format, out, text=diagnosis_text, rows=finding_rows)
    if html is not None:
        from laggard.api.report import write_report

        write_report(job, html, min_loss=min_loss)
    if diagnosis.verdict in (fail_on or ()):
        raise typer.Exit(CONDITION_MET)
