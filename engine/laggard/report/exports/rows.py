"""Streams a table in a machine-readable format, one batch at a time."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import polars as pl
import pyarrow as pa

from laggard.report.exports.documents import json_text
from laggard.report.exports.formats import Format
from laggard.result import Result

_BATCH_ROWS = 65_536
# Spreadsheets run a cell that starts like this, some after skipping blanks or folding the
# full-width forms. A leading apostrophe makes it text.
_FORMULA = r"^(?:\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]|[\t\r\n])"
_NUMBER = r"^[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?$"


def write_rows(rows: Any, format: Format, stream: BinaryIO) -> None:
    """Writes a Polars frame, an Arrow table or reader, or a `Result` as one row."""
    reader = as_reader(rows)
    if format is Format.CSV:
        _write_csv(reader, stream)
    elif format is Format.JSONL:
        stream.writelines(_json_lines(reader))
    elif format is Format.JSON:
        _write_json_array(reader, stream)
    else:
        _write_columnar(reader, format, stream)


def as_reader(rows: Any) -> pa.RecordBatchReader:
    """Batches of bounded size, whose columns have distinct names."""
    if isinstance(rows, Result):
        rows = pa.Table.from_pylist([{k: _unless_empty(v) for k, v in rows.to_dict().items()}])
    if isinstance(rows, pl.DataFrame):
        rows = rows.to_arrow()
    if isinstance(rows, pa.Table):
        rows = rows.to_reader()
    names = _distinct(rows.schema.names)
    schema = pa.schema(f.with_name(name) for f, name in zip(rows.schema, names, strict=True))
    pieces = (
        batch.slice(start, _BATCH_ROWS).rename_columns(names)
        for batch in rows
        for start in range(0, batch.num_rows, _BATCH_ROWS)
    )
    return pa.RecordBatchReader.from_batches(schema, pieces)


def with_times_as_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Decodes dictionaries and writes dates and times in ISO 8601, keeping every digit."""
    columns = []
    for column in batch.columns:
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if pa.types.is_interval(column.type):
            column = pa.array(map(_interval_text, column.to_pylist()), pa.string())
        elif pa.types.is_temporal(column.type):
            style = "iso:strict" if pa.types.is_timestamp(column.type) else "iso"
            column = pl.Series(column).dt.to_string(style).to_arrow()
        columns.append(column)
    return pa.record_batch(columns, names=batch.schema.names)


def _interval_text(interval: Any) -> str | None:
    if interval is None:
        return None
    seconds = f"{interval.nanoseconds / 1e9:.9f}".rstrip("0").rstrip(".")
    return f"P{interval.months}M{interval.days}DT{seconds}S"


def _unless_empty(value: Any) -> Any:
    # Parquet has no struct without fields.
    return None if value == {} else value


def _distinct(names: list[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        candidates = (name, *(f"{name}_{n}" for n in range(1, len(names) + 1)))
        taken.append(next(candidate for candidate in candidates if candidate not in taken))
    return taken


def _is_scalar(type: pa.DataType) -> bool:
    checks = ("integer", "floating", "boolean", "string", "large_string", "string_view", "null")
    return any(getattr(pa.types, f"is_{check}")(type) for check in checks)


def _json_lines(reader: pa.RecordBatchReader) -> Iterator[bytes]:
    for batch in map(with_times_as_text, reader):
        if all(map(_is_scalar, batch.schema.types)):
            yield pl.DataFrame(batch).write_ndjson().encode()
        else:
            # Polars would write decimals, which is what SQL sums are, as strings.
            yield "".join(f"{json_text(row)}\n" for row in batch.to_pylist()).encode()


def _write_json_array(reader: pa.RecordBatchReader, stream: BinaryIO) -> None:
    opening = b"[\n"
    for lines in _json_lines(reader):
        stream.write(opening + lines[:-1].replace(b"\n", b",\n"))
        opening = b",\n"
    stream.write(b"[]\n" if opening == b"[\n" else b"\n]\n")


def _write_csv(reader: pa.RecordBatchReader, stream: BinaryIO) -> None:
    stream.write(_csv_lines([pl.Series([name]) for name in reader.schema.names]))
    for batch in map(with_times_as_text, reader):
        stream.write(_csv_lines([_flat(column) for column in batch.columns]))


def _flat(column: pa.Array) -> pl.Series:
    if _is_scalar(column.type) or pa.types.is_decimal128(column.type):
        return pl.Series(column)
    cells = (None if cell is None else json_text(cell).strip('"') for cell in column.to_pylist())
    return pl.Series(list(cells), dtype=pl.String)


def _csv_lines(columns: list[pl.Series]) -> bytes:
    frame = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
    text = pl.col(pl.String)
    runs = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    harmless = frame.with_columns(pl.when(runs).then("'" + text).otherwise(text).name.keep())
    return harmless.write_csv(include_header=False).encode()


def _write_columnar(reader: pa.RecordBatchReader, format: Format, stream: BinaryIO) -> None:
    import pyarrow.parquet as pq

    batches: Iterator[pa.RecordBatch] = iter(reader)
    schema = reader.schema
    if format is Format.ARROW:
        # An Arrow file allows one dictionary per column, and batches may each bring their own.
        schema = pa.schema(
            f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f for f in schema
        )
        writer, batches = pa.ipc.new_file(stream, schema), (b.cast(schema) for b in reader)
    else:
        spans = [i for i, type in enumerate(schema.types) if pa.types.is_interval(type)]
        for index in spans:
            schema = schema.set(index, schema.field(index).with_type(pa.string()))
        batches = (_with_intervals_as_text(batch, spans) for batch in reader)
        # Timings seldom repeat, so a dictionary of them is slower to write and larger.
        repeating = [field.name for field in schema if not pa.types.is_primitive(field.type)]
        writer = pq.ParquetWriter(stream, schema, compression="zstd", use_dictionary=repeating)
    with writer:
        for batch in batches:
            writer.write_batch(batch)


def _with_intervals_as_text(batch: pa.RecordBatch, indices: list[int]) -> pa.RecordBatch:
    """Arrow cannot write SQL intervals to Parquet."""
    for index in indices:
        text = with_times_as_text(batch.select([index]))
        batch = batch.set_column(index, text.schema.field(0), text.column(0))
    return batch
