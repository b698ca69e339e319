"""`laggard report`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.messages import tell_written
from laggard.cli.options import Inputs, Targets
from laggard.cli.output import emit
from laggard.errors import UsageError
from laggard.report.exports.formats import Format, format_of

_OTHER_DOCUMENTS = (".md", ".txt", ".pdf", ".png", ".svg")


def report(
    targets: Targets,
    inputs: Inputs,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.html", help="The HTML file to write. Without it, a summary is printed."
        ),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The step that the timeline opens on. Default: one that shows the "
            "problem, if there is one.",
        ),
    ] = None,
) -> None:
    """Write a job's verdict and evidence as one HTML file that works offline.

    Example:
      laggard report run-17 --out run-17.html --step 120
    """
    from laggard.api.report import report_text, write_report

    if out is not None:
        if format_of(out) is not Format.TABLE or out.suffix.lower() in _OTHER_DOCUMENTS:
            raise UsageError(
                f"the report is HTML, not {out.suffix}; for other formats, use laggard export"
            )
        tell_written(write_report(inputs.resolve(targets), out, step=step))
    elif step is not None:
        raise UsageError("--step applies only to the HTML page; give --out FILE.html")
    else:
        emit(inputs.resolve(targets), text=report_text)
