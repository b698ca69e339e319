import sys
from typing import Annotated

import typer

from laggard.cli.options import FormatOption, LakeOption, OutOption
from laggard.cli.output import emit


def sql(
    query: Annotated[
        str, typer.Argument(metavar="SQL", help="DuckDB SQL, or - to read it from standard input.")
    ],
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Run your own SQL, with every table of the lake as a view.

    Example:
      laggard sql "SELECT rank, avg(work_ns) AS work_ns FROM steps GROUP BY rank"
      laggard sql "DESCRIBE collectives"
    """
    from laggard.api.sql import sql_stream

    emit(sql_stream(sys.stdin.read() if query == "-" else query, lake=lake), format, out)
