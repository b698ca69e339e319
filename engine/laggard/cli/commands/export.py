"""`laggard export`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from laggard.cli.messages import tell_written
from laggard.cli.options import (
    FormatOption,
    Inputs,
    OutOption,
    RanksOption,
    StepsOption,
    Targets,
    parse_ranks,
    parse_steps,
)
from laggard.cli.output import destination, emit
from laggard.errors import UsageError
from laggard.report.exports.formats import Format, format_of


class _TableByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["table", *args]
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_TableByDefault,
    help="""Write a job's data for other tools. Without a subcommand, it writes a table.

    Example:
      laggard export run-17 --out steps.parquet
    """,
)


@app.command()
def table(
    targets: Targets,
    inputs: Inputs,
    table: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="The table to write, such as steps, events, collectives, ranks or findings.",
        ),
    ] = "steps",
    steps: StepsOption = None,
    ranks: RanksOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Write a job's rows from one table of the lake, as CSV by default.

    Example:
      laggard export table run-17 --table collectives --steps 120-130 --out waits.parquet
    """
    from laggard.api.export import export_table

    if format is None and out is not None and out.suffix.lower() == ".md":
        raise UsageError("for a summary in Markdown, run laggard export markdown")
    chosen_steps, chosen_ranks = parse_steps(steps), parse_ranks(ranks)
    rows = export_table(inputs.resolve(targets), table, steps=chosen_steps, ranks=chosen_ranks)
    emit(rows, format or format_of(out, Format.CSV), out)


@app.command()
def trace(
    targets: Targets,
    inputs: Inputs,
    steps: StepsOption = None,
    ranks: RanksOption = None,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The trace to write; .gz compresses it.")
    ] = Path("merged-trace.json"),
) -> None:
    """Merge the ranks' traces into one file for Perfetto, with their clocks aligned.

    Arrows lead from the rank that arrived last to those that waited, and each rank has a track
    with the ideal replay. Without --steps, it takes one step that shows the costliest finding.

    Example:
      laggard export trace run-17 --steps 120-122 --ranks 40-47 --out late.json.gz
    """
    from laggard.api.export import export_trace

    chosen_steps, chosen_ranks = parse_steps(steps), parse_ranks(ranks)
    written = export_trace(inputs.resolve(targets), out, steps=chosen_steps, ranks=chosen_ranks)
    tell_written(written)


@app.command()
def markdown(targets: Targets, inputs: Inputs, out: OutOption = None) -> None:
    """Write the diagnosis as Markdown, for a ticket.

    Example:
      laggard export markdown run-17 --out ticket.md
    """
    from laggard.api.export import export_markdown

    emit(export_markdown(inputs.resolve(targets)), Format.TABLE, out, text=str)


@app.command()
def schema(
    command: Annotated[
        str,
        typer.Argument(
            metavar="COMMAND",
            help="The command, such as diagnose, skew, simulate-barrier or table-steps.",
        ),
    ] = "diagnose",
    out: OutOption = None,
) -> None:
    """Write the JSON Schema of what a command prints with --format json.

    Example:
      laggard export schema whatif --out whatif.schema.json
    """
    from laggard.api.export import export_schema
    from laggard.report.exports.documents import json_document

    document = json_document(export_schema(command))
    with destination(out) as stream:
        stream.write(document)
