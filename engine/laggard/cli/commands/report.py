"""`laggard report`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.messages import tell
from laggard.cli.options import Inputs, Targets


def report(
    targets: Targets,
    inputs: Inputs,
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")] = Path(
        "report.html"
    ),
    step: Annotated[
        int | None,
        typer.Option(metavar="N", help="Open on this step's timeline; else on a telling one."),
    ] = None,
) -> None:
    """Write a job's verdict and evidence as one HTML file that works offline.

    Example:
      laggard report run-17 --out run-17.html --step 120
    """
    from laggard.api.report import write_report

    tell(f"wrote {write_report(inputs.resolve(targets), out, step=step)}")
