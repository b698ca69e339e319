"""Writes schema.md and queries.md from the table declarations and the query files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from laggard import queries
from laggard.lake import layout
from laggard.lake.tables import TABLES
from laggard.lake.tables.declare import Table
from laggard.lake.views import column_types

_NOTICE = "<!-- Written by `python docs/generate_lake.py`; edit {}, not this page. -->"
_PARTITIONS = {
    "job": "the job's id; comes from the folder name",
    "day": "UTC day of `time_ns`; comes from the folder name",
}


def schema_page() -> str:
    public = [table for table in TABLES.values() if not table.internal]
    overview = [(f"[`{t.name}`](#{t.name})", t.row, f"`{t.partition}`") for t in public]
    blocks = [
        "# Lake tables",
        _NOTICE.format("engine/laggard/lake/tables/"),
        f"The tables of format {layout.FORMAT_VERSION}. Each is a view in `laggard sql`, and a "
        "folder of Parquet files that [other tools can read](lake.md).\n"
        "Times are 64-bit integer nanoseconds. What the input did not measure is null, never zero.",
        _grid(("table", "one row per", "partitioned by"), overview),
        *map(_table_section, public),
    ]
    if internal := [f"`{table.name}`" for table in TABLES.values() if table.internal]:
        note = f"{', '.join(internal)}: for Laggard's own analyses. Their columns may change."
        blocks += ["## Internal tables", note]
    return "\n\n".join(blocks) + "\n"


def queries_page() -> str:
    library = [queries.find(name) for name in queries.names()]
    overview = [(f"[`{query.name}`](#{query.name})", query.question) for query in library]
    blocks = [
        "# Named queries",
        _NOTICE.format("queries/*.sql"),
        "Each query is a file of plain DuckDB SQL over the [lake's tables](schema.md).",
        "```sh\n"
        "laggard ingest data/gloo-slow-rank --job example\n"
        "laggard query late_ranks --job example -p top=3\n"
        "laggard query late_ranks --job example --show\n"
        "```",
        "`--show` prints the SQL with your values written in, to change and pass to `laggard sql`."
        "\n`--job` may be left out while the lake holds one job.\n"
        'In Python: `laggard.Lake().query("late_ranks", job="example", top=3)`.',
        "To add a query, put a file in `queries/` with the header that `queries/__init__.py` "
        "describes,\nand a test in `tests/queries/`.",
        _grid(("query", "answers"), overview),
        *map(_query_section, library),
    ]
    return "\n\n".join(blocks) + "\n"


def _table_section(table: Table) -> str:
    meanings = {table.partition: _PARTITIONS[table.partition]}
    meanings |= {column.name: column.meaning for column in table.columns}
    rows = [
        (f"`{name}`", f"`{kind}`", meanings[name]) for name, kind in column_types(table).items()
    ]
    grid = _grid(("column", "type", "meaning"), rows)
    return f"## {table.name}\n\nOne row per {table.row}.\n\n{grid}"


def _query_section(query: queries.Query) -> str:
    parameters = [
        (f"`{p.name}`", f"`{p.type}`", "required" if p.required else f"`{p.default}`", p.meaning)
        for p in query.parameters
    ]
    columns = [(f"`{name}`", meaning) for name, meaning in query.columns.items()]
    blocks = [f"## {query.name}", f"{query.question} {query.details}".strip()]
    if parameters:
        blocks.append(_grid(("parameter", "type", "default", "meaning"), parameters))
    return "\n\n".join([*blocks, _grid(("column", "meaning"), columns)])


def _grid(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |" for line in lines
    )


PAGES = {"schema.md": schema_page, "queries.md": queries_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(__file__).with_name(name).write_text(page(), encoding="utf-8")
