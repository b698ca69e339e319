"""How a lake table is declared."""

from dataclasses import dataclass

import pyarrow as pa

INT32, INT64, FLOAT = pa.int32(), pa.int64(), pa.float64()
TEXT, BOOL = pa.string(), pa.bool_()


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType
    meaning: str


@dataclass(frozen=True)
class Table:
    """A table's columns, less the partition column, which lives in the folder name."""

    name: str
    row: str
    columns: tuple[Column, ...]
    # "job" for a job's tables, "day" for those about the cluster.
    partition: str = "job"
    # Internal tables serve Laggard's own analyses and are no part of the public surface.
    internal: bool = False

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(column.name, column.type) for column in self.columns])


def table(
    name: str,
    row: str,
    *columns: tuple[str, pa.DataType, str],
    partition: str = "job",
    internal: bool = False,
) -> Table:
    return Table(name, row, tuple(Column(*column) for column in columns), partition, internal)
