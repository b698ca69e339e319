"""`laggard qualify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from laggard.cli.messages import CONDITION_MET
from laggard.cli.options import FormatOption, OutOption
from laggard.cli.output import emit
from laggard.errors import UsageError
from laggard.operations.qualify.results import DEFAULT_TOLERANCE
from laggard.report.exports.formats import Format

if TYPE_CHECKING:
    from laggard.operations.qualify.results import Qualification

Tolerance = Annotated[
    float,
    typer.Option(
        metavar="FRACTION",
        help="How much slower than comparable nodes a node may be and still pass.",
    ),
]
FailOn = Annotated[
    Literal["fail", "inconclusive"] | None,
    typer.Option(help="Exit with status 3 if a node gets this verdict or a worse one."),
]


def qualify(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH", help="Files and folders of test results.")
    ],
    baseline: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Results of known-good nodes to compare with."),
    ] = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    host: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The node to assume for files that do not name one."),
    ] = None,
    fail_on: FailOn = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Pass or fail nodes on results of laggard sweep, nccl-tests and dcgmi diag -j.

    Only runs of the same test, size and GPU model are compared. A node with nothing to be
    compared with is inconclusive.

    Example:
      laggard qualify sweep.json nccl-logs/ dcgm/
      laggard qualify repaired.json --baseline good.json --fail-on inconclusive
    """
    from laggard.api.qualify import qualify

    if (
        out
        and out.is_file()
        and out.resolve() in {p.resolve() for p in (*paths, *(baseline or []))}
    ):
        raise UsageError(f"{out} is an input; write to another file")
    show(
        qualify(paths, baseline=baseline or (), tolerance=tolerance, host=host),
        fail_on,
        format,
        out,
    )


def show(
    result: "Qualification", fail_on: str | None, format: Format | None, out: Path | None
) -> None:
    from laggard.report.text.qualification import qualification_rows, qualification_text

    emit(result, format, out, text=qualification_text, rows=qualification_rows)
    if fail_on and any(node.verdict in ("fail", fail_on) for node in result.nodes):
        raise typer.Exit(CONDITION_MET)
