"""A plain table of time, host, metric and value: delimited text or Parquet."""

from collections.abc import Iterator, Sequence

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import Batch
from laggard.readers.telemetry.cells import gpu_indexes, readings
from laggard.readers.telemetry.series import in_our_units
from laggard.readers.telemetry.vocabulary import translate
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import column_name, find_header
from laggard.readers.text.lines import head_text
from laggard.readers.text.numbers import Numbers
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import NANOSECONDS, Times

_TIMES = ("time", "timestamp", "datetime")
_ROLES = {
    "time": (*_TIMES, *(f"{name}_{unit}" for name in _TIMES for unit in NANOSECONDS)),
    "host": ("host", "hostname", "host_name", "node"),
    "metric": ("metric", "metric_name"),
    "value": ("value",),
    "gpu": ("gpu", "gpu_index"),
    "device": ("device", "port", "nic", "disk", "mount", "sensor"),
}
_KNOWN = {name for names in _ROLES.values() for name in names}
_PARQUET_ROWS = 500_000


def _roles(names: Sequence[str]) -> dict[str, str]:
    """The column that plays each role."""
    found = {role: [n for n in choices if n in names] for role, choices in _ROLES.items()}
    return {role: columns[0] for role, columns in found.items() if columns}


def _is_header(names: Sequence[str]) -> bool:
    return {"time", "host", "metric", "value"} <= _roles(names).keys()


def _is_parquet(file: InputFile) -> bool:
    return file.compression is None and file.head.startswith(b"PAR1")


def _recognises(file: InputFile) -> bool:
    if not _is_parquet(file):
        return find_header(head_text(file), _is_header) is not None
    try:
        return _is_header([column_name(name) for name in pq.read_schema(file.path).names])
    except (pa.ArrowException, OSError, ValueError):
        return False


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    with Problems(file, context, "row" if _is_parquet(file) else "line") as problems:
        numbers, times = Numbers(problems), Times(problems)
        for rows in _parquet_rows(file) if _is_parquet(file) else _text_rows(problems):
            yield Batch("telemetry", _translated(_samples(rows, numbers, times, problems)))


def _text_rows(problems: Problems) -> Iterator[pl.DataFrame]:
    header = find_header(head_text(problems.file), _is_header)
    assert header is not None
    return iter(DelimitedRows(header, problems, lambda n: pl.String if n in _KNOWN else None))


def _parquet_rows(file: InputFile) -> Iterator[pl.DataFrame]:
    try:
        with pq.ParquetFile(file.path) as parquet:
            wanted = [name for name in parquet.schema_arrow.names if column_name(name) in _KNOWN]
            first = 1
            for batch in parquet.iter_batches(_PARQUET_ROWS, columns=wanted):
                yield pl.DataFrame(batch).rename(column_name).with_row_index(LINE, first)
                first += batch.num_rows
    except (pa.ArrowException, OSError, pl.exceptions.PolarsError) as error:
        raise InputError(file.name, f"damaged Parquet ({error})") from None


def _samples(
    rows: pl.DataFrame, numbers: Numbers, times: Times, problems: Problems
) -> pl.DataFrame:
    roles = _roles(rows.columns)
    if nested := [name for name in roles.values() if rows[name].dtype.is_nested()]:
        raise InputError(problems.file.name, f"the column {nested[0]} holds lists or records")
    lacking = pl.col(roles["time"]).is_null() | pl.col(roles["metric"]).is_null()
    problems.add("skipped: no time or no metric", rows.filter(lacking)[LINE])
    rows = rows.filter(~lacking)
    if "gpu" in roles:
        rows = gpu_indexes(rows, roles["gpu"], problems)
    suffix = roles["time"].rpartition("_")[2]
    return rows.select(
        time_ns=times.parse(rows, roles["time"], suffix if suffix in NANOSECONDS else None),
        value=readings(rows, "value", numbers),
        gpu="gpu" if "gpu" in roles else pl.lit(None, pl.Int32),
        **{r: pl.col(roles[r]).cast(pl.String) for r in ("host", "metric", "device") if r in roles},
    ).drop_nulls("time_ns")


def _translated(samples: pl.DataFrame) -> pl.DataFrame:
    known = {name: found for name in samples["metric"].unique() if (found := translate(name))}
    metric = pl.col("metric")
    factors = {name: factor for name, (_, factor) in known.items()}
    factor = metric.replace_strict(factors, default=1.0, return_dtype=pl.Float64)
    return samples.with_columns(
        metric.replace({name: ours for name, (ours, _) in known.items()}),
        # A table exported from Prometheus has the exporter's port after each host.
        pl.col("host").str.replace(r"^([\w.-]+):\d{4,5}$", "$1"),
        value=in_our_units(factor, metric.str.starts_with("DCGM_")),
    )


READER = Reader("time,host,metric,value table", Family.TELEMETRY, _recognises, _read)
