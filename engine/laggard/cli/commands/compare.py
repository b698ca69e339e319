from enum import StrEnum
from typing import Annotated

import typer

from laggard.cli.messages import CONDITION_MET
from laggard.cli.options import FormatOption, Inputs, OutOption, one_target
from laggard.cli.output import emit
from laggard.errors import UsageError


class FailOn(StrEnum):
    SLOWER = "slower"
    NO_CLEAR_CHANGE = "no_clear_change"
    INCONCLUSIVE = "inconclusive"


def compare(
    before: Annotated[str, one_target("BEFORE", "The run before the change: a job or raw input.")],
    after: Annotated[str, one_target("AFTER", "The run after the change: a job or raw input.")],
    inputs: Inputs,
    fail_on: Annotated[
        list[FailOn] | None, typer.Option(help="Exit with status 3 on this verdict; repeatable.")
    ] = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Compare two runs: whether steps got faster, by how much, and which parts of them changed.

    Example:
      laggard compare run-17 run-18
    """
    from laggard.api.compare import compare
    from laggard.report.text.whatif import comparison_text

    if inputs.job is not None:
        raise UsageError(
            "--job names one job, and compare needs two; to name both, first run laggard "
            "ingest --job on each"
        )
    result = compare(inputs.resolve(before), inputs.resolve(after))
    emit(result, format, out, text=comparison_text)
    if result.verdict in (fail_on or ()):
        raise typer.Exit(CONDITION_MET)
