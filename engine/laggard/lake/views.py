"""The SQL that presents a table's files as one view."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from laggard.lake import layout
from laggard.lake.info import JobInfo
from laggard.lake.sqltext import literal
from laggard.lake.tables import TABLES
from laggard.lake.tables.declare import Table

_PARTITION_TYPES = {"job": "VARCHAR", "day": "DATE"}
_SQL_TYPES = {
    pa.int8(): "TINYINT",
    pa.int16(): "SMALLINT",
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float32(): "FLOAT",
    pa.float64(): "DOUBLE",
    pa.string(): "VARCHAR",
    pa.binary(): "BLOB",
    pa.bool_(): "BOOLEAN",
}


def sql_type(arrow_type: pa.DataType) -> str:
    if pa.types.is_list(arrow_type):
        return f"{sql_type(arrow_type.value_type)}[]"
    return _SQL_TYPES[arrow_type]


def column_types(table: Table) -> dict[str, str]:
    """The view's columns, the partition column first."""
    declared = {column.name: sql_type(column.type) for column in table.columns}
    return {table.partition: _PARTITION_TYPES[table.partition], **declared}


def create(
    table: Table, paths: Mapping[tuple[int, int] | None, Sequence[str]], *, uniform: bool
) -> str:
    """`paths` are grouped by the steps to read from them, with None for all.

    `uniform` says that every file has exactly today's columns, so none need be opened first.
    """
    columns = ", ".join(f'"{name}"' for name in column_types(table))
    selects = [
        f"SELECT {columns} FROM ({_over_files(table, group, uniform)})"
        + ("" if steps is None else f" WHERE step BETWEEN {steps[0]} AND {steps[1]}")
        for steps, group in paths.items()
    ]
    return f'CREATE VIEW "{table.name}" AS {" UNION ALL ".join(selects) or _empty(table)}'


def _over_files(table: Table, paths: Sequence[str], uniform: bool) -> str:
    options = f"hive_partitioning = false, filename = '_file', union_by_name = {not uniform}"
    select = (
        f"SELECT {_partition_value(table, paths)} AS {table.partition}, * "
        f"FROM read_parquet({literal(paths)}, {options})"
    )
    return select if uniform else f"{select} UNION ALL BY NAME {_empty(table)}"


def over_infos(infos: Mapping[str, JobInfo]) -> str:
    """The `jobs` table straight from the manifests, which spares opening a file for each job."""
    table = TABLES["jobs"]
    lists = {c.name: [getattr(info, c.name) for info in infos.values()] for c in table.columns}
    lists["job"] = list(infos)
    return "SELECT " + ", ".join(
        f'unnest({literal(lists[name])}::{kind}[]) AS "{name}"'
        for name, kind in column_types(table).items()
    )


def _partition_value(table: Table, paths: Sequence[str]) -> str:
    folders = {path.rsplit("/", 2)[1] for path in paths}
    if table.partition == "job" and len(folders) == 1:
        return literal(layout.job_of(folders.pop()))
    # Not hive_partitioning, which would let a folder above the lake, such as rank=0, replace a
    # column. DuckDB skips files by a filter on this expression all the same.
    value = "url_decode(regexp_extract(_file, '=([^/]*)/[^/]*$', 1))"
    return f"{value}::{_PARTITION_TYPES[table.partition]}"


def _empty(table: Table) -> str:
    columns = ", ".join(f'NULL::{kind} AS "{name}"' for name, kind in column_types(table).items())
    return f"SELECT {columns} WHERE false"
