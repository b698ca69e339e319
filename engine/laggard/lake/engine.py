"""Runs SQL over the lake in a private DuckDB database that never touches the network."""

import difflib
import itertools
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import duckdb
import polars as pl
import pyarrow as pa

from laggard.errors import LaggardError, LakeError, UsageError
from laggard.lake import layout, views
from laggard.lake.commit import as_lake_error
from laggard.lake.encoding import digest_of
from laggard.lake.manifest import DataFile, Manifest
from laggard.lake.snapshot import Params, damaged
from laggard.lake.stores.base import Store
from laggard.lake.tables import TABLES

# Gives the manifests that a query may see; the cluster's too if asked.
Visible = Callable[[bool], Mapping[str, Manifest]]

_ATTEMPTS = 20
_BATCH_ROWS = 2**17
# A stream holds this much back, so that until then it can fail or start again unseen.
_HELD_BYTES = 64 * 2**20
_NEEDS_EVERY_VIEW = re.compile(
    r"\b(show|information_schema|pragma|query\w*|duckdb_\w+|\w+_master)\b"
)
_QUERY_AT_FAULT = (
    duckdb.ParserException,
    duckdb.BinderException,
    duckdb.CatalogException,
    duckdb.ConversionException,
    duckdb.OutOfRangeException,
)


def frame(store: Store, visible: Visible, query: str, params: Params) -> pl.DataFrame:
    session, reader, batches = _start(store, visible, query, params, float("inf"))
    session.close()
    return _to_polars(pa.Table.from_batches(batches, reader.schema))


def stream(store: Store, visible: Visible, query: str, params: Params) -> pa.RecordBatchReader:
    session, reader, held = _start(store, visible, query, params, _HELD_BYTES)

    def batches() -> Iterator[pa.RecordBatch]:
        with closing(session):
            try:
                yield from itertools.chain(held, reader)
            except (duckdb.Error, OSError, pa.ArrowException) as error:
                raise session.explain(error) from None

    return pa.RecordBatchReader.from_batches(reader.schema, batches())


def connect() -> duckdb.DuckDBPyConnection:
    """An empty database that installs nothing, and spills to the temporary folder."""
    private = Path(tempfile.gettempdir()) / f"laggard-{uuid.uuid4().hex}"
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "custom_extension_repository": str(private / "no-extensions"),
            "python_enable_replacements": False,
            "temp_directory": str(private),
        }
    )
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    limit = os.environ.get("LAGGARD_SQL_MEMORY") or _half_of_default_memory(connection)
    try:
        connection.execute(f"SET memory_limit = {views.literal(limit)}")
    except duckdb.Error:
        raise UsageError(f"LAGGARD_SQL_MEMORY is {limit!r}; give a size such as 4GB") from None
    return connection


def _half_of_default_memory(connection: duckdb.DuckDBPyConnection) -> str:
    # The default is 80% of the machine or its cgroup, which leaves no room for the result.
    [(default,)] = connection.execute("SELECT current_setting('memory_limit')").fetchall()
    amount, unit = default.split()
    return f"{float(amount) / 2} {unit}"


class _ChangedError(LakeError):
    """A commit took away a file that the query needed."""


class _Session:
    """One attempt at a query: a connection, and the files behind its views."""

    def __init__(self, store: Store, manifests: Mapping[str, Manifest], tables: list[str]) -> None:
        self._store = store
        self._manifests = manifests
        self._tables = tables
        self._files = [f for m in manifests.values() for f in m.files if f.table in tables]
        self._keys = {file: file.key for file in self._files}
        self._connection: Any = None

    def execute(self, query: str, params: Params) -> pa.RecordBatchReader:
        self.close()
        self._connection = connect()
        self._store.attach(self._connection)
        for table in self._tables:
            self._create_view(table)
        result = self._connection.sql(query, params=params)
        if result is None:
            return pa.RecordBatchReader.from_batches(pa.schema([]), [])
        return result.to_arrow_reader(_BATCH_ROWS)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def follow_retired_files(self) -> bool:
        """Points the views at where replaced files now are. False if some are gone for good."""
        gone = self._gone()
        self._keys.update({file: layout.retired_key(file.key) for file in gone})
        return all(self._store.exists(self._keys[file]) for file in gone)

    def explain(self, error: Exception) -> LaggardError:
        """Says whose fault a failure is. DuckDB does not always name a damaged file."""
        message = str(error).strip()
        if unknown := re.match(r"Catalog Error: Table with name (.+) does not exist", message):
            public = [name for name, table in TABLES.items() if not table.internal]
            nearest = difflib.get_close_matches(unknown[1].lower(), public, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"try {', '.join(public)}"
            return UsageError(f"no table named {unknown[1]}; {hint}")
        if isinstance(error, _QUERY_AT_FAULT):
            return UsageError(message)
        if "Out of Memory" in message:
            return LakeError(f"{message.splitlines()[0]}; LAGGARD_SQL_MEMORY sets the limit")
        with as_lake_error(self._store):
            named = [file for file in self._files if file.key in message]
            if self._gone():
                return _ChangedError("the lake changed during the query; run it again")
            for file in named or self._files:
                if not self._intact(file):
                    return damaged(self._store, file, "it differs from what was written")
        return LakeError(message) if named or "IO Error" in message else UsageError(message)

    def first_missing(self) -> DataFile | None:
        return next(iter(self._gone()), None)

    def _gone(self) -> list[DataFile]:
        there = self._store.map(self._store.exists, self._keys.values())
        return [file for file, found in zip(self._keys, there, strict=True) if not found]

    def _intact(self, file: DataFile) -> bool:
        try:
            with self._store.open(self._keys[file]) as content:
                return digest_of(content) == file.digest
        except FileNotFoundError:
            return True

    def _create_view(self, table: str) -> None:
        if table == "jobs":
            infos = {layout.job_of(s) or "": m.info for s, m in self._manifests.items() if m.info}
            self._connection.execute(f"CREATE VIEW jobs AS {views.over_infos(infos)}")
            return
        paths = [self._store.sql_path(k) for f, k in self._keys.items() if f.table == table]
        # DuckDB opens the first file to learn the columns. If that one is damaged, it must not
        # stop a query about another job.
        for first in range(len(paths) or 1):
            select = views.over_files(TABLES[table], paths[first:] + paths[:first])
            try:
                self._connection.execute(f'CREATE VIEW "{table}" AS {select}')
                return
            except duckdb.Error:
                if first + 1 >= min(len(paths), _ATTEMPTS):
                    raise


def _start(
    store: Store, visible: Visible, query: str, params: Params, hold_bytes: float
) -> tuple[_Session, pa.RecordBatchReader, list[pa.RecordBatch]]:
    """Runs a query as far as `hold_bytes` of result, starting again if a commit gets in the way."""
    if not query.strip("; \t\r\n"):
        raise UsageError("the SQL holds no statement")
    tables = _tables_needed(query)
    cluster = any(TABLES[table].partition == "day" for table in tables)
    manifests = visible(cluster)
    session = _Session(store, manifests, tables)
    for _ in range(_ATTEMPTS):
        try:
            reader = session.execute(query, params)
            return session, reader, _read_ahead(reader, hold_bytes)
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            session.close()
            failure = session.explain(error)
        if not isinstance(failure, _ChangedError):
            break
        with as_lake_error(store):
            if session.follow_retired_files():
                continue
            newer = visible(cluster)
            if newer == manifests and (missing := session.first_missing()):
                raise damaged(store, missing, "it is missing")
        manifests, session = newer, _Session(store, newer, tables)
    raise failure


def _read_ahead(reader: pa.RecordBatchReader, limit: float) -> list[pa.RecordBatch]:
    batches = []
    for batch in reader:
        batches.append(batch)
        limit -= batch.nbytes
        if limit <= 0:
            break
    return batches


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
