"""Turns rows into Parquet files of a declared table."""

import hashlib
import os
import uuid
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from laggard.lake.manifest import DataFile
from laggard.lake.tables.declare import Table

ROW_GROUP_ROWS = 2**19
FILE_BYTES = 128 * 2**20

Rows: TypeAlias = pl.DataFrame | pa.Table | pa.RecordBatch
_CODED_TEXT = pa.dictionary(pa.int32(), pa.string())
# Constant or rising within a file. On real traces, deltas for these and statistics for only the
# columns that people filter by nearly doubled the speed and halved the size of Parquet's defaults.
_ORDERED_COLUMNS = ("rank", "step", "lane", "seq", "start_ns", "end_ns", "time_ns")
_FILTERED_COLUMNS = (*_ORDERED_COLUMNS, "host", "metric")


def conform(table: Table, rows: Rows) -> pa.Table:
    """Rows with the table's columns and types. Text is dictionary-coded, as Parquet will be."""
    given = rows.to_arrow() if isinstance(rows, pl.DataFrame) else rows
    names = set(given.schema.names)
    if unknown := names - {column.name for column in table.columns} - {table.partition}:
        raise ValueError(f"table {table.name} has no column {', '.join(sorted(unknown))}")
    columns = {}
    for column in table.columns:
        wanted = _CODED_TEXT if column.type == pa.string() else column.type
        if column.name not in names or pa.types.is_null(given[column.name].type):
            columns[column.name] = pa.nulls(given.num_rows, wanted)
        else:
            columns[column.name] = _cast(given[column.name], wanted)
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def _cast(values: Any, wanted: pa.DataType) -> Any:
    if wanted != _CODED_TEXT:
        return values if values.type == wanted else values.cast(wanted)
    if pa.types.is_dictionary(values.type):
        coded = values if values.type == wanted else values.cast(wanted)
        chunks = coded.chunks if isinstance(coded, pa.ChunkedArray) else [coded]
        # Parquet cannot take a null that sits in the dictionary.
        if not any(chunk.dictionary.null_count for chunk in chunks):
            return coded
    return values.cast(pa.string()).dictionary_encode()


class FileSeries:
    """Writes the row groups of one partition of a table, starting a new file when one is full."""

    def __init__(self, table: Table, folder: Path) -> None:
        self.paths: list[Path] = []
        self._table = table
        self._folder = folder
        self._writer: pq.ParquetWriter | None = None

    def write(self, rows: pa.Table) -> None:
        for start in range(0, rows.num_rows, ROW_GROUP_ROWS):
            # One chunk has one dictionary, which Parquet takes as it is, without hashing each row.
            group = rows.slice(start, ROW_GROUP_ROWS).unify_dictionaries().combine_chunks()
            if self._writer is None:
                self.paths.append(self._folder / f"{uuid.uuid4().hex}.part")
                self._writer = self._start(self.paths[-1], group.schema)
            self._writer.write_table(group, row_group_size=ROW_GROUP_ROWS)
            # Files of `steps` must not share a step, so they are never cut here.
            if self._table.name != "steps" and self.paths[-1].stat().st_size >= FILE_BYTES:
                self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _start(self, path: Path, schema: pa.Schema) -> pq.ParquetWriter:
        ordered = [f.name for f in schema if f.name in _ORDERED_COLUMNS and f.type != _CODED_TEXT]
        return pq.ParquetWriter(
            path,
            schema,
            compression="zstd",
            compression_level=1,
            use_dictionary=[field.name for field in schema if field.type == _CODED_TEXT],
            column_encoding=dict.fromkeys(ordered, "DELTA_BINARY_PACKED"),
            write_statistics=[name for name in schema.names if name in _FILTERED_COLUMNS],
            write_batch_size=2**14,
            max_rows_per_page=2**17,
            write_page_checksum=True,
            # Without the Arrow schema, every reader sees dictionary columns as plain strings.
            store_schema=False,
        )


def describe(path: Path, table: Table, partition: str) -> DataFile:
    """The manifest entry for a finished local file, under a new key."""
    with pa.OSFile(os.fsencode(path)) as content:
        key = f"{table.name}/{partition}/{uuid.uuid4().hex}.parquet"
        return describe_content(content, key, len(table.columns))


def describe_content(content: Any, key: str, columns: int) -> DataFile:
    digest, size = digest_of(content), content.tell()
    metadata = pq.read_metadata(content)
    steps, times = _file_range(metadata, "step"), _file_range(metadata, "time_ns")
    return DataFile(
        key, metadata.num_rows, size, digest, columns, *steps, first_ns=times[0], last_ns=times[1]
    )


def _file_range(metadata: pq.FileMetaData, column: str) -> tuple[int | None, int | None]:
    ranges = [value_range(metadata, group, column) for group in range(metadata.num_row_groups)]
    known = [pair for pair in ranges if pair is not None]
    return min((low for low, _ in known), default=None), max((h for _, h in known), default=None)


def digest_of(content: Any) -> str:
    digest = hashlib.sha256()
    while block := content.read(8 * 2**20):
        digest.update(block)
    return digest.hexdigest()[:32]


def value_range(metadata: pq.FileMetaData, group: int, column: str) -> tuple[int, int] | None:
    """The least and greatest value of a column in a row group, if the file records them."""
    chunks = metadata.row_group(group)
    for index in range(chunks.num_columns):
        chunk = chunks.column(index)
        if chunk.path_in_schema == column:
            statistics = chunk.statistics
            if statistics is not None and statistics.has_min_max:
                return statistics.min_raw, statistics.max_raw
    return None
