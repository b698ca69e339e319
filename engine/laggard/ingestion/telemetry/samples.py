"""Writes each telemetry sample once, however often the inputs and the lake repeat it.

New samples, and the stored ones that they could repeat, are sorted together on disk. Repeats are
then neighbours, and each row group of the result holds few metrics and at most an hour or two.
"""

import errno
from collections.abc import Iterator
from contextlib import closing

import duckdb
import polars as pl
import pyarrow.parquet as pq

from laggard.lake import Writer
from laggard.lake.database import connect
from laggard.lake.sqltext import literal

_KEY = ("metric", "host", "gpu", "device", "time_ns")
_COLUMNS = (*_KEY, "value", "server_clock")
_HOUR_NS = 3600 * 10**9
_BATCH_ROWS = 2**19
_SORT_MEMORY = "768MB"
# InfiniBand's narrow counters stop at their maximum instead of wrapping.
_SATURATED = (2**16 - 1, 2**32 - 1)


class Samples:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._path = writer.scratch / "samples.parquet"
        self._file: pq.ParquetWriter | None = None
        self._spans: list[pl.DataFrame] = []
        self._saturated: set[str] = set()
        self._valueless = 0

    def add(self, rows: pl.DataFrame) -> None:
        finite = rows.filter(pl.col("value").is_finite())
        self._valueless += rows.height - finite.height
        if finite.height:
            time_ns = pl.col("time_ns")
            self._spans.append(finite.group_by("metric").agg(low=time_ns.min(), high=time_ns.max()))
            stuck = finite.filter(pl.col("value").is_in([float(n) for n in _SATURATED]))["metric"]
            self._saturated.update(name for name in stuck.unique() if name.startswith("ib_"))
            self._stage(finite, new=True)

    def finish(self) -> list[str]:
        """Writes the samples, and returns the warnings."""
        warnings = [
            f"a counter of {metric} is stuck at its maximum, and will show no further increase"
            for metric in sorted(self._saturated)
        ]
        if self._valueless:
            warnings.append(f"{self._valueless:,} samples left out: blank, NaN or infinite")
        if self._file is None:
            return warnings
        with closing(self._file):
            self._stage_stored()
        conflicts, example = 0, ""
        for rows in self._marked():
            self._writer.append("telemetry", rows.filter("keep").select(_COLUMNS))
            if (clashing := rows.filter("conflict")).height:
                conflicts += clashing.height
                example = example or f"{clashing['metric'][0]!r} on {clashing['host'][0]!r}"
        if conflicts:
            warnings.append(
                f"{conflicts:,} samples left out: another with the same time, host, GPU, device "
                f"and metric has a different value (first: {example})"
            )
        return warnings

    def _stage(self, rows: pl.DataFrame, *, new: bool) -> None:
        table = rows.select(*_COLUMNS, new=pl.lit(new)).to_arrow()
        if self._file is None:
            self._file = pq.ParquetWriter(self._path, table.schema, compression="lz4")
        self._file.write_table(table)

    def _stage_stored(self) -> None:
        previous = self._writer.previous
        if previous is None:
            return
        spans = pl.concat(self._spans)
        first, last = spans.select(pl.min("low"), pl.max("high")).row(0)
        repeatable = pl.col("metric").is_in(spans["metric"].unique().implode())
        for rows in previous.read_in_pieces("telemetry", _COLUMNS, times=(first, last)):
            self._stage(rows.filter(repeatable), new=False)

    def _marked(self) -> Iterator[pl.DataFrame]:
        """The sorted rows, with `keep` for the new ones and `conflict` for unequal repeats."""
        repeat = pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift()) for name in _KEY)
        differs = pl.col("value") != pl.col("value").shift()
        last = None
        for batch in self._sorted():
            rows = batch if last is None else pl.concat([last, batch])
            yield rows.with_columns(
                keep=pl.col("new") & ~repeat, conflict=pl.col("new") & repeat & differs
            ).tail(batch.height)
            last = rows.tail(1)

    def _sorted(self) -> Iterator[pl.DataFrame]:
        source = f"read_parquet({literal(str(self._path))}, hive_partitioning = false)"
        order = f"time_ns // {_HOUR_NS}, {', '.join(_KEY)}, new, value"
        with closing(connect()) as connection:
            try:
                connection.execute(f"SET memory_limit = '{_SORT_MEMORY}'; SET threads = 2")
                connection.execute(f"SET temp_directory = {literal(f'{self._path}.sort')}")
                result = connection.sql(f"FROM {source} ORDER BY {order}")
                yield from map(pl.DataFrame, result.to_arrow_reader(_BATCH_ROWS))
            except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
                raise OSError(errno.EIO, f"could not sort the samples: {error}") from None
