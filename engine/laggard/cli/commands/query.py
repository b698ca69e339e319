from typing import Annotated

import typer

from laggard.cli.options import FormatOption, JobOption, LakeOption, OutOption, QueryArgument
from laggard.cli.output import emit
from laggard.errors import UsageError
from laggard.report.exports.formats import Format


def query(
    name: QueryArgument = None,
    job: JobOption = None,
    param: Annotated[
        list[str] | None,
        typer.Option("--param", "-p", metavar="NAME=VALUE", help="A parameter; may be repeated."),
    ] = None,
    show: Annotated[
        bool,
        typer.Option(
            "--show", help="Print the query's documentation and SQL instead of running it."
        ),
    ] = False,
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Run one of the built-in SQL queries, or list them if no name is given.

    Example:
      laggard query
      laggard query late_ranks --job run-17 -p top=5
      laggard query comm_bandwidth --show
    """
    from laggard.api import query as api

    params = _parse(param or []) | ({} if job is None else {"job": job})
    if name is None:
        emit(api.query_list(), format, out)
    elif show:
        emit(api.query_text(name, params, lake=lake), Format.TABLE, out, text=str)
    else:
        emit(api.query(name, params, lake=lake), format, out)


def _parse(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise UsageError(f"--param takes NAME=VALUE, not {pair!r}")
    return dict(pair.split("=", 1) for pair in pairs)
