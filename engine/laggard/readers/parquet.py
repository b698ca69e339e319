"""Reads a Parquet file in batches of bounded size, however well its content was compressed."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, cast

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from laggard import limits
from laggard.errors import InputError
from laggard.kernels.threads import map_on_threads
from laggard.readers.files import InputFile

_BATCH_ROWS, _BATCH_CELLS = 2**19, 2**23
_BATCHES_AT_ONCE = 8
_TEXT_TYPES = (
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
)


def open_parquet(file: InputFile) -> pa.NativeFile:
    """A handle that threads can share, unlike a Python file, whose position they would all move."""
    if file.compression:
        return pa.BufferReader(file.read_bytes())
    return pa.OSFile(os.fsencode(file.path))


def parquet_batches(
    file: InputFile, source: pa.NativeFile, columns: Sequence[str]
) -> Iterator[Any]:
    """Arrow record batches of these columns. The caller explains PyArrow's errors."""
    metadata = pq.read_metadata(source)
    fields = [field for field in metadata.schema.to_arrow_schema() if field.name in columns]
    _check_sizes(file, metadata, columns)
    text = [field.name for field in fields if _is_text(field.type)]
    rows = min(_BATCH_ROWS, max(_BATCH_CELLS // max(len(columns), 1), 1))

    def batches_of(groups: list[int]) -> Iterator[Any]:
        parquet = pq.ParquetFile(
            source,
            metadata=metadata,
            read_dictionary=text,
            pre_buffer=False,
            buffer_size=2**20,
            page_checksum_verification=True,
        )
        for batch in parquet.iter_batches(rows, groups, list(columns)):
            batch.validate(full=True)
            names = batch.schema.names
            arrays = [_plain(file, *named) for named in zip(names, batch.columns, strict=True)]
            yield pa.RecordBatch.from_arrays(arrays, names=names) if arrays else batch

    def begun(groups: list[int]) -> Iterator[Any]:
        # A row group can be of any size, so only one batch of it is decoded ahead.
        batches = batches_of(groups)
        return chain(list(islice(batches, 1)), batches)

    for batches in map_on_threads(begun, _runs_of_groups(metadata, rows), _BATCHES_AT_ONCE):
        yield from batches


def _runs_of_groups(metadata: pq.FileMetaData, most_rows: int) -> list[list[int]]:
    runs: list[list[int]] = []
    rows = 0
    for group in range(metadata.num_row_groups):
        size = metadata.row_group(group).num_rows
        if not runs or rows + size > most_rows:
            runs.append([])
            rows = 0
        runs[-1].append(group)
        rows += size
    return runs


def check_fits_in_memory(
    file: InputFile, metadata: pq.FileMetaData, columns: Sequence[str]
) -> None:
    """For a table that is held whole. Each value is taken to need eight bytes."""
    _check_sizes(file, metadata, columns)
    _check_ratio(file, 8 * len(columns) * metadata.num_rows, floor=limits.MAX_DOCUMENT_BYTES // 4)


def _check_sizes(file: InputFile, metadata: pq.FileMetaData, columns: Sequence[str]) -> None:
    unpacked = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            name = chunk.path_in_schema
            if name in columns or (name := name.partition(".")[0]) in columns:
                if chunk.num_values > group.num_rows:
                    raise InputError(file.name, f"column {name!r} holds lists, not single values")
                unpacked = max(unpacked, chunk.total_uncompressed_size)
    _check_ratio(file, unpacked, floor=limits.COMPRESSION_RATIO_FLOOR_BYTES)


def _check_ratio(file: InputFile, unpacked: int, floor: int) -> None:
    ratio = limits.MAX_COMPRESSION_RATIO
    if unpacked > max(floor, ratio * file.path.stat().st_size):
        raise InputError(file.name, f"expands over {ratio} times, which is the limit")


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in _TEXT_TYPES


def _longest(texts: pa.Array) -> int:
    return cast(int, pl.Series(texts).cast(pl.Binary).bin.size().max() or 0)


def _plain(file: InputFile, name: str, values: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(values.type):
        return values
    most = limits.MAX_PARQUET_TEXT_BYTES
    if _is_text(values.type) and _longest(values.dictionary) > most:
        raise InputError(file.name, f"column {name!r} has text over the limit of {most:,} bytes")
    return values.dictionary_decode()
