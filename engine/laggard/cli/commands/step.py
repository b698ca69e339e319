"""`laggard step`."""

from typing import Annotated

import typer

from laggard import limits
from laggard.cli.options import FormatOption, Inputs, JobArgument, OutOption
from laggard.cli.output import emit


def step(
    target: JobArgument,
    number: Annotated[
        int, typer.Argument(metavar="N", min=0, max=limits.MAX_STEP, help="The step's number.")
    ],
    inputs: Inputs,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Show everything that happened during one step, on one clock.

    Gives the critical path, who waited for whom, and what telemetry and logs reported, compared
    with a normal step. CSV, Parquet and Arrow output holds only the critical path.

    Example:
      laggard step run-17 120
    """
    from laggard.api.step import step
    from laggard.report.text.step import step_text

    story = step(inputs.resolve(target), number)
    emit(story, format, out, text=step_text, rows=lambda story: story.critical_path)
