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
    before: Annotated[str, one_target("BEFORE", "A job, or raw input.")],
    after: Annotated[str, one_target("AFTER", "The same after the change.")],
    inputs: Inputs,
    fail_on: Annotated[
        list[FailOn] | None, typer.Option(help="Exit with status 3 on this verdict; repeatable.")
    ] = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Say whether a change helped, with an interval, and where the time moved.

    Example:
      laggard compare run-17 run-18
    """
    from laggard.api.compare import compare
    from laggard.report.text.whatif import comparison_text

    if inputs.job is not None:
        raise UsageError("--job names one job; ingest each side first to name both")
    result = compare(inputs.resolve(before), inputs.resolve(after))
    emit(result, format, out, text=comparison_text)
    if result.verdict in (fail_on or ()):
        raise typer.Exit(CONDITION_MET)
