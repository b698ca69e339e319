"""A job, or the cluster tables, as of one commit."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from laggard.lake import layout
from laggard.lake.commit import as_lake_error
from laggard.lake.encoding import value_range
from laggard.lake.file_errors import damaged, vanished
from laggard.lake.info import JobInfo, Source
from laggard.lake.manifest import DataFile, Manifest, cut_to, local_content
from laggard.lake.sqltext import Params
from laggard.lake.stores.base import Store, StoreError
from laggard.lake.tables import TABLES
from laggard.lake.tables.declare import Table

Bounds = dict[str, tuple[int, int]]


def declared(table: str, scope: str) -> Table:
    found = TABLES.get(table)
    if found is None or (found.partition == "day") != (scope == layout.CLUSTER):
        kind = "the cluster" if scope == layout.CLUSTER else "a job"
        raise ValueError(f"{table!r} is not a table of {kind}")
    return found


@cache
def frame_schema(table: str) -> pl.Schema:
    empty = [pa.nulls(0, column.type) for column in TABLES[table].columns]
    return pl.DataFrame(pa.Table.from_arrays(empty, schema=TABLES[table].schema)).schema


def jobs_frame(infos: Mapping[str, JobInfo]) -> pl.DataFrame:
    schema = frame_schema("jobs")
    columns = {name: [getattr(info, name) for info in infos.values()] for name in schema}
    return pl.DataFrame({"job": list(infos), **columns}, schema={"job": pl.String, **schema})


class Storage(Protocol):
    """What a snapshot needs of the lake that it came from."""

    store: Store


class Snapshot:
    """Later commits do not change what it reads."""

    def __init__(self, lake: Storage, scope: str, listing: Manifest) -> None:
        self.lake = lake
        self.revision: str = listing.revision
        self.sources: tuple[Source, ...] = listing.sources
        # Tables from which `laggard lake expire` has deleted rows.
        self.expired: tuple[str, ...] = listing.expired
        self._expired_untold = set() if scope == layout.CLUSTER else set(listing.expired)
        self._scope = scope
        self._manifest = listing

    @property
    def notes(self) -> dict[str, Any]:
        return self._manifest.notes

    def files(self, table: str) -> list[DataFile]:
        """In the order written, but `steps` by step and the cluster's tables by day."""
        declared(table, self._scope)
        if table in self._expired_untold:
            self._expired_untold.discard(table)
            logging.getLogger("laggard").warning(
                "the %s of job %s have expired from the lake, so results that need them are "
                "left out",
                table,
                layout.job_of(self._scope),
            )
        files = self._listed(table)
        if table == "steps":
            return sorted(files, key=lambda file: file.first_step or 0)
        return sorted(files, key=lambda file: file.partition)

    def open(self, file: DataFile) -> pq.ParquetFile:
        """Read it inside `with snapshot.reading(file)`, which names the file if it is damaged."""
        with self.reading(file):
            source = self.source(file)
            return pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)

    def source(self, file: DataFile) -> Any:
        """The file's bytes, as a seekable stream."""
        if (content := local_content(file)) is not None:
            return pa.OSFile(content) if isinstance(content, str) else pa.BufferReader(content)
        store = self.lake.store
        for key in (file.key, layout.retired_key(file.key)):
            try:
                return store.open(key)
            except FileNotFoundError:
                continue
        raise vanished(store, file)

    @contextmanager
    def reading(self, file: DataFile) -> Iterator[None]:
        with as_lake_error(self.lake.store):
            try:
                yield
            except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
                # PyArrow reports bad content as an OSError with no error number.
                if isinstance(error, StoreError | MemoryError) or getattr(error, "errno", None):
                    raise
                raise damaged(self.lake.store, file, error) from None

    def read(
        self,
        table: str,
        columns: Sequence[str] | None = None,
        *,
        steps: tuple[int, int] | None = None,
        ranks: Iterable[int] | None = None,
        times: tuple[int, int] | None = None,
    ) -> pl.DataFrame:
        """Rows of a table. `steps` and `times` (of `time_ns` or `start_ns`) are inclusive."""
        if parts := list(
            self.read_in_pieces(table, columns, steps=steps, ranks=ranks, times=times)
        ):
            return pl.concat(parts)
        empty = pl.DataFrame(schema=frame_schema(table))
        return empty if columns is None else empty.select(columns)

    def read_in_pieces(
        self,
        table: str,
        columns: Sequence[str] | None = None,
        *,
        steps: tuple[int, int] | None = None,
        ranks: Iterable[int] | None = None,
        times: tuple[int, int] | None = None,
    ) -> Iterator[pl.DataFrame]:
        """As `read`, a row group at a time."""
        files = self.files(table)
        schema = frame_schema(table)
        wanted = list(schema if columns is None else columns)
        clock = "time_ns" if "time_ns" in schema else "start_ns"
        bounds = {name: pair for name, pair in (("step", steps), (clock, times)) if pair}
        tests = [pl.col(name).is_between(*pair) for name, pair in bounds.items()]
        if ranks is not None:
            chosen = [int(rank) for rank in ranks]
            bounds["rank"] = (min(chosen, default=0), max(chosen, default=-1))
            tests.append(pl.col("rank").is_in(chosen))
        needed = pl.Schema({name: schema[name] for name in [*wanted, *bounds]})
        for file in files:
            if _may_hold(file, bounds):
                for part in self._row_groups(file, needed, bounds):
                    yield (part.filter(tests) if tests else part).select(wanted)

    def sql(self, query: str, params: Params = None) -> pl.DataFrame:
        """Runs DuckDB SQL. Of the job tables, the views hold this snapshot's rows alone."""
        from laggard.lake import engine

        return engine.frame(self.lake.store, self._visible, query, params)

    def stream(self, query: str, params: Params = None) -> pa.RecordBatchReader:
        """As `sql`, for results that need not fit in memory."""
        from laggard.lake import engine

        return engine.stream(self.lake.store, self._visible, query, params)

    def _listed(self, table: str) -> list[DataFile]:
        return [file for file in self._manifest.files if file.table == table]

    def _visible(self, tables: list[str]) -> dict[str, Manifest]:
        return {self._scope: self._manifest}

    def _row_groups(
        self, file: DataFile, schema: pl.Schema, bounds: Bounds
    ) -> Iterator[pl.DataFrame]:
        if steps := cut_to(file):
            first, last = bounds.get("step", steps)
            bounds = bounds | {"step": (max(first, steps[0]), min(last, steps[1]))}
            whole = msgspec.structs.replace(file, cut=False)
            for part in self._row_groups(whole, pl.Schema({**schema, "step": pl.Int64()}), bounds):
                yield part.filter(pl.col("step").is_between(*steps)).select(*schema)
            return
        with self.open(file) as parquet, self.reading(file):
            groups = [
                group
                for group in range(parquet.num_row_groups)
                if all(
                    _overlap(value_range(parquet.metadata, group, name), pair)
                    for name, pair in bounds.items()
                )
            ]
            for group in groups:
                yield _as_frame(parquet.read_row_group(group, list(schema)), schema)


def _as_frame(rows: pa.Table, schema: pl.Schema) -> pl.DataFrame:
    if rows.num_columns == len(schema):
        return pl.DataFrame(rows)
    held = rows.column_names
    columns = {name: rows[name] if name in held else pa.nulls(len(rows)) for name in schema}
    return pl.DataFrame(pa.table(columns)).cast(schema)


def _may_hold(file: DataFile, bounds: Bounds) -> bool:
    if "step" in bounds and file.first_step is not None and file.last_step is not None:
        return _overlap((file.first_step, file.last_step), bounds["step"])
    return "time_ns" not in bounds or file.may_hold(*bounds["time_ns"])


def _overlap(held: tuple[int, int] | None, wanted: tuple[int, int]) -> bool:
    return held is None or (held[0] <= wanted[1] and wanted[0] <= held[1])
