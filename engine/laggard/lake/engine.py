"""Runs SQL over the lake, whatever writers do meanwhile, and explains its failures."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from typing import TypeVar

import duckdb
import polars as pl
import pyarrow as pa

from laggard.errors import LaggardError, LakeError, UsageError
from laggard.lake import layout
from laggard.lake.commit import as_lake_error
from laggard.lake.database import Database
from laggard.lake.file_errors import damaged, vanished
from laggard.lake.manifest import Manifest
from laggard.lake.sqltext import Params
from laggard.lake.stores.base import Store
from laggard.lake.tables import TABLES
from laggard.lake.verify import fault_of

T = TypeVar("T")
# Gives the manifests that a query of the given tables may see.
Visible = Callable[[list[str]], Mapping[str, Manifest]]

# A stream holds this much back, so that until then it can fail or start again unseen.
_HELD_BYTES = 64 * 2**20
_NEEDS_EVERY_VIEW = re.compile(
    r"\b(show|information_schema|pragma|query\w*|duckdb_\w+|\w+_master)\b"
)
_QUERY_AT_FAULT = re.compile(r"(Parser|Binder|Catalog|Conversion|Out of Range) Error")
_ABOUT_A_FILE = re.compile(r"(?i)parquet|bitpacked|delta_|decompress")
_FAILURES = (duckdb.Error, OSError, pa.ArrowException)


class _MovedError(LakeError):
    """A commit took away a file that the query needed."""


def frame(store: Store, visible: Visible, query: str, params: Params) -> pl.DataFrame:
    database, reader, batches = _start(store, visible, query, params, float("inf"))
    database.close()
    return _to_polars(pa.Table.from_batches(batches, reader.schema))


def stream(store: Store, visible: Visible, query: str, params: Params) -> pa.RecordBatchReader:
    database, reader, first = _start(store, visible, query, params, _HELD_BYTES)

    def batches(held: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with closing(database):
            while held:
                yield from held
                held = _attempt(database, lambda: _read(reader, _HELD_BYTES))

    return pa.RecordBatchReader.from_batches(reader.schema, batches(first))


def _start(
    store: Store, visible: Visible, query: str, params: Params, hold_bytes: float
) -> tuple[Database, pa.RecordBatchReader, list[pa.RecordBatch]]:
    """Runs a query as far as `hold_bytes` of result, starting again if a commit gets in the way."""
    if not query.strip("; \t\r\n"):
        raise UsageError("the SQL holds no statement")
    tables = _tables_needed(query)
    database = Database(store, visible(tables), tables)

    def run() -> tuple[Database, pa.RecordBatchReader, list[pa.RecordBatch]]:
        reader = database.execute(query, params)
        return database, reader, _read(reader, hold_bytes)

    # Keeping to the same manifests makes this end: each file moves at most twice.
    while True:
        try:
            return _attempt(database, run)
        except _MovedError:
            if None in database.keys.values() and (newer := visible(tables)) != database.manifests:
                database = Database(store, newer, tables)


def _attempt(database: Database, work: Callable[[], T]) -> T:
    # On another thread, or DuckDB would turn Ctrl-C into a RuntimeError, seconds late.
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        try:
            return running.result()
        except BaseException as error:
            while not running.done():
                database.interrupt()
                wait([running], timeout=0.05)
            database.close()
            if not isinstance(error, _FAILURES):
                raise
            with as_lake_error(database.store):
                raise _explain(database, str(error).strip()) from None


def _read(reader: pa.RecordBatchReader, limit: float) -> list[pa.RecordBatch]:
    batches = []
    for batch in reader:
        batches.append(batch)
        limit -= batch.nbytes
        if limit <= 0:
            break
    return batches


def _explain(database: Database, message: str) -> LaggardError:
    """Says whose fault a failure is. Through Arrow, only the text of DuckDB's error survives."""
    if unknown := re.match(r"Catalog Error: Table with name (.+) does not exist", message):
        public = [name for name, table in TABLES.items() if not table.internal]
        nearest = difflib.get_close_matches(unknown[1].lower(), public, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"try {', '.join(public)}"
        return UsageError(f"no table named {unknown[1]}; {hint}")
    if message.startswith("Out of Memory"):
        return LakeError(f"{message.splitlines()[0]}; LAGGARD_SQL_MEMORY sets the limit")
    bad_value = message.startswith("Invalid Input") and not _ABOUT_A_FILE.search(message)
    if bad_value or _QUERY_AT_FAULT.match(message):
        return UsageError(message)
    if database.relocate():
        return _MovedError("the lake changed during the query; run it again")
    # DuckDB does not always name a damaged file.
    for file in [file for file in database.keys if file.key in message] or database.keys:
        if database.keys[file] is None:
            return vanished(database.store, file)
        if database.keys[file] == file.key and (fault := fault_of(database.store, file)):
            return damaged(database.store, file, fault)
    return LakeError(message)


def _tables_needed(query: str) -> list[str]:
    """A view costs a file read and a long list of paths, so only those named are made."""
    text = query.lower()
    if _NEEDS_EVERY_VIEW.search(text):
        return list(TABLES)
    words = set(re.findall(r"\w+", text))
    return [table for table in TABLES if table in words]


def _to_polars(table: pa.Table) -> pl.DataFrame:
    """Sums of integers come as 128-bit decimals; they are plain integers wherever they fit."""
    names = table.column_names
    distinct = [f"{n}_{names[:i].count(n)}" if n in names[:i] else n for i, n in enumerate(names)]
    columns = [_as_duration(c) if pa.types.is_interval(c.type) else c for c in table.columns]
    result = pl.DataFrame(pa.Table.from_arrays(columns, names=distinct))
    for column in result.select(pl.selectors.by_dtype(pl.Decimal(38, 0))):
        narrow = column.cast(pl.Int64, strict=False)
        if narrow.null_count() == column.null_count():
            result = result.with_columns(narrow)
    return result


def _as_duration(intervals: pa.ChunkedArray) -> pa.Array:
    """Polars has no intervals. A month counts as 30 days, as in DuckDB's own comparisons."""
    spans = [
        span and (span.months * 30 + span.days) * layout.DAY_NS + span.nanoseconds
        for span in intervals.to_pylist()
    ]
    return pa.array(spans, pa.duration("ns"))
