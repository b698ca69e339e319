from typing import Annotated

import typer

from laggard.cli.options import FormatOption, Inputs, OutOption, Targets
from laggard.cli.output import emit


def whatif(
    targets: Targets,
    inputs: Inputs,
    fix: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND=VALUE",
            help="Replay with this rank, host, stage, replica or cause fixed; repeatable.",
        ),
    ] = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Estimate how fast a job would run without its stragglers, or with the fixes you choose.

    Example:
      laggard whatif run-17
      laggard whatif run-17 --fix rank=3 --fix stage=2 --fix cause=gc_pause
    """
    from laggard.api.whatif import whatif
    from laggard.report.text.whatif import whatif_rows, whatif_text

    result = whatif(inputs.resolve(targets), fixes=fix or ())
    emit(result, format, out, text=whatif_text, rows=whatif_rows)
