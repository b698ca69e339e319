"""Reads a Parquet file in batches of bounded size, however well its content was compressed."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from laggard import limits
from laggard.errors import InputError
from laggard.readers.files import InputFile

_BATCH_ROWS, _BATCH_CELLS = 2**19, 2**23
_TEXT_TYPES = (
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
)


def parquet_batches(file: InputFile, source: Any, columns: Sequence[str]) -> Iterator[Any]:
    """Arrow record batches of these columns. The caller explains PyArrow's errors."""
    metadata = pq.read_metadata(source)
    fields = [field for field in metadata.schema.to_arrow_schema() if field.name in columns]
    _check_sizes(file, metadata, columns)
    text = [field.name for field in fields if _is_text(field.type)]
    parquet = pq.ParquetFile(
        source,
        metadata=metadata,
        read_dictionary=text,
        pre_buffer=False,
        buffer_size=2**20,
        page_checksum_verification=True,
    )
    rows = min(_BATCH_ROWS, max(_BATCH_CELLS // max(len(columns), 1), 1))
    for batch in parquet.iter_batches(rows, columns=list(columns)):
        batch.validate(full=True)
        arrays = [
            _plain(file, *named) for named in zip(batch.schema.names, batch.columns, strict=True)
        ]
        yield pa.RecordBatch.from_arrays(arrays, names=batch.schema.names) if arrays else batch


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


def _plain(file: InputFile, name: str, values: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(values.type):
        return values
    most = limits.MAX_PARQUET_TEXT_BYTES
    if _is_text(values.type) and (pc.max(pc.binary_length(values.dictionary)).as_py() or 0) > most:
        raise InputError(file.name, f"column {name!r} has text over the limit of {most:,} bytes")
    return values.dictionary_decode()
