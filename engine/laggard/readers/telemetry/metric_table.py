"""A plain table of time, host, metric and value, or with a column for each metric."""

from collections.abc import Iterator, Sequence

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.parquet import open_parquet, parquet_batches
from laggard.readers.telemetry.batch import Batch
from laggard.readers.telemetry.cells import distinct, gpu_indexes, readings, time_cells
from laggard.readers.telemetry.series import in_our_units
from laggard.readers.telemetry.vocabulary import translate
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import column_name, find_header
from laggard.readers.text.lines import head_text
from laggard.readers.text.numbers import Numbers
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import NANOSECONDS, Times

_TIMES = ("time", "timestamp", "datetime", "date_time", "date")
_ROLES = {
    "time": (*_TIMES, *(f"{name}_{unit}" for name in _TIMES for unit in NANOSECONDS)),
    "host": ("host", "hostname", "host_name", "node"),
    "metric": ("metric", "metric_name"),
    "value": ("value",),
    "gpu": ("gpu", "gpu_index", "gpu_id", "index"),
    "device": ("device", "port", "nic", "disk", "mount", "sensor"),
}
_KNOWN = {name for names in _ROLES.values() for name in names}


def _roles(names: Sequence[str]) -> dict[str, str]:
    """The column that plays each role."""
    found = {role: [n for n in choices if n in names] for role, choices in _ROLES.items()}
    return {role: columns[0] for role, columns in found.items() if columns}


def _is_header(names: Sequence[str]) -> bool:
    return _is_long(names) or ("time" in _roles(names) and any(map(_names_a_metric, names)))


def _is_long(names: Sequence[str]) -> bool:
    return {"time", "host", "metric", "value"} <= _roles(names).keys()


def _names_a_metric(name: str) -> bool:
    return name.startswith("dcgm_fi_") or translate(name) is not None


def _wanted(names: Sequence[str]) -> set[str]:
    return _KNOWN if _is_long(names) else set(names)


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
            for samples in _samples(rows, numbers, times, problems):
                yield Batch("telemetry", _translated(samples))


def _text_rows(problems: Problems) -> Iterator[pl.DataFrame]:
    header = find_header(head_text(problems.file), _is_header)
    assert header is not None
    types: dict[str, type[pl.DataType]] = dict.fromkeys(_wanted(header.names), pl.String)
    if _is_long(header.names):
        types["value"] = pl.Float64
    return iter(DelimitedRows(header, problems, types.get))


def _parquet_rows(file: InputFile) -> Iterator[pl.DataFrame]:
    try:
        with open_parquet(file) as source:
            names = {column_name(name): name for name in pq.read_schema(source).names}
            wanted = [names[name] for name in names.keys() & _wanted(list(names))]
            first = 1
            for batch in parquet_batches(file, source, wanted):
                yield pl.DataFrame(batch).rename(column_name).with_row_index(LINE, first)
                first += batch.num_rows
    except (pa.ArrowException, OSError, pl.exceptions.PolarsError) as error:
        raise InputError(file.name, f"damaged Parquet ({error})") from None


def _samples(
    rows: pl.DataFrame, numbers: Numbers, times: Times, problems: Problems
) -> Iterator[pl.DataFrame]:
    roles, is_long = _roles(rows.columns), _is_long(rows.columns)
    # In a long table, `index` is a data frame's row number.
    if roles.get("gpu") == "index" and (is_long or rows["index"].is_unique().all()):
        del roles["gpu"]
    if nested := [name for name in roles.values() if rows[name].dtype.is_nested()]:
        raise InputError(problems.file.name, f"the column {nested[0]} holds lists or records")
    rows = time_cells(rows, roles["time"])
    needed = [roles[role] for role in ("time", "metric") if role in roles]
    lacking = pl.any_horizontal(pl.col(needed).is_null())
    if any(rows[name].has_nulls() for name in needed):
        problems.add("skipped: no time or no metric", rows.filter(lacking)[LINE])
        rows = rows.filter(~lacking)
    if "gpu" in roles:
        rows = gpu_indexes(rows, roles["gpu"], problems)
    suffix = roles["time"].rpartition("_")[2]
    keys = rows.select(
        time_ns=times.parse(rows, roles["time"], suffix if suffix in NANOSECONDS else None),
        gpu="gpu" if "gpu" in roles else pl.lit(None, pl.Int32),
        **{
            role: (pl.col(roles[role]) if role in roles else pl.lit(None)).cast(pl.String)
            for role in ("host", "metric", "device")
        },
    )
    if is_long:
        yield keys.with_columns(value=readings(rows, "value", numbers)).drop_nulls("time_ns")
        return
    numbers.settle(rows)
    # DCGM's `device` label repeats the GPU, and must not split its series from other input's.
    keys = keys.with_columns(device=pl.when(pl.col("gpu").is_null()).then("device"))
    for name in filter(lambda name: _holds_readings(rows[name]), rows.columns):
        metric = name.upper() if name.startswith("dcgm_fi_") else name
        samples = keys.with_columns(metric=pl.lit(metric), value=readings(rows, name, numbers))
        yield samples.drop_nulls(["time_ns", "value"])


def _holds_readings(column: pl.Series) -> bool:
    """Labels such as a GPU's model or UUID stand among the metrics of a wide table."""
    if column.name in (*_KNOWN, LINE) or not (
        column.dtype.is_numeric() or column.dtype == pl.String
    ):
        return False
    if column.dtype.is_numeric() or translate(column.name):
        return True
    return bool(column.str.contains(r"^[-+]?[\d.,]+(?:[eE][-+]?\d+)?$").any())


def _translated(samples: pl.DataFrame) -> pl.DataFrame:
    metrics, metric = distinct(samples["metric"])
    hosts, host = distinct(samples["host"])
    known = [translate(name) or (name, 1.0) for name in metrics]
    names = pl.Series([name for name, _ in known], dtype=pl.Categorical)
    # A table exported from Prometheus has the exporter's port after each host.
    hosts = hosts.str.replace(r"^([\w.-]+):\d{4,5}$", "$1").cast(pl.Categorical)
    samples = samples.with_columns(metric=names.gather(metric), host=hosts.gather(host))
    factors = pl.Series([factor for _, factor in known], dtype=pl.Float64)
    from_dcgm = metrics.str.starts_with("DCGM_")
    if (factors == 1).all() and not from_dcgm.any():
        return samples
    value = in_our_units(samples["value"], factors.gather(metric), from_dcgm.gather(metric))
    return samples.with_columns(value=value)


READER = Reader("time,host,metric,value table", Family.TELEMETRY, _recognises, _read)
